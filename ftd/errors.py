"""The error that reaches users as one message, with no traceback."""


class FtdError(Exception):
    """The text names the cause and, where there is one, the fix."""
