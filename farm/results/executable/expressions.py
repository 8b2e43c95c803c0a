"""Writes sizes as expressions in a Relax function's variables, and writes the host functions that check them."""

import operator
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from farm.errors import InputError

# By the name of the class in SymPy or in PyTorch.
_OPERATORS = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Min": tirx.min,
    "Max": tirx.max,
    "Mod": tirx.floormod,
    "PythonMod": tirx.floormod,
    "FloorDiv": tirx.floordiv,
    "CleanDiv": tirx.floordiv,
}


def in_variables(expression: Any, variables: Mapping[str, Any]) -> Any:
    """Converts a SymPy expression in the ranged arguments. Raises InputError unless it is integer arithmetic."""
    if expression.is_Integer:
        return tirx.IntImm("int64", int(expression))
    if expression.is_Symbol and expression.name in variables:
        return variables[expression.name]
    if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
        return reduce(operator.mul, [in_variables(expression.base, variables)] * int(expression.exp))
    if (combine := _OPERATORS.get(type(expression).__name__)) is None:
        raise InputError(f"the model has a size that needs {expression}, which an executable cannot compute")
    return reduce(combine, (in_variables(part, variables) for part in expression.args))


def assertion(condition: Any, error: type[Exception], message: str) -> tirx.Stmt:
    """Returns the statement that raises the error unless the condition holds."""
    make = tvm_ffi.get_global_func("tirx.AssertStmt")  # TVM's Python class passes its arguments in the wrong order
    return make(condition, ir.StringImm(error.__name__), [ir.StringImm(message)], None)


def host_function(parameters: Sequence[Any], statements: Sequence[tirx.Stmt], returns: Any = None) -> tirx.PrimFunc:
    """Returns a function that runs on the CPU, whatever the device of the kernels."""
    func = tirx.PrimFunc(parameters, tirx.SeqStmt(statements), returns)
    return func.with_attrs({"tirx.is_host_func": True, "tirx.is_scheduled": True})
