"""A bounded, forward-only reader over the start of a file."""

import re
import struct
from functools import cache
from typing import Any, Protocol

from ggplan.errors import ModelError
from ggplan.units import KiB, MiB, format_size

MAX_HEADER_BYTES = 256 * MiB
_CHUNK = 256 * KiB
_STRINGS_PER_MATCH = 256
_LONGEST_SHORT_STRING = 127


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


@cache
def _run_of_short_strings() -> re.Pattern[bytes]:
    # The regex engine steps over a tokenizer several times faster than a Python loop does.
    lengths = sorted(range(_LONGEST_SHORT_STRING + 1), key=lambda length: abs(length - 7))
    string = b"|".join(b"\\x%02x\0\0\0\0\0\0\0.{%d}" % (length, length) for length in lengths)
    return re.compile(b"(?:%s){%d}+" % (string, _STRINGS_PER_MATCH), re.DOTALL)


class Cursor:
    def __init__(self, stream: Readable, file_bytes: int) -> None:
        self._stream = stream
        self._file_bytes = file_bytes
        self._buffer = b""
        self._at = 0
        self._buffer_offset = 0

    @property
    def offset(self) -> int:
        return self._buffer_offset + self._at

    def require(self, size: int) -> None:
        """Fail at once if `size` more bytes cannot be there."""
        if self.offset + size > self._file_bytes:
            raise ModelError(f"the header is cut short: the file ends at byte {self._file_bytes:,}. Download it again.")
        if self.offset + size > MAX_HEADER_BYTES:
            raise ModelError(
                f"the header is over the limit of {format_size(MAX_HEADER_BYTES)}, so the file is corrupt. "
                "Download it again."
            )

    def take(self, size: int) -> bytes:
        if self._at + size > len(self._buffer):
            self._fill(size)
        self._at += size
        return self._buffer[self._at - size : self._at]

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.take(struct.calcsize(layout)))

    def u32(self) -> int:
        return int.from_bytes(self.take(4), "little")

    def u64(self) -> int:
        return int.from_bytes(self.take(8), "little")

    def skip(self, size: int) -> None:
        self.require(size)
        while size:
            size -= len(self.take(min(size, _CHUNK)))

    def skip_strings(self, count: int) -> None:
        self.require(8 * count)
        while count:
            batch = min(count, _STRINGS_PER_MATCH)
            if batch == _STRINGS_PER_MATCH and (run := _run_of_short_strings().match(self._buffer, self._at)):
                self._at = run.end()
            else:
                self._skip_each_string(batch)
            count -= batch

    def _skip_each_string(self, count: int) -> None:
        for _ in range(count):
            end = self._at + 8 + int.from_bytes(self._buffer[self._at : self._at + 8], "little")
            if end <= len(self._buffer):
                self._at = end
            else:
                self.skip(self.u64())

    def _fill(self, size: int) -> None:
        self.require(size)
        self._buffer_offset += self._at
        self._buffer, self._at = self._buffer[self._at :], 0
        while len(self._buffer) < size:
            chunk = self._stream.read(max(_CHUNK, size - len(self._buffer)))
            if not chunk:
                self._file_bytes = self._buffer_offset + len(self._buffer)
                self.require(size)
            self._buffer += chunk
