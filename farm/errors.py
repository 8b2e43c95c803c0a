"""The errors that users see."""


class FarmError(Exception):
    """Something failed, and the message says what. Exit status 1."""


class InputError(FarmError):
    """The user's input is at fault; the message names the place and the cause. Exit status 2."""


class MissError(FarmError, LookupError):
    """A pulled folder has no winner for what was asked, and the user wants no fallback."""


class FallbackWarning(UserWarning):
    """A model, or a part of one, runs in PyTorch because it could not be compiled."""


class MissWarning(UserWarning):
    """A pulled folder has no winner for what was asked, so something untuned runs."""
