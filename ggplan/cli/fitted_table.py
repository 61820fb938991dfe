"""Tables of names that users chose, which can be of any length."""

from collections.abc import Sequence

from ggplan.cli.output import Line, table, width
from ggplan.text import printable


def fitted_table(header: Sequence[str], rows: Sequence[Sequence[str]], left: int) -> list[Line]:
    """A table whose first column gives way until it fits the terminal."""
    others = sum(2 + max(map(len, column)) for column in list(zip(header, *rows, strict=True))[1:])
    room = max(len(header[0]), width() - others)
    return table(header, [(abridged(first, room), *rest) for first, *rest in rows], left)


def abridged(text: str, limit: int) -> str:
    """Names tend to differ at their ends, so the middle goes."""
    text, kept = printable(text), limit - 2
    return text if len(text) <= limit else f"{text[: kept // 2]}..{text[kept // 2 - kept :]}"
