"""How a tuner says that a candidate, or a whole task, is no good."""

from farm.errors import FarmError
from farm.records.types import Outcome


class CandidateError(FarmError):
    """Becomes a trial's outcome; the campaign goes on."""

    outcome: Outcome = "run_error"


class WrongResultError(CandidateError):
    outcome = "wrong"


class BuildError(CandidateError):
    outcome = "build_error"


class OutOfResourcesError(CandidateError):
    outcome = "out_of_resources"


class UncheckableError(FarmError):
    """No candidate could be told right from wrong, so the task ends with no winner."""
