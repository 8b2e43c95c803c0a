"""A tuner that starts at once, whose candidates misbehave on request. Candidate n of `count` takes 100 + n µs."""

import ctypes
import os
import subprocess
import time
from pathlib import Path

from farm.canonical import digest
from farm.errors import InputError
from farm.measure.outcomes import DisagreementError, OutOfResourcesError, UncheckableError, WrongResultError
from farm.tuners.entry import Entry
from farm.tuners.protocol import Bench, Case, Request, Task, Tuner
from farm.tuners.sources import load_object

_leaked = []


class ToyEntry(Entry):
    toy: str
    count: int = 8
    stock: int = 1  # how many of the candidates
    fastest: int = 0
    faults: dict[int, str] = {}  # noqa: RUF012
    task_fault: str | None = None
    seconds: float = 0  # that each check takes
    gate: str | None = None  # a file that each check waits for
    check_log: str | None = None  # a file that gets a line for each check
    reference: str = ""
    data: str | None = None
    function: str | None = None  # the user's code; what it returns goes into the definition
    after: str | None = None
    deadline: float = 1
    untuned: str | None = None  # "ok" gives it an untuned form of 200 µs, and a fault one that misbehaves
    has_breakdown: bool = False
    searchers: int = 1
    searcher_log: str | None = None  # a file that gets each searcher's seat


def misbehave(fault):
    if fault == "hang":
        subprocess.run(["sleep", "600"])
    elif fault == "segfault":
        ctypes.string_at(0)
    elif fault == "exit":
        raise SystemExit(3)
    elif fault == "raise":
        raise RuntimeError("no such luck")
    elif fault == "leak":
        _leaked.append(b"x" * (600 << 20))
    elif fault == "wrong":
        raise WrongResultError("off by one")
    elif fault == "disagreement":
        raise DisagreementError("two answers")
    elif fault == "too_big":
        raise OutOfResourcesError("too much shared memory")


class ToySearcher:
    def __init__(self, space, knowledge):
        self._fault = space["task_fault"]
        if space["searcher_log"]:
            with open(space["searcher_log"], "a") as file:
                print(knowledge.seat[0], file=file)
        tried = {trial["candidate"]["n"] for trial in knowledge.trials}
        order = dict.fromkeys([seed["n"] for seed in knowledge.seeds] + list(range(space["count"])))
        self._left = [n for n in reversed(order) if n not in tried]

    def propose(self, count):
        if self._fault in ("raise", "segfault"):
            misbehave(self._fault)
        if self._fault == "barren":
            return []
        return [{"n": self._left.pop()} for _ in range(min(count, len(self._left)))] or None

    def observe(self, trials):
        tried = {trial["candidate"]["n"] for trial in trials}  # some were proposed before this searcher began
        self._left = [n for n in self._left if n not in tried]


class ToyKernel:
    def __init__(self, space, n):
        self._space, self._n = space, n

    def check(self):
        while self._space["gate"] and not os.path.exists(self._space["gate"]):
            time.sleep(0.1)
        start = time.time()
        time.sleep(self._space["seconds"])
        if check_log := self._space["check_log"]:
            with open(check_log, "a") as file:
                cpus = ",".join(map(str, sorted(os.sched_getaffinity(0))))
                device = os.environ.get("CUDA_VISIBLE_DEVICES") or cpus
                file.write(f"{self._space['toy']} {self._n} {os.getpid()} {device} {start} {time.time()}\n")
        misbehave(self._space["faults"].get(str(self._n)))

    def time(self):
        return 100.0 + abs(self._n - self._space["fastest"])

    def breakdown(self):
        return {"half": self.time() / 2}


class ToyBench(Bench):
    def __init__(self, space):
        if space["task_fault"] == "uncheckable":
            raise UncheckableError("uncheckable: the expected output is all zero")
        self._space = space

    def load(self, candidate, artifact):
        return ToyKernel(self._space, artifact)

    def untuned(self):
        return self._space["untuned"] and (lambda: misbehave(self._space["untuned"]) or 200.0)


class ToyTuner(Tuner):
    name = "toy"
    entries = {"toy": ToyEntry}  # noqa: RUF012
    kinds = ("cpu", "interpreter", "cuda") if "TOY_FAKES_GPU" in os.environ else ("cpu", "interpreter")

    def plan(self, entry, sources):
        if entry.data:
            sources.attach(entry.data)
        if entry.function:
            sources.function(entry.function)
        return [Request(entry.name or entry.toy, {}, entry.model_dump(mode="json"))]

    def toolchain(self, hardware):
        return {"toy": os.environ.get("TOY_VERSION", "1")}

    def preload(self, hardware):
        if hardware.kind == "cuda":  # the GPU is not there, so the worker's own kernels must not run on it
            from farm.worker.child import ChildHandler

            ChildHandler.warm_up = lambda self: None
            ChildHandler.reference_seconds = lambda self: (1.0, 1.0)

    def import_user_code(self, request, site):
        if request.spec["function"]:
            load_object(site.root, request.spec["function"])

    def discover(self, request, site):
        space = request.spec
        if space["task_fault"] == "bad_input":
            raise InputError("it launches nothing")
        definition = {"home": str(Path.home()), "greeting": os.environ.get("TOY_GREETING")}
        if space["data"]:
            definition["data"] = (site.root / space["data"]).read_text()
        if space["function"]:
            definition["function"] = load_object(site.root, space["function"])()
        key = digest(space["toy"])
        workload = {
            "key": key,
            "tuner": "toy",
            "name": request.name,
            "shape": {},
            "family": "toy",
            "definition": definition,
        }
        case = Case("only", "reference", digest(space["reference"]), {})
        after = (digest(space["after"]),) if space["after"] else ()
        options = {"most_searchers": space["searchers"], "has_breakdown": space["has_breakdown"]}
        options["deadline"] = space["deadline"]
        stock = tuple({"n": n} for n in range(space["stock"]))
        return [Task(workload, (case,), stock=stock, spaces=(space,), after=after, **options)]

    def resolve(self, task, winners, site):
        (leader,) = winners.values()
        return Task(task.workload, task.cases, task.stock, (task.spaces[0] | {"fastest": leader.candidate["n"]},))

    def searcher(self, task, knowledge, site):
        return ToySearcher(task.spaces[-1], knowledge)

    def build(self, task, candidate, site):
        fault = task.spaces[-1]["faults"].get(str(candidate["n"]), "")
        misbehave(fault.startswith("build_") and fault.removeprefix("build_"))
        return candidate["n"]

    def bench(self, task, site):
        return ToyBench(task.spaces[-1])


TUNER = ToyTuner()
