"""Hands a model's dense products to a library that TVM was built with."""

from dataclasses import replace

import torch
import tvm
from tvm import te, tirx

from farm.compiler.graph.eager import eager_function
from farm.compiler.graph.kernel import FusedKernel, parameter_shape
from farm.compiler.graph.nodes import Node
from farm.compiler.graph.program import Program
from farm.compiler.graph.variables import shape_in_tir
from farm.errors import InputError
from farm.hardware.classes import HardwareClass

_LIBRARIES = {"cblas": "cpu", "mkl": "cpu", "dnnl": "cpu", "cublas": "cuda"}  # and the kind that each runs on
_WITHOUT_DENSE = ("cudnn", "cutlass", "tensorrt")  # not offered, but named in the message of what TVM lacks
EXTERNAL = "library_matmul"  # the name of a kernel that the library runs


def require_library(name: str, hardware: HardwareClass) -> None:
    """Raises InputError unless the installed TVM can call this library on this class."""
    lacking = [library for library in (*_LIBRARIES, *_WITHOUT_DENSE) if not _is_installed(library)]
    installed = f"The installed TVM {tvm.__version__} lacks {', '.join(lacking) or 'none of them'}"
    if name not in _LIBRARIES:
        raise InputError(f"--library takes {', '.join(_LIBRARIES)}, not {name!r}. {installed}.")
    if name in lacking:
        option = "BLAS" if name == "cblas" else name.upper()
        raise InputError(f"cannot use {name}: build TVM with USE_{option} to have it. {installed}.")
    if _LIBRARIES[name] != hardware.kind:
        raise InputError(f"{name} does not run on {hardware}")


def with_products_apart(program: Program) -> Program:
    """Splits each float32 dense product into a kernel named EXTERNAL, and another for its bias and epilogue.

    It changes the nodes of `program` in place, so use only the program that it returns.
    """
    steps: list[FusedKernel | Node] = []
    for step in program.steps:
        node = next((x for x in step.nodes if _is_dense(x)), None) if isinstance(step, FusedKernel) else None
        if node is None or isinstance(step, Node):
            steps.append(step)
            continue
        a, b, bias, _ = node.args
        product = Node("anchor", EXTERNAL, (a, b), node.shape, node.dtype)
        node.kind, node.name = "pointwise", "add" if bias else "copy"
        node.args, node.function = (product.whole, bias) if bias else (product.whole,), eager_function(node.name)
        steps += [FusedKernel((product,)), FusedKernel(step.nodes)]
    return replace(program, steps=steps)


def library_call(kernel: FusedKernel, library: str) -> tirx.PrimFunc:
    """Returns the function of an EXTERNAL kernel, which calls the library's matmul."""
    kernel = kernel.generic if kernel.variables else kernel
    operands = [te.placeholder(shape_in_tir(parameter_shape(view)), "float32") for view in kernel.inputs]
    transposed = [view.axes == [1, 0] for view in kernel.inputs]
    product = te.extern(
        shape_in_tir(kernel.output.shape),
        operands,
        lambda given, made: tirx.call_packed(f"tvm.contrib.{library}.matmul", *given, *made, *transposed),
        name="product",
        dtype="float32",
    )
    return te.create_prim_func([*shape_in_tir(kernel.variables), *operands, product])


def _is_dense(node: Node) -> bool:
    """Says whether the node is a float32 product of two different matrices, each stored whole, transposed or not."""
    if node.name != "matmul" or node.dtype != torch.float32 or len(node.shape) != 2 or node.args[0] == node.args[1]:
        return False
    return all(len(view.axes) == 2 for view in node.args[:2])


def _is_installed(library: str) -> bool:
    names = (f"tvm.contrib.{library}.matmul", f"relax.ext.{library}")
    return any(tvm.get_global_func(name, allow_missing=True) for name in names)
