"""Every option of the pinned llama-server, so that a misspelt one is told from one that leaves memory alone."""

import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from functools import cache
from importlib.resources import files

from ggplan.errors import UsageError
from ggplan.flags import FIT_FLAGS, FLAG_GROUPS, FLAGS, UNPRICED_FLAGS

_VARIABLE = "LLAMA_ARG_"
_MISSPELT = 0.85  # how alike two names must be; a newer build's flag is rarely this close to an older one


@cache
def server_options() -> Mapping[str, tuple[str, ...]]:
    """Each flag and variable, with all the names of its option."""
    lines = files("ggplan.check").joinpath("server_flags.txt").read_text().splitlines()
    return {name: tuple(line.split()) for line in lines if not line.startswith("#") for name in line.split()}


def unknown_option(name: str, known: Iterable[str]) -> str:
    """A warning about `name`, which is not among `known`. A near miss is an error."""
    by_lower_case = {choice.lower(): choice for choice in known}
    if close := get_close_matches(name.lower(), by_lower_case, n=1, cutoff=_MISSPELT):
        raise UsageError(f"llama-server has no option {name!r}. Did you mean {by_lower_case[close[0]]!r}?")
    return f"The llama-server that ggplan models has no option {name!r}. If yours does, its memory is not counted."


def vet_flags(words: Iterable[str]) -> list[str]:
    """Warnings about the flags among `words` that the pinned llama-server would refuse."""
    warnings = []
    for word in words:
        flag = re.fullmatch(r"([-\u2010-\u2015]{1,2}[A-Za-z][\w.-]*)([=\s].*)?", word, re.DOTALL)
        if flag is None:
            continue
        name, rest = flag[1].replace("_", "-"), flag[2] or ""
        if not name.isascii() or rest[:1].isspace():
            raise UsageError(f"{word!a} is one word, or has a typographic dash or space. Type the flag again.")
        if name not in server_options() and name not in FLAGS:
            warnings.append(unknown_option(name, server_options()))
        elif rest or name not in server_options():
            warnings.append(f"The llama-server that ggplan models refuses {name}{rest[:1]}. It is priced as meant.")
    return warnings


def environment_flags(env: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """The flags that the LLAMA_ARG_* variables of `env` stand for, and warnings about the unknown ones."""
    flags, known = [], set(server_options())
    for flag in (flag for group in FLAG_GROUPS.values() for flag in group if flag.env):
        variable, negation = f"{_VARIABLE}{flag.env}", f"{_VARIABLE}NO_{flag.env}"
        known |= {variable, negation}
        if flag.negations and negation in env:  # whatever its value
            flags.append(flag.negations[0])
        elif variable in env:
            flags.append(f"{flag.names[0]}={env[variable]}")
    for name in (*FIT_FLAGS, *UNPRICED_FLAGS):
        if name.startswith("--") and (variable := server_options()[name][-1]) in env:
            flags.append(f"{name}={env[variable]}")
    ours = [name for name in env if name.upper().startswith(_VARIABLE) and name not in known]
    return flags, [unknown_option(name, known) for name in ours if name.replace("_NO_", "_", 1) not in known]


def take_option(words: list[str], *names: str) -> tuple[str | None, list[str]]:
    """The last value of the option with `names`, and `words` without that option."""
    value, rest, pending = None, [], iter(words)
    for word in pending:
        name, equals, attached = word.partition("=")
        if name.replace("_", "-") not in names:
            rest.append(word)
        elif (value := attached if equals else next(pending, None)) is None:
            raise UsageError(f"{name} needs a value.")
    return value, rest
