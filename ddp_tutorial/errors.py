"""The exception for errors that the user can fix."""


class UsageError(ValueError):
    """Bad input. The message names the cause and the fix, so it needs no traceback."""
