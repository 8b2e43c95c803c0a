"""Tracing a frame again with fixed shapes, after Dynamo has seen a second shape and made them dynamic."""

import threading

from torch._dynamo import config
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._guards import CompileContext

_state = threading.local()


def retrace_with_fixed_shapes() -> None:
    """Leaves the backend, and Dynamo calls it again. Returns only if the frame must stay dynamic."""
    compiling = CompileContext.current_compile_id()
    number = compiling and compiling.frame_compile_id
    # Beyond its limit Dynamo runs a frame in eager mode, so these graphs must not use up the program's places.
    if config.automatic_dynamic_shapes and number is not None and number + 1 < config.recompile_limit:
        config.recompile_limit += 1
        config.automatic_dynamic_shapes, _state.is_retracing = False, True
        # The only restart that Dynamo accepts from a backend.
        raise TensorifyScalarRestartAnalysis(restart_reason="farm has a recipe for these shapes")


def end_retracing() -> bool:
    """Whether the graph in hand is the outcome of one."""
    was_retracing, _state.is_retracing = getattr(_state, "is_retracing", False), False
    if was_retracing:
        config.automatic_dynamic_shapes = True
    return was_retracing
