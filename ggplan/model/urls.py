"""URLs as they may be printed. Apart from web.py, so that a local plan does not import httpx."""

import re

from ggplan.text import printable


def shown(url: str) -> str:
    """`url` without the password or signature that it may carry."""
    return printable(re.sub(r"(?<=//)[^/]*@", "", re.split("[?#]", url)[0]))


def shown_if_url(word: str) -> str:
    """In a path or a flag, ? and @ are ordinary characters."""
    return shown(word) if re.match("https?://", word, re.IGNORECASE) else word
