"""Traces a model on this machine's CPU, and builds it for a pulled folder's class."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import tvm
from torch.utils import _pytree as pytree
from tvm import relax

from farm.canonical import Json
from farm.compiler.executor import toolchain as model_toolchain
from farm.compiler.executor.kernels import build_target, schedule_kernel
from farm.compiler.graph.kernel import FusedKernel
from farm.compiler.graph.primfunc import prim_func
from farm.compiler.graph.program import Program, lower
from farm.compiler.graph.trace import GraphRunner, Traced
from farm.compiler.tir.packing import Scheduled
from farm.compiler.tir.targets import pass_context, runtime_threads
from farm.compiler.tir.toolchain import TUNER_NAME as KERNEL_TUNER
from farm.compiler.tir.workloads import workload_key
from farm.errors import FallbackWarning, FarmError, InputError, MissError
from farm.hardware.classes import HardwareClass, parse_selector
from farm.hardware.cpu import cpu_class
from farm.results.executable import libraries
from farm.results.executable.checking import device_for, executable_disagreement
from farm.results.executable.files import files_of, require_replaceable, write_files
from farm.results.executable.module import Interface, relax_module
from farm.runtime.backend.winners import ProgramWinners, TimedWinner, describe_misses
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
    has_run: bool  # whether it was checked itself. Otherwise the same program was, built for this CPU.


def build_model(place: str, database: Path, out: Path, options: BuildOptions) -> BuiltExecutable:
    """Builds the model that the function `place` returns, with a folder's winners, and checks it against PyTorch.

    It writes nothing if it fails, and raises FarmError if the result is wrong.
    """
    folder = PulledFolder(database)
    hardware = _chosen_class(folder, options.hardware)
    _check(options, hardware, out)
    files = files_of(out, not options.embeds_parameters)
    require_replaceable(files)
    model = load_model(Path.cwd(), place, options.shape, "cpu")
    program, interface = _trace(model, hardware)
    winners = ProgramWinners.pulled(folder, hardware)
    hits, missed = winners.look_up(program)
    misses = describe_misses(missed, hardware, winners.why_empty) if missed else None
    if misses and options.strict:
        raise MissError(misses)
    if (device := device_for(hardware)) is None:
        if hits and not misses:
            _require_model_winner(folder, program, hits, hardware)
        # Each winner was checked on its class, so what is left to check is the program itself.
        plain = _build(program, interface, {}, cpu_class(1), BuildOptions())
        _require_right(*plain, tvm.cpu(), model, place)
    program = libraries.with_products_apart(program) if options.library else program
    executable, parameters = _build(program, interface, hits, hardware, options)
    if device is not None:
        # A system library can be run only once it is linked into a program.
        loadable = replace(options, system_lib=False)
        runnable = _build(program, interface, hits, hardware, loadable)[0] if options.system_lib else executable
        _require_right(runnable, parameters, device, model, place)
    write_files(executable, parameters, files)
    tuned = len(hits.keys() & {kernel.key for kernel in program.kernels})
    return BuiltExecutable(hardware, files, tuned, misses, has_run=device is not None)


def _build(
    program: Program,
    interface: Interface,
    hits: Mapping[str, TimedWinner],
    hardware: HardwareClass,
    options: BuildOptions,
) -> tuple[Any, list[Any]]:
    """Returns the executable, and the parameters that follow its inputs."""

    def schedule(kernel: FusedKernel) -> Scheduled:
        if options.library and kernel.name == libraries.EXTERNAL:
            return libraries.library_call(kernel, options.library), {}
        return schedule_kernel(kernel, hits[kernel.key].candidate if kernel.key in hits else None, hardware)

    module, parameters = relax_module(program, interface, schedule, options.embeds_parameters)
    return _compile(module, hardware, options), parameters


def _require_right(executable: Any, parameters: list[Any], device: Any, model: UserModel, place: str) -> None:
    if problem := executable_disagreement(executable, parameters, device, model):
        raise FarmError(f"the executable of {place} disagrees with PyTorch, so it is not written: {problem}")


def _require_model_winner(
    folder: PulledFolder, program: Program, hits: Mapping[str, TimedWinner], hardware: HardwareClass
) -> None:
    """Raises MissError unless a model with these kernels has a winner, which one that was found wrong has not."""
    tuned = {kernel.key: kernel for kernel in program.kernels if kernel.key in hits}
    keys = {workload_key(prim_func(kernel, program.device)) for kernel in tuned.values()}
    models = folder.winners(model_toolchain.TUNER_NAME, hardware, model_toolchain.toolchain(hardware)).by_key
    if not any(keys <= set(winner.workload["definition"]["kernels"]) for winner in models.values()):
        raise MissError(
            f"{folder.path} holds the model's kernels, but no passed check of the whole model, and this machine cannot "
            f"run code for {hardware}; tune and pull the model, or build on that class"
        )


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
