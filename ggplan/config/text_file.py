"""Text as editors save it: any byte-order mark, any line ending."""

import codecs
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ggplan.errors import UsageError
from ggplan.units import MiB, format_size

_LARGEST = 8 * MiB


def read_text(path: Path) -> str:
    try:
        with open(path, "rb") as file:
            raw = file.read(_LARGEST + 1)
    except (OSError, ValueError) as error:
        raise UsageError(f"{path}: {getattr(error, 'strerror', error)}. Check the path.") from error
    if raw.startswith(b"GGUF") or len(raw) > _LARGEST:
        raise UsageError(f"{path}: this is a model, or over {format_size(_LARGEST)}. Give a settings file here.")
    # Windows PowerShell's `>` writes UTF-16.
    encoding = "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise UsageError(f"{path}: this is not UTF-8 text. Save the file as UTF-8.")
    return re.sub(r"\r+\n?", "\n", text)


@contextmanager
def at_place(place: str) -> Iterator[None]:
    """Puts `place` before the message of any UsageError."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None
