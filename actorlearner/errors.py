"""Defines the errors that users see. Each message names the cause and the way out."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class UsageError(ValueError):
    """The input is bad. The command line prints this without a traceback and exits 2."""


class RunFailed(RuntimeError):
    """A run could not go on. The command line prints this without a traceback and exits 1."""


class EnvFault(RunFailed):
    """An env gave something that does not fit its spaces."""


@contextmanager
def explain_os_error(action: str, fix: str = "") -> Iterator[None]:
    """Turns an OSError into a UsageError that reads "cannot `action`: the cause. `fix`"."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot {action}: {error.strerror or error}. {fix}".strip()) from None


def suggestion(word: str, known: Iterable[str], spell: Callable[[str], str] = str) -> str:
    """Returns a sentence that offers the nearest known word, or an empty string."""
    close = get_close_matches(word, list(known), n=1)
    return f" Did you mean {spell(close[0])}?" if close else ""
