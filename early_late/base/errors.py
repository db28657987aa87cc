"""The errors that the command line reports without a traceback."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class UserError(Exception):
    """Bad input. The message names the cause and the fix, in a line or two."""


class Stopped(Exception):
    """A signal asked us to stop, and the work so far is saved."""


@contextmanager
def as_user_error(opening: str, hint: str = "") -> Iterator[None]:
    """Around other people's code, which may raise anything. A UserError passes as it is."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{opening}: {first_line(error)}{hint}") from error


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]


def listed(names: Sequence[str], most: int) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
