"""Defines what passes between a worker and its processes: a method call one way, and its result or error back."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Concatenate, Generic, ParamSpec, TypeVar

from farm.errors import FarmError, InputError
from farm.measure.outcomes import CandidateError, DisagreementError, UncheckableError
from farm.passwords import redact
from farm.records.types import Outcome

Handler = TypeVar("Handler")  # the class whose instance answers calls in the other process
P = ParamSpec("P")
T = TypeVar("T")

_MESSAGE_LENGTH = 2000


class MethodCall(Generic[Handler, T]):
    """Holds a method and its arguments, such as `MethodCall(ChildHandler.build, task, candidate)`.

    Another process supplies `self`. The method is pickled by name, so both sides must be able to import its class.
    """

    def __init__(self, method: Callable[Concatenate[Handler, P], T], /, *args: P.args, **kwargs: P.kwargs) -> None:
        self._method: Callable[..., T] = method
        self._args, self._kwargs = args, kwargs

    def apply_to(self, handler: Handler) -> T:
        return self._method(handler, *self._args, **self._kwargs)


@dataclass
class ChildError(Exception):
    """Raised in the parent when a call to another process fails.

    It holds plain values and not the original exception, which might need a framework to be unpickled.
    """

    message: str
    outcome: Outcome | None = None  # set for a timeout, a crash or a CandidateError
    bad_input: bool = False  # it was an InputError
    uncheckable: bool = False  # it was an UncheckableError
    disagreement: bool = False  # it was a DisagreementError

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return ChildError, (self.message, self.outcome, self.bad_input, self.uncheckable, self.disagreement)

    def __str__(self) -> str:
        return self.message


def serve(connection: Connection, handler: object) -> None:
    """Answers each MethodCall with its result or a ChildError, until the other end closes the connection."""
    while True:
        try:
            call = connection.recv()
        except (EOFError, ConnectionError):
            return
        try:
            connection.send(call.apply_to(handler))
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            connection.send(_as_child_error(error))


def shortened(text: str) -> str:
    """Returns a message fit to store: with no password, and cut in the middle if long, as causes lie at the ends."""
    text = redact(text.strip())
    half = _MESSAGE_LENGTH // 2
    return text if len(text) <= _MESSAGE_LENGTH else f"{text[:half]} [...] {text[-half:]}"


def _as_child_error(error: BaseException) -> ChildError:
    message = str(error) if isinstance(error, FarmError) else f"{type(error).__name__}: {error}"
    return ChildError(
        shortened(message),
        outcome=error.outcome if isinstance(error, CandidateError) else None,
        bad_input=isinstance(error, InputError),
        uncheckable=isinstance(error, UncheckableError),
        disagreement=isinstance(error, DisagreementError),
    )
