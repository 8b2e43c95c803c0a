"""Finds the pulled winner for a launch: its own, its bucket's, or the nearest shape's."""

import math
from collections import defaultdict
from typing import Any

from farm.canonical import Json
from farm.runtime.folder import PulledWinner, ServedWinners
from farm.runtime.triton.fingerprint import kernel_fingerprint
from farm.runtime.triton.launch import Launch


class TritonWinnerIndex:
    """Looks up launches among the Triton winners that were pulled for one hardware class."""

    def __init__(self, served: ServedWinners) -> None:
        self._served = served
        self.hardware = served.hardware  # the class that they were tuned on
        self._by_name: dict[tuple[str, bool], list[PulledWinner]] = defaultdict(list)
        for winner in served.by_key.values():
            definition = winner.workload["definition"]
            if "kernel" in definition:
                self._by_name[definition["name"], definition["autotuned"]].append(winner)

    def exact(self, launch: Launch) -> PulledWinner | None:
        return self._served.by_key.get(launch.key())

    def nearest(self, launch: Launch) -> list[tuple[float, PulledWinner]]:
        """Returns the kernel's winners that differ from the launch in sizes alone, with their distances.

        The nearest comes first. A winner whose bucket holds the launch is at distance 0.
        """
        arguments = launch.task_arguments()
        distances = [
            (_distance(arguments, winner.workload["definition"]["arguments"]), winner)
            for winner in self._with_same_code(launch)
        ]
        return sorted((pair for pair in distances if pair[0] < math.inf), key=lambda pair: pair[0])

    def why_missing(self, launch: Launch) -> str:
        if self._served.why_empty:
            return self._served.why_empty
        if self._with_same_code(launch):
            return "it was tuned for other arguments"
        return "its code has changed since it was tuned" if self._with_same_name(launch) else "it was not tuned"

    def _with_same_name(self, launch: Launch) -> list[PulledWinner]:
        return self._by_name.get((launch.function.__name__, launch.autotuned), [])

    def _with_same_code(self, launch: Launch) -> list[PulledWinner]:
        fingerprint = kernel_fingerprint(launch.kernel)
        return [
            winner for winner in self._with_same_name(launch) if winner.workload["definition"]["kernel"] == fingerprint
        ]


def _distance(arguments: Json, tuned: Json) -> float:
    if arguments.keys() != tuned.keys():
        return math.inf
    return sum(_gap(value, tuned[name]) for name, value in arguments.items())


def _gap(value: Any, tuned: Any) -> float:
    """Returns the log ratio of two sizes, where `tuned` may be a bucket. Other values are equal or infinitely far."""
    if isinstance(tuned, dict) and type(value) is int:
        tuned = min(max(value, tuned["from"]), tuned["to"])
    if type(value) is int and type(tuned) is int and min(value, tuned) >= 0:
        return abs(math.log((value + 0.5) / (tuned + 0.5)))
    return 0 if value == tuned else math.inf
