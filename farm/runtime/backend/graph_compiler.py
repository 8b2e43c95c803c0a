"""Finds a traced graph's winners, reports what it lacks, and decides whether to serve it compiled."""

import threading
import warnings
from collections.abc import Sequence
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from farm.canonical import digest
from farm.compiler.executor.code_cache import get_value, machine_key, put_value
from farm.compiler.executor.executor import Executor
from farm.compiler.executor.kernels import build_target, takes_template
from farm.compiler.graph.kernel import FusedKernel
from farm.compiler.graph.nodes import UntraceableError
from farm.compiler.graph.primfunc import prim_func
from farm.compiler.graph.program import IDENTIFYING_WAY, Program, lower, way_of
from farm.compiler.graph.trace import GraphRunner, Traced
from farm.compiler.tir.openmp import share_torch_threads
from farm.compiler.tir.targets import runtime_threads
from farm.errors import FallbackWarning, MissError, MissWarning
from farm.hardware.classes import HardwareClass
from farm.hardware.devices import DEVICE_TYPES, device_class
from farm.home import farm_home
from farm.measure.ranking import is_clearly_faster
from farm.runtime.backend.assembly import build_executor
from farm.runtime.backend.dispatch import FixedSizesError, PyTorchWinsError, report_fallback
from farm.runtime.backend.nearest_trace import try_nearest_trace
from farm.runtime.backend.options import BackendOptions
from farm.runtime.backend.tuned_ranges import TunedRange, TunedRanges
from farm.runtime.backend.tuned_sizes import TunedSizes
from farm.runtime.backend.user_operators import user_calls
from farm.runtime.backend.validation import checked_in_first_call, quick_benchmark, require_agreement
from farm.runtime.backend.winners import ProgramWinners, TimedWinner, describe_misses
from farm.runtime.capture.graphs.hooks import note_miss
from farm.runtime.folder import MANIFEST, PulledFolder
from farm.runtime.timing.timer import note_lookup, start_up


class GraphCompiler:
    """Compiles each traced version of one of Dynamo's graphs, with the winners in the user's folder.

    A call raises UntraceableError or PyTorchWinsError where PyTorch should run that version instead.
    """

    def __init__(self, options: BackendOptions) -> None:
        self._options = options
        self._reported_operators: set[str] = set()

    @start_up()
    def __call__(self, traced: Traced) -> GraphRunner:
        if any(torch.is_tensor(x) and (x.is_neg() or x.is_conj()) for x in traced.inputs):  # which Dynamo guards on
            raise UntraceableError("it takes a negated or conjugated view; call resolve_neg() or resolve_conj() on it")
        program = lower(traced.module, traced.weights)
        device = program.graph.device
        if device.type not in DEVICE_TYPES:
            raise UntraceableError(f"it is on {device}, and only CPU and CUDA are compiled")
        hardware = device_class(device, runtime_threads)
        winners = self._winners(hardware)
        ranges = TunedRanges(traced, winners)
        if program.graph.symbols:
            return self._for_all_sizes(traced, program, winners, ranges, hardware)
        known_as = (
            lower(traced.module, traced.weights, **IDENTIFYING_WAY) if winners.kernels or winners.models else program
        )
        is_checked, tuned = bool(winners.checked) and known_as.key in winners.checked, ranges.around(traced.inputs)
        if model_winner := winners.model_of(known_as):
            program = lower(traced.module, traced.weights, **way_of(model_winner.candidate))
        elif known_as.timing_key != program.timing_key and not tuned:  # a folder may have only the kernels of one
            program = min(program, known_as, key=lambda each: len(winners.look_up(each)[1]))
        if tuned:
            hits, model_winner = ranges.hits(program), model_winner or tuned.winner
        else:
            why = ranges.why_outside(traced.inputs) or winners.why_empty
            hits = self._hits(program, replace(winners, why_empty=why), hardware)
        return self._executor(traced, program, hits, hardware, model_winner, is_checked=is_checked)

    def _for_all_sizes(
        self, traced: Traced, program: Program, winners: ProgramWinners, ranges: TunedRanges, hardware: HardwareClass
    ) -> GraphRunner:
        """Returns the runner of a graph with dynamic shapes, which builds its kernels when it first needs them.

        Calls within a tuned range share one build, and all others another. It raises FixedSizesError at sizes that a
        campaign has tuned by themselves, and wherever a miss is to be tuned or refused.
        """
        # A folder may have only the kernels of unmerged layers.
        ways = [program, lower(traced.module, traced.weights, merges=False)] if winners.pulled_kernels else []
        tuned_sizes = [TunedSizes(each, winners.pulled_kernels) for each in ways]
        misses = list({x.key: x for x in program.tunable}.values())
        needs_winners = bool(misses) and (self._options.strict or self._options.scheduler == "meta_schedule")
        traced, lock = replace(traced, inputs=[]), threading.Lock()
        built: dict[bool, GraphRunner] = {}  # by whether the call is within a range

        @start_up()
        def build(args: Sequence[Any], tuned: TunedRange | None) -> GraphRunner:
            if misses and not tuned and self._folder():
                note_lookup(is_hit=False)
                note_miss()
                message = describe_misses(misses, hardware, ranges.why_outside(args) or winners.why_empty)
                warnings.warn(f"{message}. They run untuned.", MissWarning, stacklevel=2)
            hits, called = ranges.hits(program) if tuned else {}, replace(traced, inputs=list(args))
            try:
                return self._executor(called, program, hits, hardware, tuned.winner if tuned else None)
            except (UntraceableError, PyTorchWinsError) as error:
                if not ranges:
                    raise
                report_fallback(error)  # this holds for one side of the range only
                return traced.eager

        def run(args: Sequence[Any]) -> Sequence[Any]:
            if tuned := ranges.around(args):
                if ranges.lists(tuned, args):
                    raise FixedSizesError
            elif needs_winners or any(program.graph.symbols.values(args) in sizes for sizes in tuned_sizes):
                raise FixedSizesError
            if bool(tuned) not in built:
                with lock:
                    built[bool(tuned)] = built.get(bool(tuned)) or build(args, tuned)
            return built[bool(tuned)](args)

        return run

    def _executor(
        self,
        traced: Traced,
        program: Program,
        hits: dict[str, TimedWinner],
        hardware: HardwareClass,
        model_winner: TimedWinner | None,
        *,
        is_checked: bool = False,
    ) -> GraphRunner:
        """Builds the program, and does whichever of the check and the timing a campaign has not done."""
        self._report_unsupported(program)
        if hits or model_winner:
            note_lookup(is_hit=True)
        if model_winner and model_winner.pytorch_wins and self._options.keep_pytorch:
            theirs, ours = model_winner.pytorch_microseconds, model_winner.microseconds
            raise PyTorchWinsError(f"tuning timed {theirs:.0f} µs against {ours:.0f}")
        # AOTAutograd watches each operator of a graph's first call, which would make the host's time count tenfold.
        with _disable_current_modes():
            executor = build_executor(
                program, hits, hardware, self._options, traced.inputs if traced.can_repeat else None
            )
            return self._validated(
                executor, traced, program, hits, hardware, compares=not is_checked, times=not model_winner
            )

    def _report_unsupported(self, program: Program) -> None:
        if new := [name for name in program.unsupported if name not in self._reported_operators]:
            self._reported_operators.update(new)
            warnings.warn(f"TVM cannot import {', '.join(new)}; PyTorch runs that part", FallbackWarning, stacklevel=2)

    def _validated(
        self,
        executor: Executor,
        traced: Traced,
        program: Program,
        hits: dict[str, TimedWinner],
        hardware: HardwareClass,
        *,
        compares: bool = True,
        times: bool = True,
    ) -> GraphRunner:
        """Returns the graph's runner. Raises if the executor disagrees with PyTorch or, with `keep_pytorch`, is slower.

        A pass is remembered on disk for the very same code, so that a restart does not repeat it.
        """
        times = times and traced.can_repeat and self._options.keep_pytorch
        if not (compares or times):
            return executor
        machine = machine_key(hardware, build_target(hardware, self._options.opt_level))
        schedules = {key: [digest(x.candidate), x.pytorch_wins] for key, x in hits.items()}
        key = ["validated", program.key, schedules, machine, astuple(self._options), compares, times]
        if get_value(key):
            return executor
        if user_calls(traced.module):  # which is never timed
            return checked_in_first_call(executor, traced, on_pass=lambda: put_value(key, True))
        if compares:
            require_agreement(executor, traced)
        if times:
            ours, theirs = quick_benchmark([executor, traced.eager], traced.inputs, program.graph.device)
            if is_clearly_faster(theirs, than=ours, rough=True):
                raise PyTorchWinsError(f"it took {theirs:.0f} µs against {ours:.0f} compiled")
        put_value(key, True)
        return executor

    def _winners(self, hardware: HardwareClass) -> ProgramWinners:
        folder = self._folder()
        if folder is None or (self._options.scheduler == "meta_schedule" and not (folder / MANIFEST).exists()):
            return ProgramWinners(why_empty="no database was given")
        return ProgramWinners.pulled(PulledFolder(folder), hardware)

    def _folder(self) -> Path | None:
        """Returns the folder of winners, if there is one. Tuning on demand has a default folder."""
        if self._options.database:
            return Path(self._options.database)
        return farm_home() / "compiled" if self._options.scheduler == "meta_schedule" else None

    def _hits(self, program: Program, winners: ProgramWinners, hardware: HardwareClass) -> dict[str, TimedWinner]:
        """Returns the schedules for the program's kernels, by `FusedKernel.key`.

        Kernels without a winner are tuned first if the options ask for that. Any that remain raise MissError if
        `strict`. Otherwise they try the nearest tuned shape's trace, and are reported in a warning.
        """
        folder = self._folder()
        if folder is None and not self._options.strict:
            return {}
        hits, misses = winners.look_up(program)
        if misses and folder and self._options.scheduler == "meta_schedule":
            from farm.on_demand import tune_into  # which needs the whole installation

            tune_into(folder, program, misses, hardware, self._options.trials)
            winners = self._winners(hardware)
            hits, misses = winners.look_up(program)
        if misses:
            note_lookup(is_hit=False)
            note_miss()
            message = describe_misses(misses, hardware, winners.why_empty)
            if self._options.strict:
                raise MissError(message)
            nearest = self._nearest_traces(misses, winners, hardware)
            hits |= nearest
            note = f", {len(nearest)} on a near shape's schedule that beat the default here" if nearest else ""
            warnings.warn(f"{message}. They run untuned{note}.", MissWarning, stacklevel=2)
        return hits

    def _nearest_traces(
        self, misses: list[FusedKernel], winners: ProgramWinners, hardware: HardwareClass
    ) -> dict[str, TimedWinner]:
        """Returns the traces of other shapes that beat the default schedule on these kernels."""
        if hardware.kind == "cpu":
            share_torch_threads(hardware.threads)
        found = {}
        for kernel in misses if winners.pulled_kernels else ():
            if hardware.kind == "cuda" and kernel.is_product and self._options.keep_pytorch:
                continue  # it stays with PyTorch, which is far faster than the default schedule
            if takes_template(kernel, hardware):
                continue  # which a trace is not timed against
            if nearest := try_nearest_trace(prim_func(kernel, hardware.kind), winners.pulled_kernels, hardware):
                found[kernel.key] = TimedWinner(nearest.candidate, nearest.microseconds, None)
        return found
