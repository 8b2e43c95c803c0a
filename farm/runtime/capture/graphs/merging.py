"""Merges the graphs that a program's processes logged into those that a campaign tunes. It imports no framework."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from farm.canonical import Json, digest
from farm.runtime.capture.graphs.ranges import SizePlan, Sizes, hold, plan_sizes
from farm.runtime.capture.session import GRAPH_FORMAT

_USUAL_SIZES = 4


@dataclass
class CapturedGraph:
    """Holds a graph as one entry tunes it."""

    kind: str  # the entry's key, "inductor" or "model"
    name: str
    hardware: str
    identity: str  # stays the same while the graph and the meaning of its arguments do
    file: Json  # what a worker rebuilds it from
    plan: SizePlan
    keys: dict[str, float]  # the `graph_key` of each graph that it stands for, and the part of their calls that it does
    share: float | None = None  # of the program's steady time

    def usual_sizes(self) -> list[dict[str, int]]:
        """Returns the symbols' values in a few calls that are spread evenly from the smallest to the largest."""
        ordered = sorted(self.plan.calls.elements(), key=math.prod)
        count = min(len(self.plan.calls), _USUAL_SIZES)
        chosen = (ordered[(2 * step + 1) * len(ordered) // (2 * count)] for step in range(count))
        return [dict(zip(self.plan.formulas, sizes, strict=True)) for sizes in chosen]

    def settings(self) -> Json:
        """Returns the entry's keys, apart from its file, name and hardware. Its weight is for each of its requests."""
        calls, bounds = self.plan.calls.total(), self.plan.bounds
        settings: Json = {}
        if self.kind == "inductor":
            mode = {
                "training": self.file["trains"],
                "autocast": (self.file["autocast"] or "").removeprefix("torch."),
            }
            settings = {key: value for key, value in mode.items() if value}
        if bounds:
            settings["ranges"] = {name: {"from": low, "to": high} for name, (low, high) in bounds.items()}
            settings["shapes"] = self.plan.shapes
        requests = sum(map(bool, self.plan.shapes)) + 1 if len(self.plan.calls) > 1 else 1
        return settings | {"weight": math.ceil(calls / requests)}


@dataclass
class _Logged:
    """Holds all that was logged of one graph."""

    event: Json = field(default_factory=dict)
    keys: set[str] = field(default_factory=set)
    samples: list[Json] = field(default_factory=list)
    calls: Counter[frozenset[tuple[str, int]]] = field(default_factory=Counter)

    def sizes(self) -> Counter[Sizes]:
        return Counter({tuple(map(dict(x).__getitem__, self.event["symbols"])): n for x, n in self.calls.items()})


class GraphLog:
    """Collects the events that `RecordedGraph` describes."""

    def __init__(self) -> None:
        self._logged: dict[str, _Logged] = defaultdict(_Logged)
        self.left_out: Counter[str] = Counter()  # sizes that no entry covers, by their graph's name

    def add(self, event: Json) -> None:
        if "graph" in event:
            self._logged[event["graph"]].event = event
            self._logged[event["graph"]].keys.add(event["key"])
        elif "contents" in event:
            self._logged[event["contents"]].samples.append(event)
        else:
            self._logged[event["call"]].calls[frozenset(event["sizes"].items())] += 1

    def graphs(self) -> list[CapturedGraph]:
        """Returns the graphs to tune. A dynamic one stands for those that were traced with some of its sizes fixed."""
        general: list[_Logged] = []
        complete = (each for each in self._logged.values() if each.event and each.samples and each.calls)
        for logged in sorted(complete, key=lambda each: -len(each.event["varying"])):
            if not any(_absorb(other, logged) for other in general):
                general.append(logged)
        graphs = [graph for logged in general for graph in self._captured(logged)]
        names = Counter(graph.name for graph in graphs)
        for graph in graphs:
            graph.name += f"-{graph.identity[:4]}" * (names[graph.name] > 1)
        return sorted(graphs, key=lambda graph: graph.name)

    def _captured(self, logged: _Logged) -> Iterator[CapturedGraph]:
        event, calls = logged.event, logged.sizes()
        plans = plan_sizes(event["symbols"], event["guards"], calls)
        if missing := len(calls) - sum(len(plan.calls) for plan in plans):
            self.left_out[event["name"]] += missing
        samples = sorted(logged.samples, key=lambda each: math.prod(max(size, 1) for size in each["sizes"].values()))
        contents = {position: summary for each in samples for position, summary in each["inputs"].items()}
        for plan in plans:
            file = {
                "format": GRAPH_FORMAT,
                "kind": event["kind"],
                "arguments": [*plan.bounds],
                "symbols": plan.formulas,
            }
            identity = digest([event["graph"], plan.formulas, plan.bounds if plans[1:] else None])[:16]
            file |= event["stored"] | {"contents": contents, "sampled_at": samples[-1]["sizes"]}
            keys = dict.fromkeys(logged.keys, plan.calls.total() / calls.total())
            yield CapturedGraph(event["kind"], event["name"], event["hardware"], identity, file, plan, keys)


def _absorb(general: _Logged, special: _Logged) -> bool:
    """Adds a graph's calls to those of a more dynamic form of it. Returns False if the other is no such form."""
    ours, theirs = general.event, special.event
    varying = set(ours["varying"])
    if not varying.issuperset(theirs["varying"]) or any(ours[x] != theirs[x] for x in ("kind", "hardware", "outline")):
        return False
    numbers = enumerate(zip(ours["numbers"], theirs["numbers"], strict=True))
    if any(one != other and index not in varying for index, (one, other) in numbers):
        return False
    symbols_at = {each["index"]: symbol for symbol, each in theirs["symbols"].items()}
    indices = {symbol: each["index"] for symbol, each in ours["symbols"].items() if "value" not in each}
    unused = {symbol: each["value"] for symbol, each in ours["symbols"].items() if "value" in each}
    if any(index is None or (index in theirs["varying"] and index not in symbols_at) for index in indices.values()):
        return False
    calls: Counter[frozenset[tuple[str, int]]] = Counter()
    for sizes, count in special.calls.items():
        values = unused | {
            symbol: dict(sizes)[symbols_at[index]] if index in symbols_at else int(theirs["numbers"][index])
            for symbol, index in indices.items()
        }
        # Dynamo never takes a size of 0 or 1 as dynamic, so the dynamic graph need not be right there.
        if any(ours["symbols"][x]["is_size"] and values[x] < 2 for x in values) or not hold(ours["guards"], values):
            return False
        calls[frozenset(values.items())] += count
    general.calls += calls
    general.keys |= special.keys
    return True
