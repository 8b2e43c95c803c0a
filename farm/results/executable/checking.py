"""Runs an executable, and compares it with the model in eager mode."""

from collections.abc import Sequence
from typing import Any

import torch
import tvm
from torch.utils import _pytree as pytree
from tvm import relax

from farm.compiler.graph.trace import GraphRunner
from farm.hardware.classes import HardwareClass
from farm.hardware.cpu import cpu_class
from farm.hardware.devices import device_class
from farm.measure.outputs import Expected
from farm.runtime.backend.rounding import NoisyRuns
from farm.runtime.backend.validation import disagreement
from farm.tuners.model.bench import model_tolerance
from farm.tuners.model.loading import tensor_leaves
from farm.tuners.user_model import UserModel


def device_for(hardware: HardwareClass) -> Any:
    """Returns a TVM device of this machine that can run code for the class, or None."""
    if hardware.kind == "cpu":
        return tvm.cpu() if cpu_class(hardware.threads).can_run(hardware) else None
    gpus = (n for n in range(torch.cuda.device_count()) if device_class(f"cuda:{n}").capability == hardware.capability)
    return next(map(tvm.cuda, gpus), None)


def runner_of(executable: Any, parameters: Sequence[Any], device: Any) -> GraphRunner:
    """Returns a function that runs the executable on copies of CPU tensors. `parameters` follow the inputs."""
    main = relax.VirtualMachine(executable, device)["main"]
    weights = [x.copyto(device) for x in parameters]

    def compiled(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        copies = (x.detach().clone(memory_format=torch.contiguous_format) for x in tensors)
        returned = main(*(tvm.runtime.from_dlpack(x).copyto(device) for x in copies), *weights)
        results = [returned] if isinstance(returned, tvm.runtime.Tensor) else returned
        return [torch.from_dlpack(x.copyto(tvm.cpu())) for x in results]

    return compiled


def executable_disagreement(compiled: GraphRunner, model: UserModel) -> str | None:
    """Describes an output in which an executable's runner differs from the model, or returns None.

    It makes the checks of a campaign: on the example inputs, and on random ones.
    """
    leaves, structure = pytree.tree_flatten(model.inputs)

    def eager(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        given = iter(tensors)
        inputs = pytree.tree_unflatten([next(given) if torch.is_tensor(x) else x for x in leaves], structure)
        with torch.no_grad():
            return tensor_leaves(model.module(*inputs))

    examples = tensor_leaves(model.inputs)
    actual, expected = compiled(examples), eager(examples)
    if len(actual) != len(expected):
        return f"it returns {len(actual)} tensors, not {len(expected)}"
    noisy = NoisyRuns(eager, examples, [False] * len(examples))
    for number, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        # Only the second check can tell how far rounding moves an integer, or a model that rounds coarsely.
        right = Expected(theirs, model_tolerance(theirs), f"output {number}")
        if theirs.is_floating_point() and (problem := right.mismatch(ours)) and not noisy.rounds_coarsely:
            return problem
    return disagreement(compiled, eager, examples, [False] * len(examples))
