"""Sizes, read and written."""

import re

from ggplan.errors import UsageError

KiB = 1 << 10
MiB = 1 << 20
GiB = 1 << 30
TiB = 1 << 40

_SIZE = re.compile(r"(\d{1,20}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(?:i?b)?|(b))?", re.IGNORECASE)
_UNITS = {"b": 1, "k": KiB, "m": MiB, "g": GiB, "t": TiB}


def pad(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def parse_size(text: str, bare_unit: int | None = None) -> int:
    """Bytes in "24GB", "24 GiB" or "24g". All are binary, as memory makers mean them."""
    match = _SIZE.fullmatch(text.strip())
    if match is None:
        raise UsageError(f"{text!r} is not a size. Write it like 24GiB or 512MiB.")
    number, unit = float(match[1]), match[2] or match[3]
    if unit:
        return int(number * _UNITS[unit.lower()])
    if bare_unit is None and number:
        raise UsageError(f"The size {text!r} has no unit. Write it like {match[1]}GiB or {match[1]}MiB.")
    return int(number * (bare_unit or 1))


def format_size(size: float) -> str:
    if abs(size) >= GiB:
        return f"{size / GiB:,.1f} GiB"
    if abs(size) >= MiB or not size:
        return f"{size / MiB:.0f} MiB"
    return f"{size / KiB:.0f} KiB" if abs(size) >= KiB else f"{size:.0f} B"
