"""The root of every error that is meant for a person to read."""


class RvpError(Exception):
    """Its text names the cause and the remedy, so the CLI prints it without a traceback."""


class InvalidInputError(RvpError, ValueError):
    """Something a user typed or saved cannot be understood."""
