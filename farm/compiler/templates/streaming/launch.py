"""Wraps what one GPU thread does in a TVM function that launches it."""

from typing import Any

from tvm import tirx

from farm.compiler.graph.kernel import FusedKernel, parameter_shape
from farm.compiler.graph.scalars import dtype_name
from farm.compiler.graph.variables import in_tir, shape_in_tir

_STARTS_EARLY = {"tirx.kernel_launch_params": ["tirx.use_programtic_dependent_launch"]}  # in TVM's spelling


class Launch:
    """Holds a thread's place, and a flat buffer for the view of each of a kernel's inputs and outputs."""

    def __init__(self, kernel: FusedKernel) -> None:
        self.block, self.thread = tirx.Var("block", "int32"), tirx.Var("thread", "int32")
        self._variables = shape_in_tir(kernel.variables)
        shapes = {view: parameter_shape(view) for view in kernel.inputs} | {x.whole: x.shape for x in kernel.outputs}
        self._parameters = {
            view: tirx.decl_buffer(shape_in_tir(shape or (1,)), dtype_name(view.dtype), f"x{n}")
            for n, (view, shape) in enumerate(shapes.items())
        }
        self.buffers = {
            view: tirx.decl_buffer((in_tir(view.node.size),), x.dtype, "flat", data=x.data, layout=None)
            for view, x in self._parameters.items()
        }

    def function(self, body: tirx.Stmt, blocks: Any, threads: int, capability: tuple[int, int]) -> tirx.PrimFunc:
        """Returns the function, which takes the variables, the inputs and the outputs.

        On Hopper and later it starts while the previous kernel is still running, so `body` must `wait_for_inputs`.
        """
        declared = (tirx.DeclBuffer(self.buffers[view], data=x.data) for view, x in self._parameters.items())
        body = on_grid(self.block, blocks, self.thread, threads, tirx.SeqStmt([*declared, body]))
        func = tirx.PrimFunc([*self._variables, *self._parameters.values()], body)
        return func.with_attrs(
            {"global_symbol": "main", "s_tir": True} | (_STARTS_EARLY if capability >= (9, 0) else {})
        )


def on_grid(block: tirx.Var, blocks: Any, thread: tirx.Var, threads: int, body: tirx.Stmt) -> tirx.Stmt:
    """Runs the body in each thread of each block."""
    return _bound(block, blocks, "blockIdx.x", _bound(thread, threads, "threadIdx.x", body))


def _bound(variable: tirx.Var, extent: Any, tag: str, body: tirx.Stmt) -> tirx.Stmt:
    axis = tirx.IterVar(None, tirx.Var(tag, "int32"), tirx.IterVar.ThreadIndex, tag)
    return tirx.For(variable, 0, extent, tirx.ForKind.THREAD_BINDING, body, axis)
