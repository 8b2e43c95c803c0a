"""Works out once what is the same in every call of a graph with fixed shapes on a CPU.

Each kernel leaves the caches cold, so every Python object that is touched between two kernels costs a miss. So
consecutive kernels whose arguments stay in place run in one native call, and a call's values hold only what is left.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
import tvm_ffi
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from farm.compiler.executor.code_cache import cached_routine
from farm.compiler.graph.nodes import Node

# The values of one call. A node's result is under the node, a weight that is prepared for a kernel under a number, a
# scratch buffer under (kernel, number), and a kernel's variable under its text.
Values = dict[Any, Any]

_TENSOR_TYPE = 70  # kTVMFFITensor, from tvm/ffi/c_api.h


class CallStep(NamedTuple):
    """Holds the function that runs a part of a call."""

    run: Callable[[Values], None]
    keys: Sequence[Hashable] = ()  # of the values that it takes
    released: Sequence[Node] = ()  # the values that can be dropped after it
    kernel: Any = None  # if all that `run` does is to call this on the values under `keys`
    in_pytorch: bool = False


class FixedCall:
    """Holds the steps and the first values of every call with one set of prepared weights and one arena."""

    def __init__(
        self, steps: Sequence[CallStep], lasting: Mapping[Hashable, torch.Tensor], kept: Collection[Node]
    ) -> None:
        """Takes the tensors that are the same in each of those calls, and the nodes that are read after the steps."""
        taken = {key for step in steps if not step.in_pytorch for key in step.keys}
        handles = {key: tvm_ffi.from_dlpack(x) for key, x in lasting.items() if key in taken}

        def is_fixed(step: CallStep) -> bool:
            return isinstance(step.kernel, tvm_ffi.Function) and all(key in handles for key in step.keys)

        self.steps: list[CallStep] = []
        for are_fixed, group in groupby(steps, is_fixed):
            run = list(group)
            self.steps += [CallStep(_KernelRun(run, handles))] if are_fixed else run
        for_pytorch = {*kept, *(key for step in steps if step.in_pytorch for key in step.keys)}
        self.values: Values = {key: handles[key] for step in self.steps for key in step.keys if key in handles}
        self.values |= {key: lasting[key] for key in for_pytorch if key in lasting}


class _KernelRun:
    """Calls several kernels in turn on tensors that it holds, through tvm_ffi's C interface."""

    def __init__(self, steps: Sequence[CallStep], handles: Mapping[Hashable, Any]) -> None:
        tensors = [handles[key] for step in steps for key in step.keys]
        # Each row is a TVMFFIAny. The last takes the kernels' results.
        arguments = np.array([*((_TENSOR_TYPE, x.__chandle__()) for x in tensors), (0, 0)], np.int64)
        rows, address = [], arguments.ctypes.data
        for step in steps:
            rows.append((step.kernel.__chandle__(), address, len(step.keys)))
            address += len(step.keys) * arguments.strides[0]
        self._table = tvm_ffi.from_dlpack(torch.tensor(rows, dtype=torch.int64, device="cpu"))
        self._result, self._caller, self._held = address, native_caller(), (steps, tensors, arguments)

    def __call__(self, _: Values) -> None:
        self._caller(self._table, self._result)


@cache
def native_caller() -> Any:
    """Builds the function that makes the calls in a table. A row holds a function, its arguments and their count."""

    def caller() -> tirx.PrimFunc:
        rows, result = tirx.Var("rows", "int32"), tirx.Var("result", "int64")
        table = tirx.decl_buffer((rows, 3), "int64", "table")
        with IRBuilder() as builder, T.serial(rows) as n:
            function, arguments, returned = (tirx.reinterpret("handle", x) for x in (table[n, 0], table[n, 1], result))
            count = table[n, 2].astype("int32")
            with (
                T.If(tirx.call_extern("int32", "TVMFFIFunctionCall", function, arguments, count, returned) != 0),
                T.Then(),
            ):
                T.evaluate(tirx.tvm_throw_last_error())
        return tirx.PrimFunc([table, result], builder.get())

    return cached_routine("caller", caller)
