"""The error tree. Each class carries the exit code that the command line gives it."""

from collections.abc import Iterable


class GgplanError(Exception):
    """A failure whose message names the cause and the next step."""

    exit_code = 4


class DoesNotFitError(GgplanError):
    """The model cannot be served in the memory that there is."""

    exit_code = 1


class UsageError(GgplanError):
    """A flag, a value or a settings file is wrong."""

    exit_code = 2


class ModelError(GgplanError):
    """The model is unreadable, or llama.cpp cannot run it."""

    exit_code = 3


class MachineError(GgplanError):
    """The machine, the network or the backend failed."""

    exit_code = 4


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to an error, or "" when nothing is close."""
    from difflib import get_close_matches

    by_lower_case = {choice.lower(): choice for choice in choices}
    close = get_close_matches(word.lower(), by_lower_case, n=1, cutoff=0.55)
    return f" Did you mean {by_lower_case[close[0]]!r}?" if close else ""
