"""Chooses a function's inputs, and computes the outputs that every candidate must give on them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
import tvm
from tvm.tirx import PrimFunc

from farm.canonical import Json
from farm.compiler.operators import pytorch
from farm.compiler.operators.catalog import Operator
from farm.compiler.schedules.stages import is_plain, stages
from farm.compiler.tir.build import Layout, usable
from farm.compiler.tir.checking import Tensors, random_inputs
from farm.compiler.tir.dataflow import Dataflow
from farm.compiler.tir.targets import pass_context, target_for
from farm.errors import InputError
from farm.hardware.cpu import cpu_class
from farm.measure.outcomes import UncheckableError
from farm.measure.outputs import poison, require_checkable
from farm.tuners.metaschedule.pytorch_reference import PyTorchReference
from farm.tuners.protocol import Site
from farm.tuners.sources import load_object

_MAX_HOST_POINTS = 2e9  # beyond this much work, a GPU task's reference runs on the GPU
_FLOAT_MARK = -7.65625  # shows which outputs are never written. It is exact in every float of 16 bits or more.


@dataclass(frozen=True)
class ReferenceData:
    """Holds a case's inputs and the right outputs for them, by the index of the parameter."""

    inputs: Tensors
    expected: Tensors
    untouched: Tensors = field(default_factory=dict)  # masks of the output elements that the function never writes

    def to(self, device: str) -> "ReferenceData":
        def moved(tensors: Tensors) -> Tensors:
            return {index: usable(tensor.to(device)) for index, tensor in tensors.items()}

        return ReferenceData(moved(self.inputs), moved(self.expected), moved(self.untouched))


def reference_data(func: PrimFunc, flow: Dataflow, spec: Json, site: Site) -> ReferenceData:
    """Returns a case's inputs and right outputs, on the site's device.

    The outputs of an operator or a model's kernel come from PyTorch. Another function's come from the user's reference,
    or else from the unscheduled function. The inputs are the first that give finite outputs which are not all zero.
    Raises UncheckableError if none do.
    """
    device = site.hardware.device
    if "operator" in spec:
        operator = Operator(**spec["operator"])
        arguments = [argument.to(device) for argument in pytorch.sample_arguments(operator)]
        inputs = dict(enumerate(pytorch.kernel_inputs(operator, arguments)))
        return ReferenceData(inputs, {len(inputs): pytorch.expected_output(operator, arguments)})
    reference: Callable[[Tensors], ReferenceData]
    if "fused_kernel" in spec:
        reference = partial(_from_pytorch, PyTorchReference(spec), device)
    elif "reference" in spec:
        reference = _UserReference(spec["reference"], flow, site)
    else:
        reference = _UnscheduledReference(func, flow, site)
    attempts = [_given_inputs(spec, flow, site)] if "inputs" in spec else random_inputs(flow)
    for inputs in attempts:
        data = reference(inputs)
        try:
            require_checkable(data.expected.values())
        except UncheckableError as error:
            problem = error
        else:
            return data.to(device)
    raise problem


def _from_pytorch(reference: PyTorchReference, device: str, inputs: Tensors) -> ReferenceData:
    return ReferenceData(inputs, {len(inputs): reference([tensor.to(device) for tensor in inputs.values()])})


def _given_inputs(spec: Json, flow: Dataflow, site: Site) -> Tensors:
    """Returns the inputs that the entry's own `inputs:` function makes."""
    torch.manual_seed(0)
    layouts = {index: flow.layouts[index] for index in flow.inputs}
    return _call_user_function(spec["inputs"], site, [], spec["shape"], layouts)


def _call_user_function(place: str, site: Site, arguments: list, keywords: Json, layouts: dict[int, Layout]) -> Tensors:
    """Calls a user's function that returns one tensor or array for each of `layouts`."""
    function = load_object(site.root, place)
    try:
        result = function(*arguments, **keywords)
        tensors = [torch.as_tensor(item) for item in (result if isinstance(result, tuple | list) else [result])]
    except Exception as error:
        raise InputError(f"{place} failed: {type(error).__name__}: {error}") from error
    got, wanted = [list(tensor.shape) for tensor in tensors], [list(layout.shape) for layout in layouts.values()]
    if got != wanted:
        raise InputError(f"{place} returned tensors of shapes {got}, not {wanted}")
    pairs = zip(layouts.items(), tensors, strict=True)
    return {index: usable(tensor.detach().to("cpu", layout.dtype)) for (index, layout), tensor in pairs}


@dataclass(frozen=True)
class _UserReference:
    """Computes the right outputs with the entry's own `reference:` function."""

    place: str
    flow: Dataflow
    site: Site

    def __call__(self, inputs: Tensors) -> ReferenceData:
        outputs = {index: self.flow.layouts[index] for index in self.flow.outputs}
        copies = [tensor.clone() for tensor in inputs.values()]
        return ReferenceData(inputs, _call_user_function(self.place, self.site, copies, {}, outputs))


class _UnscheduledReference:
    """Computes the right outputs by running the function as it was written.

    It runs on the host. If that would take minutes for a GPU's task, it runs there with one thread for each element.
    """

    def __init__(self, func: PrimFunc, flow: Dataflow, site: Site) -> None:
        on_gpu = _thread_per_element(func) if site.hardware.kind == "cuda" and flow.points > _MAX_HOST_POINTS else None
        self._flow, self._device = flow, "cpu" if on_gpu is None else "cuda"
        target = target_for(cpu_class(1) if on_gpu is None else site.hardware)
        with target, pass_context():
            self._module = tvm.tirx.build(tvm.IRModule({"main": func}) if on_gpu is None else on_gpu, target)

    def __call__(self, inputs: Tensors) -> ReferenceData:
        expected, untouched = self._run(inputs, again=False)
        if any(mask.any() for mask in untouched.values()):  # a right value may equal the mark, so try another
            _, twice = self._run(inputs, again=True)
            untouched = {index: mask & twice[index] for index, mask in untouched.items()}
        untouched = {index: mask for index, mask in untouched.items() if mask.any()}
        for index, mask in untouched.items():
            expected[index].masked_fill_(mask, 0)
        return ReferenceData(inputs, expected, untouched)

    def _run(self, inputs: Tensors, again: bool) -> tuple[Tensors, Tensors]:
        """Returns the outputs, and masks of where they still hold the mark that they were filled with."""
        tensors, marks = {index: tensor.to(self._device, copy=True) for index, tensor in inputs.items()}, {}
        for index in set(self._flow.outputs) - set(inputs):
            output = self._flow.layouts[index].empty(self._device)
            is_float = output.is_floating_point()
            tensors[index] = output.fill_(math.ldexp(_FLOAT_MARK, again)) if is_float else poison(output, again)
            marks[index] = output.clone()
        self._module["main"](*(tensors[index] for index in sorted(tensors)))
        outputs = {index: tensors[index] for index in self._flow.outputs}
        return outputs, {index: outputs[index] == mark for index, mark in marks.items()}


def _thread_per_element(func: PrimFunc) -> tvm.IRModule | None:
    """Binds a GPU thread to each element. Returns None unless each block is a plain nest, spatial loops outermost."""
    sch = tvm.s_tir.Schedule(func)
    for stage in stages(sch):
        if not (is_plain(stage) and stage.spatial and stage.spatial == list(range(len(stage.spatial)))):
            return None
        blocks, threads = sch.split(sch.fuse(*sch.get_loops(stage.rv)[: len(stage.spatial)]), [None, 256])
        sch.bind(blocks, "blockIdx.x")
        sch.bind(threads, "threadIdx.x")
    return sch.mod
