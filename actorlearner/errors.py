"""Defines the errors that users see. Each message names the cause and the way out."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from urllib.parse import quote

# The secrets that this process has handed to the user's code, and what to show for each.
_concealed: dict[str, str] = {}


def conceal(secret: str, shown: str) -> None:
    """Has `scrubbed`, and so every error of ours, show `shown` in place of a secret."""
    if len(secret) >= 6:  # a shorter one would be found in ordinary words and numbers
        for form in (secret, repr(secret)[1:-1], quote(secret, safe="", errors="replace")):
            _concealed.setdefault(form, shown)


def scrubbed(message: str) -> str:
    """Takes the secrets that are in use out of a message, since an env's or a library's error may quote them."""
    for secret in sorted(_concealed, key=len, reverse=True):
        message = message.replace(secret, _concealed[secret])
    return message


class _Scrubbed(Exception):
    def __init__(self, *parts: object) -> None:
        super().__init__(*(scrubbed(part) if isinstance(part, str) else part for part in parts))


class UsageError(_Scrubbed, ValueError):
    """The input is bad. The command line prints this without a traceback and exits 2."""


class MissingExtra(UsageError, ModuleNotFoundError):
    """An optional dependency is not installed."""


class RunFailed(_Scrubbed, RuntimeError):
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
