"""Checks a captured launch by every byte that it leaves in its arguments, and times it.

Nothing says which arguments are outputs, and the memory captured for one may already hold the right answer. So each
stock config is tried on altered arguments to find those that it only writes. The checks then poison those: they fill
them with a value that shows if a config leaves it there.
"""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import Any, Literal

import torch

from farm.canonical import Json
from farm.measure.outcomes import WrongResultError
from farm.records.types import Candidate
from farm.runtime.triton.launch import Launch
from farm.runtime.triton.tensors import argument_tensors, bits, view_into
from farm.tuners.protocol import Site
from farm.tuners.triton.case_runner import LaunchTimer, TimedLaunch, TritonCaseRunner, admitted_config, run_prefix
from farm.tuners.triton.memory import GuardHandler
from farm.tuners.triton.outputs import (
    ExpectedOutputs,
    ObservedOutputs,
    Outputs,
    Spreads,
    comparable,
    difference,
    measure_spread,
    why_uncheckable,
)
from farm.tuners.triton.saved_launches import launch_on, load_kernel, read_buffers

_State = list[torch.Tensor]  # the bytes of every buffer

_INTEGER_POISON = 3  # small, in case it is used as an index
_AROUND = "the memory around "  # with an argument's name, names the rest of its buffer


class CapturedLaunchRunner(TritonCaseRunner):
    """Runs configs on copies of one captured launch's buffers."""

    def __init__(self, spec: Json, site: Site) -> None:
        self._sample, self._compare, self._precision = spec["sample"], spec["compare"], spec["precision"]
        self._device = site.hardware.device
        self._kernel = load_kernel(spec, site.root)
        self._captured = read_buffers(spec, site.root, self._device)
        self._launch = launch_on(self._kernel, self._sample, self._captured)

    def observe(self, candidate: Candidate) -> ObservedOutputs:
        config = admitted_config(self._launch, candidate)
        usual_end = self._run(config, self._captured)
        spread = measure_spread(
            self._outputs(self._captured, usual_end),
            lambda index: self._outputs(self._captured, self._run(config, self._captured, index)),
            self._precision,
        )
        # Arguments with a `compare` rule are not poisoned. Nor is one that the autotuner zeroes: it is an
        # accumulator, at least for some configs.
        declared = {*self._compare, *getattr(self._kernel, "reset_to_zero", ())}
        undeclared = [name for name in self._views(self._captured) if name.partition("[")[0] not in declared]
        coverage = {name: self._coverage(config, name, usual_end, spread) for name in undeclared}
        poisoned = [name for name in undeclared if coverage[name]]
        start = self._poisoned(poisoned)
        end = self._run(config, start)
        outputs = self._outputs(start, end)

        def difference_of(other_end: _State) -> str | None:
            return difference(outputs, self._outputs(start, other_end), self._precision, spread)

        if problem := difference_of(self._run(config, start, run_index=1)):
            raise WrongResultError(f"from one run to the next, {problem}")
        needs_reset = self._launch.resets and bool(difference_of(self._run(config, start, reset=False)))
        before, after = self._views(start), self._views(end)
        written = (
            comparable(view[bits(view) != bits(before[name])]) for name, view in after.items() if name in outputs
        )
        unfinished = [name for name in poisoned if coverage[name] == "part"]
        return ObservedOutputs(outputs, why_uncheckable(written), poisoned, unfinished, needs_reset, spread)

    def check(self, candidate: Candidate, expected: ExpectedOutputs, poisoned: list[str], resets: list[bool]) -> None:
        config, start = admitted_config(self._launch, candidate), self._poisoned(poisoned)
        for run_index, reset in enumerate(resets):
            expected.require(self._outputs(start, self._run(config, start, run_index, reset)), run_prefix(run_index))

    def timer(self, candidate: Candidate) -> LaunchTimer:
        return self._timed.timer(candidate)

    def launches(self) -> list[Launch]:
        return [self._launch]

    @cached_property
    def _timed(self) -> TimedLaunch:
        return TimedLaunch(self._launch, self._device)

    def _run(self, config: object, start: _State, run_index: int = 0, reset: bool = True) -> _State:
        """Launches the config on a copy of `start`, between guard bands, and returns that copy."""
        state = [buffer.clone() for buffer in start]
        launch = launch_on(self._kernel, self._sample, state)
        if reset:
            launch.reset(config)
        GuardHandler(self._device, run_index).run(launch, config)
        return state

    def _coverage(self, config: object, name: str, usual_end: _State, spread: Spreads) -> Literal["all", "part"] | None:
        """Says how much of an argument the config writes, if it gives `usual_end` whatever that held before.

        Returns None for an argument that it reads, or does not write. Zeros are tried before poison. They safely reveal
        an input, where a NaN could become an index out of range.
        """
        original, usual = self._views(self._captured)[name], self._views(usual_end)[name]
        poison, untouched = self._poison_for(original), []
        for fill in (0, poison):
            start = self._filled({name: fill})
            try:
                end = self._run(config, start)
            except Exception:  # the kernel needs the argument's content
                return None
            result = bits(self._views(end)[name])
            is_untouched = result == bits(self._views(start)[name])
            if is_untouched.all() or 0 in result.stride():
                return None
            untouched.append(is_untouched)
            # What neither run wrote still holds the fill, and must not count as a difference.
            result.copy_(torch.where(is_untouched & (bits(usual) == bits(original)), bits(usual), result))
            changed = self._changed(usual_end, end)
            expected, actual = self._to_compare(usual_end, changed), self._to_compare(end, changed)
            if difference(expected, actual, self._precision, spread):
                return None
        return "part" if poison != 0 and (untouched[0] & untouched[1]).any() else "all"

    def _poison_for(self, view: torch.Tensor) -> float:
        if comparable(view).is_floating_point():
            return math.nan
        return 0 if self._launch.mentions("atomic") else _INTEGER_POISON  # it may be a lock, which must start free

    def _poisoned(self, names: Iterable[str]) -> _State:
        views = self._views(self._captured)
        return self._filled({name: self._poison_for(views[name]) for name in names})

    def _filled(self, fills: dict[str, float]) -> _State:
        """Returns a copy of the captured state in which each named argument is filled with a value."""
        state = [buffer.clone() for buffer in self._captured]
        for name, view in self._views(state).items():
            if name in fills:
                comparable(view).fill_(fills[name])
        return state

    def _outputs(self, start: _State, end: _State) -> Outputs:
        """Returns what to compare for a run that turned `start` into `end`."""
        return self._to_compare(end, self._changed(start, end))

    def _changed(self, start: _State, end: _State) -> set[str]:
        before = self._regions(start)
        return {name for name, view in self._regions(end).items() if not torch.equal(bits(view), bits(before[name]))}

    def _to_compare(self, state: _State, names: set[str]) -> Outputs:
        """Returns copies of the regions in `names`, except where the entry's `compare` has a rule.

        An argument with a rule is summed or ignored, whether it is in `names` or not.
        """
        outputs = {}
        for name, view in self._regions(state).items():
            rule = self._compare.get(name.removeprefix(_AROUND).partition("[")[0])
            if rule is None and name in names:
                outputs[name] = comparable(view).clone()
            elif rule not in (None, "ignore") and not name.startswith(_AROUND):
                total = comparable(view).double().sum(None if rule == "sum" else rule["sum"])
                outputs[name] = total.float() if view.is_floating_point() else total.long()
        return outputs

    def _regions(self, state: _State) -> Outputs:
        """Returns the arguments, and what lies between and around them, since kernels may write beyond a view."""
        views = self._views(state)
        regions = dict(views)
        for buffer in state:
            inside = {name: view for name, view in views.items() if view.untyped_storage() is buffer.untyped_storage()}
            if not inside or any(view.is_contiguous() and view.nbytes == len(buffer) for view in inside.values()):
                continue
            rest = buffer.clone()
            for view in inside.values():
                bits(view_into(rest, *_layout_of(view))).fill_(0)
            name, first = next(iter(inside.items()))
            whole_elements = len(rest) - len(rest) % first.element_size()
            regions[_AROUND + name] = rest[:whole_elements].view(first.dtype)
        return regions

    def _views(self, state: _State) -> Outputs:
        """Returns the non-empty tensor arguments by name. The tensors of a tuple are `name[0]`, `name[1]` and so on."""
        return {name: view_into(state[index], *layout) for name, (index, layout) in self._places.items()}

    @cached_property
    def _places(self) -> dict[str, tuple[int, tuple[Any, ...]]]:
        """Returns the index of each view's buffer, and its layout there. Decoding the whole launch again is slow."""
        indices = {buffer.untyped_storage(): index for index, buffer in enumerate(self._captured)}
        views: Outputs = {}
        for name, value in self._launch.named.items():
            tensors = [tensor for tensor in argument_tensors(value) if tensor.numel()]
            views |= {name if len(tensors) == 1 else f"{name}[{index}]": t for index, t in enumerate(tensors)}
        return {name: (indices[view.untyped_storage()], _layout_of(view)) for name, view in views.items()}


def _layout_of(view: torch.Tensor) -> tuple[Any, ...]:
    """Returns the arguments that `view_into` takes after the buffer."""
    return view.storage_offset() * view.element_size(), view.dtype, view.shape, view.stride()
