"""Defines the `op:` and `tir:` entries of a campaign."""

from typing import Any

from pydantic import Field

from farm.compiler.operators.catalog import SHAPE_KEYS, operator
from farm.errors import InputError
from farm.tuners.entry import Entry, OneOrMore, Shape
from farm.tuners.protocol import Request
from farm.tuners.sources import Sources, require_callable_with


class OpEntry(Entry):
    """Asks to tune a built-in operator at each of its shapes."""

    op: str = Field(description=f"A built-in operator: {', '.join(SHAPE_KEYS)}.")
    shapes: OneOrMore[Shape]
    dtype: str = Field("float32", description="float32, bfloat16, float16, int8, or uint8 (with int8 weights).")
    bias: bool | None = Field(None, description="Whether a bias is added; by default, only in layer_norm.")
    activation: str | None = None

    def requests(self, sources: Sources) -> list[Request]:
        op = self.op.strip().lower()
        requests = []
        for shape in map(_tidied, self.shapes):
            checked = operator(op, shape, self.dtype, self.bias, self.activation)
            requests.append(Request(self.name or op, shape, {"operator": checked.to_json()}))
        return requests


def _tidied(shape: Shape) -> Shape:
    """Lowers the case of an op's keys and unquotes its numbers. That is safe because the keys are farm's own."""

    def number(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(number, value))
        return int(value) if isinstance(value, str) and value.strip().isdecimal() else value

    tidy = {key.lower(): number(value) for key, value in shape.items()}
    if len(tidy) < len(shape):
        raise InputError(f"shape {shape}: a key is repeated")
    return tidy


class TirEntry(Entry):
    """Asks to tune a user's TIR function at each of its shapes."""

    tir: str = Field(description="file.py:name of a PrimFunc, or of a function of the shape that returns one.")
    shapes: OneOrMore[Shape] = Field([{}])
    reference: str | None = Field(None, description="file.py:name of a function from input tensors to the outputs.")
    inputs: str | None = Field(None, description="file.py:name of a function of the shape that returns the inputs.")

    def requests(self, sources: Sources) -> list[Request]:
        if self.reference:
            sources.function(self.reference)
        for place in filter(None, (self.tir, self.inputs)):
            definition = sources.function(place)
            for shape in self.shapes:
                require_callable_with(definition, place, shape)
        spec = {"tir": self.tir, "reference": self.reference, "inputs": self.inputs}
        return [Request(self.name or self.tir.rpartition(":")[2], shape, spec) for shape in self.shapes]
