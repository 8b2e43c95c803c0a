"""Wraps a built kernel for `farm.load`, so that it takes tensors as PyTorch users pass them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad
from tvm.tirx import PrimFunc

from farm.compiler.executor.memory import borrowed, storage_address
from farm.compiler.executor.weights import WeightCache, is_being_captured
from farm.compiler.operators.catalog import Operator
from farm.compiler.operators.pytorch import evaluate, weight_offsets
from farm.compiler.tir.build import ALIGNMENT, BuiltFunction, Layout, Packer, usable
from farm.compiler.tir.dataflow import Dataflow
from farm.compiler.tir.workloads import layout_free
from farm.errors import InputError
from farm.runtime.backend.gradients import is_forward_mode, with_gradients
from farm.runtime.folder import PulledWinner


class FunctionKernel:
    """Runs a tuned TVM function on torch tensors.

    It takes the function's inputs in order and returns its outputs, or takes every parameter and fills the outputs. A
    backward pass through what it returns raises, since nothing knows the function's derivative.
    """

    def __init__(self, winner: PulledWinner, func: PrimFunc, built: BuiltFunction, device: torch.device) -> None:
        self.name: str = winner.workload["name"]
        self.device, self.microseconds = device, winner.microseconds
        self._main = _on_device(device, _with_scratch(built, device))
        flow = Dataflow(func)
        self._layouts, self._inputs, self._outputs = flow.layouts, flow.inputs, flow.outputs
        self._names = [param.name for param in func.params]
        self._weights = {index for index in layout_free(func) if index not in flow.outputs}
        self._packers = {index: _on_device(device, partial(_pack, packer)) for index, packer in built.packers.items()}
        self._cache = WeightCache()  # with an entry for each weight, so that several layers can share the kernel

    def __call__(self, *tensors: torch.Tensor) -> Any:
        indices = range(len(self._layouts)) if len(tensors) == len(self._layouts) else self._inputs
        if len(tensors) != len(indices):
            raise self._wrong_count([self._names[index] for index in self._inputs], tensors)
        for index, tensor in zip(indices, tensors, strict=True):
            self._require(self._names[index], tensor, self._layouts[index])
        if _has_tangent(tensors):
            self._refuse_gradient()
        given = dict(zip(indices, tensors, strict=True))
        written = [given[index].untyped_storage() for index in self._outputs if index in given]
        arguments = []
        for index, layout in enumerate(self._layouts):
            tensor = self._argument(index, given[index]) if index in given else layout.empty(self.device)
            # Generated code assumes that no input is an output too.
            is_shared = written and index not in self._outputs and tensor.untyped_storage() in written
            arguments.append(tensor.clone() if is_shared else tensor)
        self._main(*arguments)
        outputs = [_write_back(given[n], arguments[n]) if n in given else arguments[n] for n in self._outputs]
        if _needs_gradient(tensors):
            made = [n for n, x in enumerate(outputs) if self._outputs[n] not in given and x.is_floating_point()]
            outputs = with_gradients(outputs, made, self._refuse_gradient, tensors) if made else outputs
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def refresh(self) -> None:
        """Packs the weights again at the next call, as `farm.refresh` does for all kernels."""
        self._cache.clear()

    def _refuse_gradient(self, *_: torch.Tensor) -> None:
        raise InputError(f"{self.name} is a TVM function, and has no backward pass or tangent; detach to go without")

    def _argument(self, index: int, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the tensor as the kernel takes it: packed, or contiguous and aligned. A weight's copy is cached."""
        if index in self._packers:
            return self._prepared(tensor, self._packers[index])
        if tensor.is_contiguous() and _is_aligned(tensor):
            return tensor
        return self._prepared(tensor, usable) if index in self._weights else usable(tensor)

    def _prepared(self, weight: torch.Tensor, prepare: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        """Returns `prepare(weight)`, which must be a new tensor, from the cache where possible."""
        if weight.is_cuda and is_being_captured():
            return prepare(borrowed(weight))

        def prepare_and_wait() -> torch.Tensor:
            prepared = prepare(borrowed(weight))
            if weight.is_cuda:
                torch.cuda.current_stream(weight.device).synchronize()  # another stream may use it next
            return prepared

        return self._cache.get([weight], prepare_and_wait, purpose=prepare)

    def _require(self, name: str, tensor: Any, layout: Layout) -> None:
        """Raises InputError unless it is a tensor of this shape and dtype, on the kernel's device."""
        if not isinstance(tensor, torch.Tensor):
            raise InputError(f"{self.name}: {name} should be a torch tensor, not {type(tensor).__name__}")
        if tensor.shape != layout.shape or tensor.dtype != layout.dtype or tensor.device != self.device:
            raise InputError(
                f"{self.name}: {name} should be {layout.dtype} {list(layout.shape)} on {self.device}, "
                f"not {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
            )

    def _wrong_count(self, names: list[str], tensors: tuple) -> InputError:
        return InputError(f"{self.name} takes {len(names)} tensors ({', '.join(names)}), not {len(tensors)}")


class OperatorKernel(FunctionKernel):
    """Runs a tuned built-in operator. It takes the tensors of PyTorch's own function, in its order and its shapes."""

    def __init__(
        self, winner: PulledWinner, func: PrimFunc, built: BuiltFunction, device: torch.device, operator: Operator
    ) -> None:
        super().__init__(winner, func, built, device)
        self._operator, self._is_convolution = operator, operator.is_convolution
        self._has_rows = "batch" not in operator.shape  # then x may have several leading axes, which are flattened
        self._arguments = {
            name: Layout(shape, getattr(torch, dtype)) for name, (shape, dtype) in operator.arguments().items()
        }
        self._takes_offsets = operator.unsigned  # that form shifts x by 128, and needs sums of the weight to undo it

    def __call__(self, *tensors: torch.Tensor) -> torch.Tensor:
        if len(tensors) != len(self._arguments):
            raise self._wrong_count(list(self._arguments), tensors)
        x, *others = tensors
        rows = self._arguments["x"].shape
        if self._has_rows and isinstance(x, torch.Tensor) and x.dim() != 2 and x.shape[-1:] == rows[1:]:
            return self(x.reshape(-1, rows[1]), *others).view(*x.shape[:-1], -1)
        for (name, layout), tensor in zip(self._arguments.items(), tensors, strict=True):
            self._require(name, tensor, layout)
        if _has_tangent(tensors):
            return self._in_pytorch(*tensors)[0]
        if self._takes_offsets:
            others.append(self._prepared(others[0], weight_offsets))
        x = usable(x.permute(0, 2, 3, 1) if self._is_convolution else x)  # convolutions are channels last
        output = self._layouts[-1].empty(self.device)
        self._main(x, *[self._argument(index, tensor) for index, tensor in enumerate(others, 1)], output)
        output = output.permute(0, 3, 1, 2) if self._is_convolution else output
        return with_gradients([output], [0], self._in_pytorch, tensors)[0] if _needs_gradient(tensors) else output

    def _in_pytorch(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        """Computes what the kernel does, and so ignores autocast."""
        with torch.autocast(self.device.type, enabled=False):
            return [evaluate(self._operator, *tensors)]


def _has_tangent(tensors: tuple[torch.Tensor, ...]) -> bool:
    return is_forward_mode() and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors)


def _needs_gradient(tensors: tuple[torch.Tensor, ...]) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def _with_scratch(built: BuiltFunction, device: torch.device) -> Callable:
    """Returns the kernel, which gets new temporaries in each call, so that calls on several streams share none."""
    main, scratch = built.main, built.scratch
    return (lambda *tensors: main(*tensors, *[layout.empty(device) for layout in scratch])) if scratch else main


def _on_device(device: torch.device, function: Callable) -> Callable:
    """Wraps a function so that it restores the current GPU. A TVM kernel makes its own current, and leaves it so."""

    def guarded(*tensors: torch.Tensor) -> Any:
        with torch.cuda.device(device):
            return function(*tensors)

    return guarded if device.type == "cuda" and torch.cuda.device_count() > 1 else function


def _is_aligned(tensor: torch.Tensor) -> bool:
    """Says whether the tensor is aligned, without `data_ptr`, which would make a cached weight look changed."""
    return bool((storage_address(tensor) + tensor.storage_offset() * tensor.itemsize) % ALIGNMENT == 0)


def _pack(packer: Packer, weight: torch.Tensor) -> torch.Tensor:
    return packer(usable(weight))


def _write_back(given: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """Returns the caller's own output tensor, holding the result and marked as changed."""
    if result is not given:
        given.detach().copy_(result)
    elif not given.is_inference():
        torch.autograd.graph.increment_version(given)
    return given
