"""The exception for errors that the user can fix."""


class InputError(ValueError):
    """Invalid settings or data. The message states the problem, its location and the fix."""
