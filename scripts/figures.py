"""Rewrites the generated part of a page under docs/."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> str:
    rule = ["---"] * left + ["--:"] * (len(header) - left)
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, rule, *rows))


def rewrite(page: str, section: str, text: str) -> None:
    """Replace what stands between `<!-- section -->` and `<!-- /section -->`."""
    path, start, end = DOCS / page, f"<!-- {section} -->", f"<!-- /{section} -->"
    content, found = re.subn(f"{start}.*{end}", lambda _: f"{start}\n{text}\n{end}", path.read_text(), flags=re.DOTALL)
    if not found:
        raise SystemExit(f"{path} has no {start} section.")
    path.write_text(content)
    print(text)
