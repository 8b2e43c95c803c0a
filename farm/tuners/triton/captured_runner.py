"""Checks a captured launch, by every byte that it leaves in its arguments.

Nothing says which arguments are outputs, and the memory captured for one may already hold the right answer.
So each witness finds out by experiment which ones it only writes, and those are poisoned.
"""

import math
from collections.abc import Iterable
from functools import cached_property

import torch

from farm.canonical import Json
from farm.records.types import Candidate
from farm.runtime.capture.arguments import tensors_in, view_into
from farm.tuners.protocol import Site
from farm.tuners.triton.case_runner import Replay, TimedLaunch, Timer, admitted_config, occasion
from farm.tuners.triton.memory import Guards
from farm.tuners.triton.outputs import Answer, Outputs, Testimony, bits, comparable, flaw_of
from farm.tuners.triton.saved_launches import launch_on, load_kernel, read_buffers

State = list[torch.Tensor]  # the bytes of every buffer

_INTEGER_POISON = 3  # small, in case it is used as an index


class CapturedReplay(Replay):
    def __init__(self, spec: Json, site: Site) -> None:
        self._sample, self._compare, self._precision = spec["sample"], spec["compare"], spec["precision"]
        self._device = site.hardware.device
        self._kernel = load_kernel(spec, site.root)
        self._captured = read_buffers(spec, site.root, self._device)
        self._launch = launch_on(self._kernel, self._sample, self._captured)

    def testify(self, candidate: Candidate) -> Testimony:
        config = admitted_config(self._launch, candidate)
        plain = self._after(config, self._captured)
        # An argument that the autotuner zeroes is an accumulator, at least for some configs.
        declared = {*self._compare, *getattr(self._kernel, "reset_to_zero", ())}
        suspects = [name for name in self._views(self._captured) if name.partition("[")[0] not in declared]
        poisoned = [name for name in suspects if self._only_writes(config, name, plain)]
        start = self._poisoned(poisoned)
        end = self._after(config, start)
        outputs = self._outputs(start, end)
        answer = Answer(outputs, self._precision)
        answer.require(self._outputs(start, self._after(config, start, turn=1)), "from one run to the next, ")
        needs_reset = self._launch.resets and bool(
            answer.mismatch(self._outputs(start, self._after(config, start, reset=False)))
        )
        before, after = self._views(start), self._views(end)
        written = (
            comparable(view[bits(view) != bits(before[name])]) for name, view in after.items() if name in outputs
        )
        unfinished = [name for name in poisoned if comparable(after[name]).isnan().any()]
        return Testimony(outputs, flaw_of(written), poisoned, unfinished, needs_reset)

    def check(self, candidate: Candidate, answer: Answer, poisoned: list[str], resets: list[bool]) -> None:
        config, start = admitted_config(self._launch, candidate), self._poisoned(poisoned)
        for turn, reset in enumerate(resets):
            answer.require(self._outputs(start, self._after(config, start, turn, reset)), occasion(turn))

    def timer(self, candidate: Candidate) -> Timer:
        return self._timed.timer(candidate)

    @cached_property
    def _timed(self) -> TimedLaunch:
        return TimedLaunch(self._launch, self._device)

    def _after(self, config: object, start: State, turn: int = 0, reset: bool = True) -> State:
        state = [buffer.clone() for buffer in start]
        launch = launch_on(self._kernel, self._sample, state)
        if reset:
            launch.reset(config)
        Guards(self._device, turn).run(launch, config)
        return state

    def _only_writes(self, config: object, name: str, plain: State) -> bool:
        """Zeros come first: they show an input for what it is, where NaN could become a wild index."""
        original, usual = self._views(self._captured)[name], self._views(plain)[name]
        for fill in (0, self._poison_for(original)):
            start = self._filled({name: fill})
            try:
                end = self._after(config, start)
            except Exception:  # it needs what was there
                return False
            result = bits(self._views(end)[name])
            is_untouched = result == bits(self._views(start)[name])
            if is_untouched.all() or 0 in result.stride():
                return False
            result.copy_(torch.where(is_untouched & (bits(usual) == bits(original)), bits(usual), result))
            changed = self._changed(plain, end)
            expected, actual = self._judged(plain, changed), self._judged(end, changed)
            if Answer(expected, self._precision).mismatch(actual):
                return False
        return True

    def _poison_for(self, view: torch.Tensor) -> float:
        if comparable(view).is_floating_point():
            return math.nan
        return 0 if self._launch.mentions("atomic") else _INTEGER_POISON  # a lock that is set would never open

    def _poisoned(self, names: Iterable[str]) -> State:
        views = self._views(self._captured)
        return self._filled({name: self._poison_for(views[name]) for name in names})

    def _filled(self, fills: dict[str, float]) -> State:
        state = [buffer.clone() for buffer in self._captured]
        for name, view in self._views(state).items():
            if name in fills:
                comparable(view).fill_(fills[name])
        return state

    def _outputs(self, start: State, end: State) -> Outputs:
        return self._judged(end, self._changed(start, end))

    def _changed(self, start: State, end: State) -> set[str]:
        before = self._regions(start)
        return {name for name, view in self._regions(end).items() if not torch.equal(bits(view), bits(before[name]))}

    def _judged(self, state: State, names: set[str]) -> Outputs:
        outputs = {}
        for name, view in self._regions(state).items():
            rule = self._compare.get(name.removeprefix("the memory around ").partition("[")[0])
            if rule is None and name in names:
                outputs[name] = comparable(view).clone()
            elif rule not in (None, "ignore") and not name.startswith("the memory around "):
                total = comparable(view).double().sum(None if rule == "sum" else rule["sum"])
                outputs[name] = total.float() if view.is_floating_point() else total.long()
        return outputs

    def _regions(self, state: State) -> Outputs:
        """The arguments, and what lies between and around them: kernels may write beyond a view."""
        views = self._views(state)
        regions = dict(views)
        for buffer in state:
            inside = {name: view for name, view in views.items() if view.untyped_storage() is buffer.untyped_storage()}
            if not inside or any(view.is_contiguous() and view.nbytes == len(buffer) for view in inside.values()):
                continue
            rest = buffer.clone()
            for view in inside.values():
                offset = view.storage_offset() * view.element_size()
                bits(view_into(rest, offset, view.dtype, view.shape, view.stride())).fill_(0)
            name, first = next(iter(inside.items()))
            regions[f"the memory around {name}"] = rest[: len(rest) - len(rest) % first.element_size()].view(
                first.dtype
            )
        return regions

    def _views(self, state: State) -> Outputs:
        views: Outputs = {}
        for name, value in launch_on(self._kernel, self._sample, state).named.items():
            tensors = [tensor for tensor in tensors_in(value) if tensor.numel()]
            views |= {name if len(tensors) == 1 else f"{name}[{index}]": t for index, t in enumerate(tensors)}
        return views
