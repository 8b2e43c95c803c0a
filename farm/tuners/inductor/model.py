"""Runs an `inductor:` entry's model so that every run starts from the same state, and finds its expected outputs."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from farm.canonical import Json
from farm.errors import InputError
from farm.measure.outcomes import UncheckableError
from farm.measure.outputs import Expected, require_checkable, tolerance
from farm.tuners.inductor.precision import allows_tf32, as_in_a_new_process, use_tf32
from farm.tuners.inductor.snapshots import Snapshot
from farm.tuners.inductor.tensors import is_same, map_tensors, moved, plain_parts, tensors_in
from farm.tuners.inductor.training import Backward
from farm.tuners.user_model import EagerOutputs, UserModel, compile_module

_REDUCTION = 1024  # the length of a typical sum in a model
_MARGIN = 3  # times eager mode's own error, since the compiled model has as much again
_LOOSEST = 0.25
_OTHER_SEEDS = range(1, 9)  # two draws of one token may be equal by chance
MODE_KEYS = ("training", "autocast")  # the keys of an entry that say how its model is run


@dataclass(frozen=True)
class _States:
    """Holds the states that a model is run from.

    A model that changes itself, as by filling a table, may take other paths in later calls than in its first. A run of
    such a model is two calls, so that the graphs of both are found and checked.
    """

    calls: int
    module: Snapshot  # before the first call
    inputs: Snapshot
    before_last_call: Snapshot
    changed_by_last_call: Snapshot  # a part of that


@dataclass(frozen=True)
class InductorModel(UserModel):
    """Runs a user's model under its own TF32 setting, and afterwards restores the model and its inputs."""

    tf32: bool  # whether the user's code switched TF32 products on
    dynamic: list[list[int]] | None = None  # in a range, the dimensions of each input tensor that vary
    backward: Backward | None = None  # in training, every call is followed by this
    autocast: torch.dtype | None = None
    device: str = "cpu"

    @staticmethod
    def load(root: Path, place: str, shape: Json, mode: Mapping[str, Any] | None = None) -> "InductorModel":
        """Calls the user's function `place` with `shape`. `mode` is a spec that may have the `MODE_KEYS`."""
        training, autocast = ((mode or {}).get(key) for key in MODE_KEYS)
        with as_in_a_new_process(root, place):
            model = UserModel.load(root, place, shape, mode)
        backward, dtype = Backward() if training else None, getattr(torch, autocast) if autocast else None
        return InductorModel(model.module, model.inputs, allows_tf32(), backward=backward, autocast=dtype)

    def to(self, device: str, weights: bool = True) -> "InductorModel":
        """Moves the model to a device. Without `weights`, a GPU gets uninitialised ones, which is enough to compile."""
        module = self.module.to(device) if weights or device == "cpu" else self.module.to_empty(device=device)
        return replace(self, module=module, inputs=moved(self.inputs, device, bool(self.backward)), device=device)

    def compiled(self, backend: Callable[..., Any]) -> Callable[..., Any]:
        """Compiles the module. In a range, the example inputs are marked here, so that no timed call pays for that."""
        if self.dynamic is None:
            return super().compiled(backend)
        for tensor, dimensions in zip(tensors_in(self.inputs), self.dynamic, strict=True):
            for dimension in dimensions:
                torch._dynamo.maybe_mark_dynamic(tensor, dimension)
        return compile_module(self.module, backend)

    def require_working(self) -> None:
        """Raises InputError if the model fails on its example inputs in eager mode."""
        try:
            self.run(self.module)
        except Exception as error:
            raise InputError(f"the model fails on its example inputs: {type(error).__name__}: {error}") from error
        if self.backward:
            with self.repeating():
                if all(gradient is None for gradient in self.step(self.module)[1]):
                    raise InputError("`training` is set, but no output depends on a tensor that requires a gradient")

    @cached_property
    def leaves(self) -> dict[torch.Tensor, str]:
        """Returns the weights and inputs that training differentiates by, with their names."""
        inputs = ((f"input {number}", tensor) for number, tensor in enumerate(tensors_in(self.inputs)))
        named = [*self.module.named_parameters(), *inputs] if self.backward else []
        return {tensor: name for name, tensor in named if tensor.requires_grad}

    def forward(self, function: Callable[..., Any]) -> Any:
        """Calls `function`, which is the module or a compiled form of it, on the example inputs."""
        if not self.autocast:
            return function(*self.inputs)
        with torch.autocast(self.device, self.autocast):
            return function(*self.inputs)

    def step(self, function: Callable[..., Any]) -> tuple[Any, list[torch.Tensor | None]]:
        """Returns the result of `forward`, and in training the gradient of each of the `leaves`."""
        result = self.forward(function)
        return result, self.backward(tensors_in(result), list(self.leaves)) if self.backward else []

    @cached_property
    def is_random(self) -> bool:
        """Says whether the model's results depend on torch's random numbers, as they do with dropout."""
        generator = torch.cuda if self.device == "cuda" else torch
        torch.manual_seed(1)
        untouched = [torch.get_rng_state(), generator.get_rng_state()]
        self.run(self.module, seed=1)
        if all(map(torch.equal, untouched, [torch.get_rng_state(), generator.get_rng_state()])):
            return False
        first = self.run(self.module)
        return not all(all(map(is_same, first, self.run(self.module, seed))) for seed in _OTHER_SEEDS)

    @property
    def calls(self) -> int:
        """Returns the number of calls in a run, which is 2 if the model changes itself and otherwise 1."""
        return self._states.calls

    def run(self, function: Callable[..., Any], seed: int = 0) -> list[torch.Tensor]:
        return [tensor for _, tensor in self.named_results(function, seed)]

    def named_results(self, function: Callable[..., Any], seed: int = 0) -> list[tuple[str, torch.Tensor]]:
        """Takes `calls` steps with `function`, which is the module or a compiled form of it.

        For each it returns the tensors of the result, then the inputs, buffers and weights that have changed, such as a
        decoder's cache, and then the gradients. Random numbers are drawn from `seed`.
        """
        states, results = self._states, list[tuple[str, torch.Tensor]]()
        torch.manual_seed(seed)
        both = Snapshot(states.module.saved | states.inputs.saved)
        before = {name: both.values_of(tensor) for name, tensor in self._tensors().items()}
        with self._restoring(states.module, states.inputs):
            for _ in range(states.calls):
                returned, gradients = self.step(function)
                named = [(f"output {number}", tensor) for number, tensor in enumerate(tensors_in(returned))]
                for name, tensor in self._tensors().items():
                    if name not in before or not is_same(tensor, before[name]):
                        named.append((name if isinstance(name, str) else f"input {name}", tensor))
                for (leaf, name), gradient in zip(self.leaves.items(), gradients, strict=True):
                    dense = torch.zeros_like(leaf) if gradient is None else gradient.to_dense()
                    named.append((f"the gradient of {name}", dense))
                results += ((name, part.clone()) for name, tensor in named for part in plain_parts(tensor))
                states.inputs.changed().restore()
        return results

    @contextmanager
    def repeating(self) -> Iterator[None]:
        """Sets the model up to have the last call of a run repeated, with `undo_call` between the calls."""
        with self._restoring(self._states.module, self._states.inputs):
            self._states.before_last_call.changed().restore()
            yield

    @contextmanager
    def settings(self) -> Iterator[None]:
        """Switches gradients and TF32 to what the model is tuned with."""
        use_tf32(self.tf32)
        with torch.set_grad_enabled(bool(self.backward)):
            yield

    def undo_call(self) -> None:
        self._states.changed_by_last_call.restore()

    def widened(self, dtype: torch.dtype) -> "InductorModel":
        """Returns a copy whose weights and floating-point inputs have another dtype."""
        inputs = map_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, self.inputs)
        return InductorModel(copy.deepcopy(self.module).to(dtype), inputs, False)

    @cached_property
    def _states(self) -> _States:
        """Finds what the model changes, by running it in eager mode. No copy is kept of weights that it leaves."""
        inputs = Snapshot.of(self.inputs)
        if any(map(torch.nn.parameter.is_lazy, self._tensors().values())):
            with self._restoring(inputs):
                self.forward(self.module)  # torch.compile, too, makes a lazy module's weights before it traces
        module = Snapshot.of(self.module)
        with self._restoring(module, inputs):
            self.forward(self.module)
            own, given = module.changed(), inputs.changed()
            constant = frozenset(map(id, self.module.parameters())).difference(own.saved)
            if own.saved:
                given.restore()
                later = Snapshot.of((self.module, self.inputs), skipping=constant)
                with suppress(Exception):  # these inputs may suit a first call only
                    self.forward(self.module)
                    return _States(2, module.without(constant), inputs, later, later.changed())
            return _States(1, module.without(constant), inputs, Snapshot({}), Snapshot(own.saved | given.saved))

    @contextmanager
    def _restoring(self, *snapshots: Snapshot) -> Iterator[None]:
        """Runs a block under the model's `settings`, and afterwards restores the snapshots."""
        with self.settings():
            try:
                yield
            finally:
                for snapshot in snapshots:
                    snapshot.changed().restore()

    def _tensors(self) -> dict[str | int, torch.Tensor]:
        """Returns the buffers and weights by their names, and the inputs' tensors by their positions."""
        named = sorted(dict([*self.module.named_buffers(), *self.module.named_parameters()]).items())
        return dict([*named, *enumerate(tensors_in(self.inputs))])


def calibrated_outputs(model: InductorModel, reference: Callable[..., Any] | None = None) -> EagerOutputs:
    """Runs the model in eager mode, and allows a compiled one a few times the error that eager mode itself has.

    Rounding errors grow with a model's depth, so no fixed tolerance is tight for every model. With a `reference`,
    which is a compiled form of the module, the right outputs are that one's.
    """
    eager = model.run(model.module)
    tensors = model.run(reference) if reference else eager
    if not tensors:
        raise UncheckableError("uncheckable: the model returns no tensor, and changes none")
    # Infinities, as in a mask, must be matched exactly. They only do not count as something to check.
    require_checkable(x.double().nan_to_num(torch.nan, 0, 0) if x.is_floating_point() else x for x in tensors)
    relative = _MARGIN * _eager_error(model, eager)
    return EagerOutputs(tensors, lambda _: relative)


def _eager_error(model: InductorModel, tensors: list[torch.Tensor]) -> float:
    """Estimates the relative error of the model's own `tensors`, by running a copy of it in a wider dtype."""
    floats = [each for each in (*tensors, *model.module.parameters()) if each.is_floating_point()]
    dtypes = [each.dtype for each in floats] + ([model.autocast] if model.autocast else [])
    coarsest = min(dtypes, key=lambda dtype: dtype.itemsize, default=torch.float32)
    relative = usual = tolerance(coarsest, _REDUCTION)
    try:
        wide = model.widened(torch.float32 if coarsest.itemsize < 4 else torch.float64)
        pairs = list(zip(tensors, wide.run(wide.module), strict=True))
    except (RuntimeError, TypeError, ValueError):  # the model fixes its own dtypes, or a copy does not fit in memory
        return relative
    relative /= _MARGIN
    pairs = [(eager, exact) for eager, exact in pairs if eager.is_floating_point()]
    while any(Expected(eager, relative).mismatch(exact) for eager, exact in pairs):
        relative *= 1.5
        if _MARGIN * relative > _LOOSEST:
            if model.is_random:  # the wider dtype has drawn other numbers
                return usual
            raise UncheckableError(f"uncheckable: rounding to {coarsest} alone changes the model's output")
    return relative
