"""The errors that the command line reports without a traceback."""


class UserError(Exception):
    """Bad input. The message names the cause and the fix, in a line or two."""


class Stopped(Exception):
    """A signal asked us to stop, and the work so far is saved."""


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
