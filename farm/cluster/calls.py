"""Tracks the calls that one worker has yet to answer, and notices when it hangs."""

import os
from collections.abc import Iterable
from typing import Any

from farm.cluster.protocol import Worker, WorkerCall
from farm.hardware.classes import HardwareClass
from farm.hardware.slots import Slot

_PULSES_PER_LIMIT = 12


def silent_seconds() -> float:
    """Returns how long a worker that has calls may show no sign of progress."""
    return float(os.environ.get("FARM_SILENT_SECONDS", 60))


class OpenCalls:
    """Holds a worker's unanswered calls, and counts them by slot or class in `Worker.calls`.

    No call has a time limit of its own, since a batch may rightly take seconds or hours. But every step of one has a
    limit that the worker enforces, so the worker is sound while it answers, or while its `pulse` keeps changing.
    """

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._open: dict[WorkerCall[Any], Slot | HardwareClass | None] = {}
        self._silence = 0.0  # seconds since the last sign of progress
        self._pulse = (0, 0.0)
        self.is_taking_pulse = False
        self.waits_for_locks = False  # of another campaign on its host

    def __len__(self) -> int:
        return len(self._open)

    @property
    def has_hung(self) -> bool:
        return self._silence > silent_seconds()

    @property
    def needs_pulse(self) -> bool:
        return not self.is_taking_pulse and self._silence > silent_seconds() / _PULSES_PER_LIMIT

    def add(self, call: WorkerCall[Any], arguments: Iterable[object]) -> None:
        used = self._open[call] = next((each for each in arguments if isinstance(each, Slot | HardwareClass)), None)
        if used and self._worker.held is not None:
            self._worker.calls[used] += 1

    def end(self, call: WorkerCall[Any]) -> bool:
        """Removes a call that has been answered. Returns False if it was given up for lost before that."""
        if call not in self._open:
            return False
        if (used := self._open.pop(call)) and self._worker.held is not None:
            self._worker.calls[used] -= 1
            self._worker.called.add(used)
        self._silence, self.waits_for_locks = 0.0, False
        return True

    def give_up(self) -> list[WorkerCall[Any]]:
        calls, self._open = list(self._open), {}
        return calls

    def pass_time(self, seconds: float) -> None:
        self._silence = self._silence + seconds if self._open else 0.0

    def note_pulse(self, pulse: tuple[int, float]) -> None:
        self.is_taking_pulse = False
        self.waits_for_locks = bool(self._open) and pulse[0] == self._pulse[0] and pulse[1] > self._pulse[1]
        if pulse != self._pulse:
            self._pulse, self._silence = pulse, 0.0
