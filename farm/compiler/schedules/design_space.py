"""Sets up MetaSchedule's design space for one function: its schedule rules, mutators and postprocessors.

The rules turn the function into sketches, which are traces whose tile sizes and other decisions are still open. A
search samples and mutates those decisions. "Stock" is what MetaSchedule does by default.
"""

import logging
import random
from dataclasses import replace

import tvm
from tvm import ir, tirx
from tvm.s_tir import Schedule, Trace
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule import schedule_rule as rules
from tvm.target import Target
from tvm.tirx import PrimFunc

from farm.compiler.schedules.cpu.matmul import VNNI_INTRINSIC
from farm.compiler.schedules.cuda.tensor_core import wmma_intrinsics
from farm.compiler.schedules.tile_prior import TilePrior
from farm.compiler.tir.dataflow import find
from farm.compiler.tir.intrinsics import register_intrinsics, without_foreign_intrinsics
from farm.compiler.tir.targets import pass_context
from farm.compiler.tir.toolchain import STATIC_SHARED_MEMORY, target_config
from farm.compiler.tir.traces import replay
from farm.hardware.classes import HardwareClass
from farm.records.types import Candidate

logger = logging.getLogger(__name__)

_POSTPROCESSING = "EnterPostproc"
# Stock also offers 512 and 1024, whose code takes seconds to compile and overflows the instruction cache.
_UNROLL_STEPS = [0, 16, 64, 128]
_WMMA = {"float16": [("f16", "f32"), ("f16", "f16")], "int8": [("s8", "s32")]}  # for each dtype: (operand, accumulator)


def is_sampled(candidate: Candidate) -> bool:
    """Says whether the candidate comes from a design space, and not from a hand-written family."""
    return any(instruction[0] == _POSTPROCESSING for instruction in candidate["trace"][0])


def lowered(module: tvm.IRModule, target: Target) -> tvm.IRModule:
    """Runs TVM's lowering passes, and returns the module that a build would generate code from."""
    bind = tirx.transform.BindTarget(target if target.host else target.with_host(target))
    with target, pass_context():
        return tirx.get_tir_pipeline("default")[0](bind(module))


class DesignSpace:
    """Samples, mutates and applies the traces of one function on one class of hardware.

    Where a method takes `plausible`, that asks for tile sizes that `TilePrior` allows. `sketches` is empty if
    MetaSchedule's rules refuse the function.
    """

    def __init__(self, func: PrimFunc, hardware: HardwareClass, seed: int) -> None:
        self._func, self._random = func, random.Random(seed)
        limit = {"max_shared_memory_per_block": STATIC_SHARED_MEMORY} if hardware.kind == "cuda" else {}
        self._target = Target(target_config(hardware) | limit)
        generator = (_cuda_generator if hardware.kind == "cuda" else _cpu_generator)(func, hardware, self._target)
        with without_foreign_intrinsics():
            self.context = ms.TuneContext(
                func, target=self._target, space_generator=generator, rand_state=seed + 1, num_threads=1
            )
        self._postprocessors = list(generator.postprocs)
        self._mutators = {mutator: float(share) for mutator, share in generator.mutator_probs.items()}
        try:
            sketches = [sch.trace.simplified(True) for sch in self.context.generate_design_space()]
        except Exception:  # the rules refuse some valid functions, which still have their hand-written family
            logger.debug("no design space", exc_info=True)
            sketches = []
        # Stock's pipelined sketches do not compile; the hand-written family has its own.
        self.sketches = [sketch for sketch in sketches if "software_pipeline" not in str(sketch)]
        self._prior = TilePrior(hardware)
        self._may_gather_narrow = hardware.kind == "cuda" and any(param.dtype.bits < 32 for param in func.params)

    def sample(self, plausible: bool) -> Trace:
        """Returns a random sketch, with its tile sizes if `plausible`. Open decisions are drawn when it is applied."""
        sketch = self._random.choice(self.sketches)
        tiles = self._prior_for(sketch).draw(_tiles(sketch), self._random) if plausible else {}
        return Trace(sketch.insts, tiles)

    def mutate(self, parent: Trace, plausible: bool) -> Trace | None:
        """Returns the parent with one decision changed, or None if this attempt fails or is not plausible."""
        (mutator,) = self._random.choices(list(self._mutators), list(self._mutators.values()))
        try:
            child = mutator.apply(parent)
        except Exception:  # such as a parent from another version of the rules
            return None
        if child is None or (plausible and not self._prior_for(child).allows(list(_tiles(child).values()))):
            return None
        return child

    def apply(self, trace: Trace, seed: int) -> Schedule | None:
        """Applies a trace and the postprocessors, or returns None if it is invalid. Threads may call this at once."""
        sch = Schedule(self._func, seed=seed, error_render_level="none")
        try:
            trace.apply_to_schedule(sch, remove_postproc=True)
            sch.enter_postproc()
            if not all(postprocessor.apply(sch) for postprocessor in self._postprocessors):
                return None
            return None if self._may_gather_narrow and _gathers_narrow(lowered(sch.mod, self._target)) else sch
        except Exception:
            return None

    def adapt(self, candidate: Candidate) -> Schedule | None:
        """Applies a sampled candidate of another shape to this function, or returns None if the result is invalid.

        TVM refits the tile sizes. What postprocessing added fits only the other shape, so it is dropped and redone.
        """
        instructions, decisions = candidate["trace"]
        end = [instruction[0] for instruction in instructions].index(_POSTPROCESSING)
        sketch = [instructions[:end], [decision for decision in decisions if decision[0] < end]]
        return self.apply(replay(self._func, {"trace": sketch}, self._target).trace, seed=1)

    def _prior_for(self, trace: Trace) -> TilePrior:
        is_tensorized = any(instruction.kind.name == "Blockize" for instruction in trace.insts)
        return replace(self._prior, is_tensorized=is_tensorized)


def _tiles(trace: Trace) -> dict[tvm.s_tir.schedule.Instruction, list[int]]:
    """Returns the factors that each of the trace's tile-sampling instructions has decided on."""
    decisions = trace.decisions
    return {
        instruction: [int(factor) for factor in decisions[instruction]]
        for instruction in trace.insts
        if instruction in decisions and instruction.kind.name == "SamplePerfectTile"
    }


def _gathers_narrow(module: tvm.IRModule) -> bool:
    """Says whether the module loads scattered 8- or 16-bit values as one vector, for which TVM writes invalid CUDA."""
    for load in find([func.body for _, func in module.functions_items()], ir.TensorLoad):
        index, element = load.indices[-1], load.source.dtype
        is_contiguous = (
            isinstance(index, tirx.Ramp) and isinstance(index.stride, tirx.IntImm) and index.stride.value == 1
        )
        if element.bits < 32 and index.ty.dtype.lanes > 1 and not is_contiguous:
            return True
    return False


def _cpu_generator(func: PrimFunc, hardware: HardwareClass, target: Target) -> ms.SpaceGenerator:
    """Returns stock's generator with less unrolling, and with VNNI if the function has a weight in its layout."""
    # Stock also tensorizes a weight that is not in the intrinsic's layout, with wrong results.
    has_vnni_weight = "vnni" in hardware.features and any(
        str(param.dtype) == "int8" and [int(extent) for extent in param.shape][-2:] == [16, 4] for param in func.params
    )
    chosen = _with_loop_rule(
        ms.ScheduleRule.create("llvm"),
        rules.ParallelizeVectorizeUnroll(16, -1 if has_vnni_weight else 64, _UNROLL_STEPS),
    )
    postprocessors = list(ms.Postproc.create("llvm"))
    if has_vnni_weight:
        register_intrinsics(target)
        cached = rules.ReuseType("may", [1, 2], "global")
        tiling = rules.MultiLevelTilingWithIntrin(VNNI_INTRINSIC, "SSRSRS", None, 64, reuse_write=cached)
        chosen.insert([type(rule) for rule in chosen].index(rules.MultiLevelTiling), tiling)
        postprocessors[-1] = ms.postproc.RewriteTensorize(vectorize_init_loop=True)  # in place of repacking
    return ms.space_generator.PostOrderApply(None, chosen, postprocessors, ms.Mutator.create("llvm"))


def _cuda_generator(func: PrimFunc, hardware: HardwareClass, target: Target) -> ms.SpaceGenerator:
    """Returns stock's generator with less unrolling, and with tensor cores for the dtypes that they take.

    Tensor cores are used through wmma only: most candidates of the stock mma rule do not compile.
    """
    # NVRTC unrolls a marked loop far sooner than it parses an unrolled one.
    loops = rules.ParallelizeVectorizeUnroll(-1, -1, _UNROLL_STEPS, unroll_explicit=False)
    chosen, kind = _with_loop_rule(ms.ScheduleRule.create("cuda"), loops), "cuda"
    dtypes = {str(param.dtype) for param in func.params} if hardware.capability >= (7, 5) else set()
    pairs = [pair for dtype in sorted(dtypes) for pair in _WMMA.get(dtype, ())]
    if groups := [wmma_intrinsics(*pair, layout) for pair in pairs for layout in ("", "_trans")]:
        register_intrinsics(target, [name for group in groups for name in group.values()])
        tiling = rules.MultiLevelTilingTensorCore(
            groups,
            "SSSRRSRS",
            tile_binds=["blockIdx.y", "blockIdx.x", "threadIdx.y"],
            max_innermost_factor=4,
            vector_load_lens=[1, 4, 8, 16],
            reuse_read=rules.ReuseType("must", [4], "shared.dyn"),
            reuse_write=rules.ReuseType("must", [2], "shared.dyn"),
        )
        chosen.insert(1, tiling)
        kind = "cuda-tensorcore"
    return ms.space_generator.PostOrderApply(None, chosen, ms.Postproc.create(kind), ms.Mutator.create(kind))


def _with_loop_rule(stock: list[ms.ScheduleRule], loops: ms.ScheduleRule) -> list[ms.ScheduleRule]:
    """Replaces stock's rule for parallelising, vectorising and unrolling with `loops`."""
    return [loops if isinstance(rule, rules.ParallelizeVectorizeUnroll) else rule for rule in stock]
