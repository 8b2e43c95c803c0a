"""Works out what there is to gain from a captured program, before anything is tuned. It imports no framework."""

import json
import subprocess
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass

from farm.canonical import Json
from farm.hardware.classes import INTERPRETER
from farm.runtime.capture.graphs.merging import CapturedGraph
from farm.runtime.capture.logs import MergedLog, SampledLaunch
from farm.runtime.timing.log import BACKWARD, RunTiming

_NOTABLE_SHARE = 0.005  # entries below it get no roofline, and share one line of the report
_BOUNDS_SECONDS = 300


@dataclass(frozen=True)
class EntryShare:
    """Holds one entry's share of the program's steady time."""

    name: str
    kind: str  # "triton", "inductor" or "model"
    calls: int
    share: float
    least_share: float | None  # of the same time, if it ran at the roofline; None if that is not known


@dataclass(frozen=True)
class Gains:
    """Holds the entries' shares, the largest first. Steady time leaves out start-up, compilation and first calls."""

    steady_seconds: float
    entries: list[EntryShare]

    @property
    def untouched(self) -> float:
        """Returns the share of the time that lies outside every entry."""
        return max(0.0, 1 - sum(entry.share for entry in self.entries))

    @property
    def best_speedup(self) -> float:
        """Returns the speed-up if every entry ran at its roofline. One whose roofline is not known takes no time."""
        return 1 / max(self.untouched + sum(entry.least_share or 0 for entry in self.entries), 1e-3)

    def lines(self) -> list[str]:
        notable = [entry for entry in self.entries if entry.share >= _NOTABLE_SHARE]
        lines = [f"of the program's {self.steady_seconds:.3g} s of steady time, without start-up and compilation:"]
        for entry in notable:
            least = "" if entry.least_share is None else f"; {entry.least_share:.1%} at the roofline"
            lines.append(f"{entry.share:7.1%}  {entry.name} ({entry.kind}, {entry.calls} calls){least}")
        if small := self.entries[len(notable) :]:
            lines.append(f"{sum(entry.share for entry in small):7.1%}  smaller entries ({len(small)})")
        lines.append(f"{self.untouched:7.1%}  all else, which farm cannot touch")
        why = "by the roofline" if all(x.least_share is not None for x in notable) else "even if those took no time"
        return [*lines, f"tuning can make that at most {self.best_speedup:.2f}x faster, {why}"]


def estimate_gains(log: MergedLog, timing: RunTiming) -> Gains | None:
    """Sets the `share` of each graph and launch in the log, and sums those by entry. None if nothing ran twice."""
    if not timing.steady_seconds:
        return None
    task_counts: Counter[str] = Counter()
    for sample in log.samples:
        task_counts[sample.task] += sample.count
    parts: list[tuple[CapturedGraph | SampledLaunch, dict[str, float]]] = [(x, x.keys) for x in log.graphs]
    parts += [(sample, {sample.task: sample.count / task_counts[sample.task]}) for sample in log.samples]

    def timed(keys: dict[str, float], field: str, suffix: str = "") -> float:
        found = ((timing.entries.get(key + suffix), fraction) for key, fraction in keys.items())
        return sum(fraction * getattr(entry, field) for entry, fraction in found if entry)

    seconds = [timed(keys, "seconds") + timed(keys, "seconds", BACKWARD) for _, keys in parts]
    total = max(timing.process_seconds, sum(seconds))  # threads and streams may overlap, and launches lie in graphs
    questions = [
        _question(part, has_backward=bool(timed(keys, "calls", BACKWARD)))
        if spent >= _NOTABLE_SHARE * total / 4
        else None
        for (part, keys), spent in zip(parts, seconds, strict=True)
    ]
    groups: dict[tuple[str, str], list[tuple[int, float, float | None]]] = defaultdict(list)
    for (part, keys), spent, bound in zip(parts, seconds, _least_seconds(questions), strict=True):
        part.share = spent / total
        least = None if bound is None else min(part.share, bound * timed(keys, "timed_calls") / total)
        if isinstance(part, CapturedGraph):
            groups[part.name, part.kind].append((part.plan.calls.total(), part.share, least))
        else:
            groups[part.launch["function"], "triton"].append((part.count, part.share, least))
    entries = []
    for (name, kind), rows in groups.items():
        calls, shares, leasts = zip(*rows, strict=True)
        known = [least for least in leasts if least is not None]
        entries.append(EntryShare(name, kind, sum(calls), sum(shares), sum(known) if known else None))
    return Gains(timing.steady_seconds, sorted(entries, key=lambda entry: -entry.share))


def _question(part: CapturedGraph | SampledLaunch, has_backward: bool) -> Json | None:
    """Describes a call for bounds.py. A kernel's arithmetic is not known, and the interpreter has no roofline."""
    if isinstance(part, CapturedGraph):
        return {"graph": part.file, "sizes": part.usual_sizes(), "backward": has_backward, "hardware": part.hardware}
    return None if part.hardware == INTERPRETER.name else {"bytes": part.size}


def _least_seconds(questions: list[Json | None]) -> list[float | None]:
    """Asks a child process for each call's least time, so that this one imports no framework and holds no GPU."""
    if any(questions):
        command = [sys.executable, "-P", "-m", f"{__package__}.bounds"]
        try:
            done = subprocess.run(
                command, input=json.dumps(questions), capture_output=True, text=True, timeout=_BOUNDS_SECONDS
            )
            if done.returncode == 0:
                return json.loads(done.stdout.splitlines()[-1])
            why = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
        except subprocess.TimeoutExpired:
            why = f"it took over {_BOUNDS_SECONDS} s"
        print(f"farm: the roofline could not be measured: {why}", file=sys.stderr)
    return [None] * len(questions)
