"""Evaluates formulas and conditions that are written in a small subset of Python expressions.

The text comes from campaign files, so it is never given to `eval`. Its syntax tree is compiled to closures, and
operations that could exhaust memory, such as huge powers and repeated strings, are refused.
"""

import ast
import difflib
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

_Term = Callable[[Mapping[str, Any]], Any]
_MAX_BITS = 4096  # the size of the largest result of a power or a shift


def _multiply(left: Any, right: Any) -> Any:
    if isinstance(left, str | tuple) or isinstance(right, str | tuple):
        raise TypeError("only numbers can be multiplied")
    return left * right


def _modulo(left: Any, right: Any) -> Any:
    if isinstance(left, str):
        raise TypeError("only numbers have a remainder")
    return left % right


def _power(base: Any, exponent: Any) -> Any:
    if exponent * int(base).bit_length() > _MAX_BITS:
        raise OverflowError("the result is too large")
    return base**exponent


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: _multiply,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: _modulo,
    ast.Pow: _power,
    ast.LShift: lambda value, bits: _multiply(value, _power(2, bits)),
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.eq,
    ast.IsNot: operator.ne,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}

# name: (function, number of arguments, or None for two or more)
_FUNCTIONS: dict[str, tuple[Callable[..., Any], int | None]] = {
    "abs": (abs, 1),
    "cdiv": (lambda dividend, divisor: -(-dividend // divisor), 2),
    "max": (max, None),
    "min": (min, None),
    "next_power_of_2": (lambda value: 1 << max(operator.index(value) - 1, 0).bit_length(), 1),
}


class Expression:
    """Evaluates a formula such as `2 * M * N * K`, whose variables are `names`.

    A mistake in it raises a ValueError that quotes it. A division by zero raises ZeroDivisionError.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self._names: set[str] = set()
        if not isinstance(text, str):
            raise self._error("expected a string")
        try:
            self._term = self._compile(ast.parse(" ".join(text.splitlines()).strip(), mode="eval").body)
        except SyntaxError as error:
            raise self._error(error.msg) from None
        except (RecursionError, MemoryError):
            raise self._error("nested too deeply") from None
        self.names = frozenset(self._names)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.text!r})"

    def __reduce__(self) -> tuple[type, tuple[str]]:
        """Pickles the text, since the compiled closures cannot be pickled."""
        return type(self), (self.text,)

    def check_names(self, known: Iterable[str]) -> None:
        """Raises ValueError if the formula uses a name that is not in `known`, and suggests a close one."""
        known = sorted(set(known))
        for name in sorted(self.names.difference(known)):
            close = difflib.get_close_matches(name, known, n=1)
            hint = f" (did you mean {close[0]}?)" if close else ""
            raise self._error(f"unknown name {name}{hint}; known names: {', '.join(known) or 'none'}")

    def value(self, values: Mapping[str, Any]) -> Any:
        try:
            return self._term(values)
        except KeyError as error:
            raise self._error(f"unknown name {error.args[0]}") from None
        except (TypeError, ValueError, OverflowError) as error:
            where = ", ".join(f"{name}={values.get(name)!r}" for name in sorted(self.names))
            raise self._error(f"{error}, at {where}") from None

    def _error(self, cause: str) -> ValueError:
        return ValueError(f"{type(self).__name__.lower()} {self.text!r}: {cause}")

    def _compile(self, node: ast.expr) -> _Term:
        """Turns a syntax node into a function of the variables' values, and notes the names that it uses."""
        match node:
            case ast.Constant(value=int() | float() | str() | None as constant):
                return lambda values: constant
            case ast.Name(id=name):
                self._names.add(name)
                return operator.itemgetter(name)
            case ast.Tuple() | ast.List() | ast.Set():
                items = [self._compile(item) for item in node.elts]
                return lambda values: tuple(item(values) for item in items)
            case ast.UnaryOp(op=op) if type(op) in _OPERATORS:
                unary, operand = _OPERATORS[type(op)], self._compile(node.operand)
                return lambda values: unary(operand(values))
            case ast.BinOp(op=op) if type(op) in _OPERATORS:
                return self._binary(op, self._compile(node.left), self._compile(node.right))
            case ast.Compare():
                sides = [self._compile(side) for side in (node.left, *node.comparators)]
                return _short_circuit(list(map(self._binary, node.ops, sides, sides[1:])), stop_at=False)
            case ast.BoolOp(op=op):
                return _short_circuit([self._compile(part) for part in node.values], stop_at=isinstance(op, ast.Or))
            case ast.IfExp():
                test, then, otherwise = map(self._compile, (node.test, node.body, node.orelse))
                return lambda values: then(values) if test(values) else otherwise(values)
            case ast.Call(func=ast.Name(id=name), keywords=[]):
                return self._call(name, [self._compile(argument) for argument in node.args])
        raise self._error(f"`{ast.unparse(node)}` is not allowed; use names, numbers, arithmetic and comparisons")

    @staticmethod
    def _binary(op: ast.AST, left: _Term, right: _Term) -> _Term:
        function = _OPERATORS[type(op)]
        return lambda values: function(left(values), right(values))

    def _call(self, name: str, arguments: list[_Term]) -> _Term:
        if name not in _FUNCTIONS:
            raise self._error(f"unknown function {name}; known functions: {', '.join(_FUNCTIONS)}")
        function, arity = _FUNCTIONS[name]
        if len(arguments) != (arity or max(len(arguments), 2)):
            raise self._error(f"{name} takes {arity or 'at least 2'} argument(s), not {len(arguments)}")
        return lambda values: function(*(argument(values) for argument in arguments))


class Constraint(Expression):
    """Evaluates a condition such as `BLOCK_M * BLOCK_N <= 32768`."""

    def holds(self, values: Mapping[str, Any]) -> bool:
        """Tells whether the condition is true. A division by zero is false, so `K % SPLIT == 0` rules out 0."""
        try:
            return bool(self.value(values))
        except ZeroDivisionError:
            return False


def _short_circuit(parts: list[_Term], *, stop_at: bool) -> _Term:
    """Joins terms as `or` does if `stop_at` is true, and as `and` does if it is false."""

    def evaluate(values: Mapping[str, Any]) -> Any:
        for part in parts:
            result = part(values)
            if bool(result) is stop_at:
                break
        return result

    return parts[0] if len(parts) == 1 else evaluate
