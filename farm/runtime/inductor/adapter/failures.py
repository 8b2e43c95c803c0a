"""Lets one feature of the adapter fail without the others, on a PyTorch whose private API has changed."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from farm.errors import FarmError, MissWarning

# Dynamo expects a backend to let these through. They are matched by name, since its modules are private too.
_DYNAMO_SIGNALS = {"RestartAnalysis", "SkipFrame"}

_reported: set[str] = set()


@contextmanager
def optional(feature: str) -> Iterator[None]:
    """Ends a `with` block that fails, and reports that farm does without the feature."""
    try:
        yield
    except Exception as error:
        if not is_failure(error):
            raise
        report_failure(feature, error)


def is_failure(error: Exception) -> bool:
    """Says whether an exception shows a fault, and is not one that farm, a warning filter or Dynamo meant to raise."""
    is_signal = any(kind.__name__ in _DYNAMO_SIGNALS for kind in type(error).__mro__)
    return not is_signal and not isinstance(error, FarmError | Warning)


def describe_failure(feature: str, error: Exception) -> str:
    cause = str(error).strip().partition("\n")[0]
    return f"{feature} failed on PyTorch {torch.__version__} ({type(error).__name__}: {cause})"


def report_failure(feature: str, error: Exception) -> None:
    """Warns that a feature failed, once in a process."""
    if feature not in _reported:
        _reported.add(feature)
        message = f"farm: torch.compile: {describe_failure(feature, error)}; Inductor does that part as usual"
        warnings.warn(message, MissWarning, stacklevel=1)
