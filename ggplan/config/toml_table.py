"""A TOML table whose errors name the file, the line and the nearest valid key."""

import math
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ggplan.config.text_file import read_text
from ggplan.errors import UsageError, did_you_mean
from ggplan.units import parse_size

T = TypeVar("T")
Route = tuple[str | int, ...]


class _Document(NamedTuple):
    path: Path
    lines: list[str]

    def line_of(self, route: Route) -> int:
        """tomllib keeps no positions, so this finds the shortest start of the file that holds `route`."""
        absent, present = 0, len(self.lines)
        while present - absent > 1:
            middle = (absent + present) // 2
            absent, present = (absent, middle) if self._holds(route, middle) else (middle, present)
        return present

    def _holds(self, route: Route, count: int) -> bool:
        node: Any = None
        for end in range(count, len(self.lines) + 1):  # on to the end of a value that spans lines
            try:
                node = tomllib.loads("\n".join(self.lines[:end]))
                break
            except tomllib.TOMLDecodeError:
                continue
        try:
            for step in route:
                node = node[step]
        except LookupError:
            return False
        return True


class Table:
    """Keys match in any letter case, and with hyphens for underscores."""

    def __init__(self, values: Mapping[str, Any], document: _Document, route: Route = ()) -> None:
        self._values, self._document, self._route = values, document, route
        self._spellings = {key.lower().replace("-", "_"): key for key in values}

    @classmethod
    def load(cls, path: Path, version: int) -> "Table":
        text = read_text(path)
        try:
            table = cls(tomllib.loads(text), _Document(path, text.split("\n")))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise _syntax_error(path, text, str(error)) from None
        found = table.get("version", whole_number)
        if found is None:
            raise UsageError(f"{path}: the file has no version. Put `version = {version}` on its first line.")
        if found != version:
            raise table.error(f"this ggplan reads version {version}, not {found}. Upgrade ggplan.", "version")
        return table

    @property
    def folder(self) -> Path:
        return self._document.path.parent

    def __contains__(self, key: str) -> bool:
        return key in self._spellings

    def error(self, message: str, key: str | None = None) -> UsageError:
        route = self._route if key is None else (*self._route, self._spellings.get(key, key))
        dotted = "".join(f"[{step + 1}]" if isinstance(step, int) else f".{step}" for step in route).lstrip(".")
        place = f"{self._document.path}:{self._document.line_of(route)}: {dotted}" if route else self._document.path
        return UsageError(f"{place}: {message}")

    def allow(self, keys: Iterable[str]) -> None:
        known = list(keys)
        for key in self._values:
            plain = key.lower().replace("-", "_")
            if plain not in known:
                hint = did_you_mean(plain, known) or f" The keys here are {', '.join(known)}."
                raise self.error(f"unknown key.{hint}", plain)
            if self._spellings[plain] != key:
                raise self.error(f"this repeats the key {key!r}. Keep one.", plain)

    def get(self, key: str, read: Callable[[Any], T]) -> T | None:
        """The value of `key` through `read`, whose UsageError is given its place."""
        if key not in self:
            return None
        try:
            return read(self._values[self._spellings[key]])
        except UsageError as error:
            raise self.error(str(error), key) from None

    def fields(self, readers: Mapping[str, Callable[[Any], Any]]) -> dict[str, Any]:
        """Those keys of `readers` that are present, each read."""
        return {key: self.get(key, read) for key, read in readers.items() if key in self}

    def table(self, key: str) -> "Table":
        spelling = self._spellings.get(key, key)
        return self._child(self._values.get(spelling, {}), spelling)

    def entries(self, key: str, shorthand: str | None = None) -> list["Table"]:
        """The tables listed under `key`. A plain value there stands for a table with the one key `shorthand`."""
        spelling = self._spellings.get(key, key)
        value = self._values.get(spelling, [])
        items: dict[Route, Any] = {(spelling,): value}
        if isinstance(value, list):
            items = {(spelling, at): item for at, item in enumerate(value)}
        return [
            _Shorthand({shorthand: item}, self._document, (*self._route, *steps))
            if shorthand and not isinstance(item, dict)
            else self._child(item, *steps)
            for steps, item in items.items()
        ]

    def named(self, key: str) -> dict[str, "Table"]:
        """The tables written as [key.NAME], or as [[key]] with a `name`."""
        if isinstance(self._values.get(self._spellings.get(key, key)), list):
            pairs = [(entry.get("name", text), entry) for entry in self.entries(key)]
        else:
            parent = self.table(key)
            pairs = [(name, parent._child(value, name)) for name, value in parent._values.items()]
        tables: dict[str, Table] = {}
        for name, table in pairs:
            if not name or name.casefold() in map(str.casefold, tables):
                raise table.error("each entry needs a name of its own.")
            tables[name] = table
        return tables

    def _child(self, value: object, *steps: str | int) -> "Table":
        child = Table(value if isinstance(value, dict) else {}, self._document, (*self._route, *steps))
        if not isinstance(value, dict):
            raise child.error(f"expected a table of keys, not {value!r}. Start one with a [heading].")
        return child


class _Shorthand(Table):
    def error(self, message: str, key: str | None = None) -> UsageError:
        return super().error(message)  # its one key is not in the file


def _syntax_error(path: Path, text: str, message: str) -> UsageError:
    position = re.search(r" \(at line (\d+), column \d+\)", message)
    if position is None:
        return UsageError(f"{path}: this is not valid TOML: {message}. Close the last quote or bracket.")
    line = text.split("\n")[int(position[1]) - 1].strip()
    advice = "Put text and sizes in straight quotes, and write each key once."
    if "\\" in line:
        advice = "Put a value that has backslashes in single quotes."
    elif "\u00a0" in line:
        advice = "Replace its no-break space with a plain one."
    return UsageError(f"{path}:{position[1]}: not valid TOML ({message[: position.start()]}): {line[:80]!r}. {advice}")


def text(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip():
        raise UsageError(f"expected text in quotes, not {value!r}.")
    return str(value)


def flag(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "false", "no", "off"):
        raise UsageError(f"expected true or false, not {value!r}.")
    return word in ("true", "yes", "on")


def whole_number(value: object) -> int:
    match = re.fullmatch(r"([0-9]{1,18})(\.0)?", str(value).strip())
    if match is None:
        raise UsageError(f"expected a whole number, not {value!r}.")
    return int(match[1])


def number(value: object) -> float:
    try:
        result = float(str(value))
    except ValueError:
        result = math.nan
    if not 0 <= result < math.inf:
        raise UsageError(f"expected a number such as 12.5, not {value!r}.")
    return result


def size(value: object) -> int:
    return parse_size(str(value))
