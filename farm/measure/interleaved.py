"""Times several kernels in turns, so that a drifting clock speed affects them all alike."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass


@dataclass
class Timings:
    """Holds the samples of an interleaved timing so far. Samples at the same position come from the same round."""

    samples: dict[str, list[float]]
    rounds: int = 0
    seconds: float = 0.0  # since the first round began


def time_interleaved(timers: Mapping[str, Callable[[], float]], until: Callable[[Timings], bool]) -> Timings:
    """Takes one sample from each timer in every round, and stops after the first round for which `until` holds.

    Each round starts with another timer, since the kernel that runs first may find the caches in another state.
    """
    names, started = list(timers), time.monotonic()
    timings = Timings({name: [] for name in names})
    while not (timings.rounds and until(timings)):
        first = timings.rounds % len(names)
        for name in names[first:] + names[:first]:
            timings.samples[name].append(timers[name]())
        timings.rounds, timings.seconds = timings.rounds + 1, time.monotonic() - started
    return timings
