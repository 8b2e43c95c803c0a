"""Traces a model on this machine's CPU, and builds it for a pulled folder's class."""

import os
import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import tvm
from torch.utils import _pytree as pytree
from tvm import relax

from farm.canonical import Json
from farm.compiler.executor.kernels import build_target, schedule_kernel
from farm.compiler.graph.kernel import FusedKernel
from farm.compiler.graph.program import Program, lower
from farm.compiler.graph.trace import GraphRunner, Traced
from farm.compiler.tir.packing import Scheduled
from farm.compiler.tir.targets import pass_context, runtime_threads
from farm.compiler.tir.toolchain import TUNER_NAME as KERNEL_TUNER
from farm.errors import FallbackWarning, InputError, MissError
from farm.hardware.classes import HardwareClass, parse_selector
from farm.hardware.cpu import cpu_class
from farm.results.executable import libraries
from farm.results.executable.module import Interface, relax_module
from farm.runtime.backend.winners import ProgramWinners, describe_misses
from farm.runtime.folder import PulledFolder
from farm.tuners.model.loading import backend_with, load_model, tensor_leaves
from farm.tuners.user_model import UserModel

_RELAX_PIPELINES = ("default", "default_build", "zero", "target")


@dataclass(frozen=True)
class BuildOptions:
    """Holds the options of `farm build`."""

    shape: Json = field(default_factory=dict)
    hardware: str | None = None
    exec_mode: str = "bytecode"
    relax_pipeline: str = "default"
    tir_pipeline: str = "default"
    embeds_parameters: bool = True
    system_lib: bool = False
    library: str | None = None
    opt_level: int | None = None
    strict: bool = False


@dataclass(frozen=True)
class BuiltExecutable:
    """Says what `farm build` wrote. `misses` describes the kernels that had no winner, if any."""

    hardware: HardwareClass
    files: list[Path]
    tuned_kernels: int
    misses: str | None


def build_model(place: str, database: Path, out: Path, options: BuildOptions) -> BuiltExecutable:
    """Builds the model that the function `place` returns, with a folder's winners. It writes nothing if it fails."""
    folder = PulledFolder(database)
    hardware = _chosen_class(folder, options.hardware)
    _check(options, hardware, out)
    program, interface = _trace(load_model(Path.cwd(), place, options.shape, "cpu"), hardware)
    winners = ProgramWinners.pulled(folder, hardware)
    hits, missed = winners.look_up(program)
    misses = describe_misses(missed, hardware, winners.why_empty) if missed else None
    if misses and options.strict:
        raise MissError(misses)

    def schedule(kernel: FusedKernel) -> Scheduled:
        if options.library and kernel.name == libraries.EXTERNAL:
            return libraries.library_call(kernel, options.library), {}
        return schedule_kernel(kernel, hits[kernel.key].candidate if kernel.key in hits else None, hardware)

    program = libraries.with_products_apart(program) if options.library else program
    module, parameters = relax_module(program, interface, schedule, options.embeds_parameters)
    files = _write(_compile(module, hardware, options), None if options.embeds_parameters else parameters, out)
    return BuiltExecutable(hardware, files, len(hits.keys() & {kernel.key for kernel in program.kernels}), misses)


def _chosen_class(folder: PulledFolder, selector: str | None) -> HardwareClass:
    """Returns the folder's only class that fits `selector`, or of several, this machine's CPU."""
    held = [section.hardware for section in folder.sections() if section.tuner == KERNEL_TUNER] or folder.classes
    fitting = [x for x in held if x.kind != "interpreter" and (not selector or x.matches(parse_selector(selector)))]
    if len(fitting) == 1:
        return fitting[0]
    if (here := cpu_class(runtime_threads())) in fitting:
        return here
    problem = "several classes" if fitting else f"no class for {selector or 'a CPU or a GPU'}"
    raise InputError(f"{folder.path} holds {problem}; choose with --hardware among: {', '.join(map(str, held))}")


def _check(options: BuildOptions, hardware: HardwareClass, out: Path) -> None:
    if options.relax_pipeline not in _RELAX_PIPELINES:
        raise InputError(f"--relax-pipeline takes {', '.join(_RELAX_PIPELINES)}, not {options.relax_pipeline!r}")
    if options.tir_pipeline not in ("default", "s_tir"):
        raise InputError(f"--tir-pipeline takes default or s_tir, which lower schedules, not {options.tir_pipeline!r}")
    if out.suffix not in (".so", ".tar") or out.is_dir():
        raise InputError(f"--out should name a .so file, or a .tar of objects to link yourself, not {out}")
    if options.library:
        libraries.require_library(options.library, hardware)


def _trace(model: UserModel, hardware: HardwareClass) -> tuple[Program, Interface]:
    """Traces the model as one graph, and returns its program with the order of its inputs and outputs.

    Dynamo orders a graph's arguments and results as it likes, so they are recognised by their addresses.
    """
    calls: list[tuple[Traced, Sequence[Any]]] = []

    def record(traced: Traced) -> GraphRunner:
        def run(inputs: Sequence[torch.Tensor]) -> Sequence[Any]:
            calls.append((traced, traced.eager(inputs)))
            return calls[-1][1]

        return run

    def own_memory(value: Any) -> Any:
        return value.clone(memory_format=torch.contiguous_format) if isinstance(value, torch.Tensor) else value

    def flat_model(*args: Any) -> list[torch.Tensor]:
        return [tensor.clone() for tensor in tensor_leaves(model.module(*args))]

    inputs = pytree.tree_map(own_memory, model.inputs)
    torch.compiler.reset()
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("error", FallbackWarning)
            outputs = torch.compile(flat_model, backend=backend_with(record), dynamic=False, fullgraph=True)(*inputs)
    except (FallbackWarning, torch._dynamo.exc.TorchDynamoException) as error:
        raise InputError(f"an executable needs the model as one graph: {str(error).strip().splitlines()[0]}") from error
    if len(calls) != 1 or calls[0][0].changes_arguments:
        raise InputError("an executable needs a model that returns tensors, and changes no input, weight or buffer")
    ((traced, results),) = calls
    program = lower(traced.module, traced.weights, attention="tvm", device=hardware.kind, standalone=True)
    if program.unsupported:
        raise InputError(f"TVM cannot import {', '.join(program.unsupported)}, so the model cannot run without PyTorch")
    fixed = dict(zip(program.graph.inputs, (*traced.inputs, *program.graph.constants), strict=True))
    node_at = {tensor.data_ptr(): node for node, tensor in fixed.items()}
    view_at = {x.data_ptr(): view for x, view in zip(results, program.graph.outputs, strict=True) if torch.is_tensor(x)}
    given = [(node_at.get(tensor.data_ptr()), tensor) for tensor in tensor_leaves(inputs)]
    return program, Interface(given, fixed, [view_at[output.data_ptr()] for output in outputs])


def _compile(module: tvm.IRModule, hardware: HardwareClass, options: BuildOptions) -> Any:
    target = build_target(hardware, options.opt_level)
    with target, pass_context():
        # "zero" only optimises, so the default follows it.
        module = relax.get_pipeline("zero")(module) if options.relax_pipeline == "zero" else module
        pipeline = relax.get_default_pipeline(target) if options.relax_pipeline == "target" else "default_build"
        return relax.build(
            module,
            target,
            relax_pipeline=pipeline,
            tir_pipeline=options.tir_pipeline,
            exec_mode=options.exec_mode,
            system_lib=options.system_lib or None,
        )


def _write(executable: Any, parameters: list[Any] | None, out: Path) -> list[Path]:
    """Writes the executable, and its parameters if they are separate, by way of a temporary folder."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
            made = [Path(scratch) / out.name]
            executable.export_library(str(made[0]))
            if parameters is not None:
                made.append(made[0].with_suffix(".params"))
                tvm.runtime.save_param_dict_to_file({str(n): x for n, x in enumerate(parameters)}, str(made[1]))
            for file in made:
                os.replace(file, out.with_name(file.name))
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror or error}") from None
    return [out.with_name(file.name) for file in made]
