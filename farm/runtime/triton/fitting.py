"""Recognises a config that cannot be launched on this device with these arguments."""

import triton
from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources, PTXASError

from farm.runtime.triton.launch import Launch

# Triton raises a plain RuntimeError when a compiler pass fails, and when CUDA refuses a grid or a block.
_REFUSALS = ("PassManager::run failed", "[CUDA]: invalid argument", "[CUDA]: too many resources")


def prevented_launch(error: Exception) -> bool:
    """Tells whether an error came before the kernel started, so that another config may run in its place."""
    if isinstance(error, OutOfResources | CompilationError | PTXASError):
        return True
    return isinstance(error, RuntimeError) and any(refusal in str(error) for refusal in _REFUSALS)


def why_unfit(launch: Launch, config: triton.Config) -> str | None:
    """Compiles and loads a config without running it, and returns the error that would prevent its launch, if any."""
    try:
        binary = launch.launcher(config)(*launch.args, **launch.kwargs | {"warmup": True})
        if not launch.interpreted:
            binary._init_handles()
    except Exception as error:
        # Any other error is no fault of the config: a traced launch, for one, has only stand-ins for its arguments.
        return str(error) if prevented_launch(error) else None
    return None
