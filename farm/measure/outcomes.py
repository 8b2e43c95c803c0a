"""Defines the errors by which a tuner rejects a candidate, or a whole task."""

from farm.errors import FarmError
from farm.records.types import Outcome


class CandidateError(FarmError):
    """Raised when a candidate fails. Its `outcome` becomes the trial's, and the campaign goes on."""

    outcome: Outcome = "run_error"


class WrongResultError(CandidateError):
    """Raised when a candidate's output is wrong, or it writes where it must not."""

    outcome = "wrong"


class BuildError(CandidateError):
    """Raised when a candidate does not compile."""

    outcome = "build_error"


class OutOfResourcesError(CandidateError):
    """Raised when a candidate needs more of something than the device has, such as shared memory."""

    outcome = "out_of_resources"


class UncheckableError(FarmError):
    """Raised when right candidates cannot be told from wrong ones. The task ends with no winner."""


class DisagreementError(UncheckableError):
    """Raised when the stock candidates give different answers. The task's earlier winners are withdrawn too."""
