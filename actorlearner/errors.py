"""The errors that users see. Each message names the cause and the way out."""

from collections.abc import Callable, Iterable
from difflib import get_close_matches


class UsageError(ValueError):
    """Bad input. The command line prints it without a traceback and exits 2."""


class RunFailed(RuntimeError):
    """A run could not go on. The command line prints it without a traceback and exits 1."""


class EnvFault(RunFailed):
    """An env gave something that does not fit its spaces."""


def suggestion(word: str, known: Iterable[str], spell: Callable[[str], str] = str) -> str:
    """A sentence that offers the nearest known word, or nothing."""
    close = get_close_matches(word, list(known), n=1)
    return f" Did you mean {spell(close[0])}?" if close else ""
