"""Has Dynamo trace a frame again with fixed shapes, after it has seen a second shape and made them dynamic."""

import threading

from torch._dynamo import config
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._guards import CompileContext

_state = threading.local()


def retrace_with_fixed_shapes(despite_dynamic: bool = False) -> None:
    """Raises the exception that makes Dynamo trace again. It returns only if the frame must stay dynamic.

    With `despite_dynamic`, the shapes are fixed under `torch.compile(dynamic=True)` too.
    """
    compiling = CompileContext.current_compile_id()
    number = compiling and compiling.frame_compile_id
    # Beyond its limit Dynamo runs a frame in eager mode, so the limit is raised by one for each graph of ours.
    if config.automatic_dynamic_shapes and number is not None and number + 1 < config.recompile_limit:
        # This is the only restart that Dynamo accepts from a backend.
        restart = TensorifyScalarRestartAnalysis(restart_reason="farm has a recipe for these shapes")
        config.recompile_limit += 1
        config.automatic_dynamic_shapes, _state.is_retracing = False, True
        _state.assumed_static = config.assume_static_by_default
        config.assume_static_by_default |= despite_dynamic
        raise restart


def end_retracing() -> bool:
    """Switches dynamic shapes on again, and says whether the graph being compiled came from a retrace."""
    was_retracing, _state.is_retracing = getattr(_state, "is_retracing", False), False
    if was_retracing:
        config.automatic_dynamic_shapes, config.assume_static_by_default = True, _state.assumed_static
    return was_retracing
