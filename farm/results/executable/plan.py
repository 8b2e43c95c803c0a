"""Loads and traces the model that `farm build` is given, for one shape or for a range."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from farm.canonical import Json
from farm.compiler.graph.sizes import resolved
from farm.errors import InputError
from farm.hardware.classes import HardwareClass
from farm.results.executable.parts import Part, cut_range
from farm.results.executable.shapes import InputShapes, at
from farm.results.executable.tracing import TracedModel, trace_model
from farm.tuners.model.loading import load_model
from farm.tuners.ranged_model import RangedModel
from farm.tuners.ranges import Bounds, RangedShape, Sizes, sizes_to_check
from farm.tuners.user_model import UserModel


@dataclass(frozen=True)
class Plan:
    """Holds the graphs of an executable. A model of fixed shapes has one part, without bounds."""

    shapes: InputShapes
    parts: list[Part]
    model_at: Callable[[Sizes], UserModel]  # one and the same module, with the example inputs for those sizes

    @property
    def graphs(self) -> dict[TracedModel, list[Bounds]]:
        """Returns each distinct graph, with the parts that it runs."""
        return {model: [x.bounds for x in self.parts if x.model is model] for _, model in self.parts}

    def examples(self) -> Iterator[tuple[Sizes, UserModel]]:
        """Yields the model at the ends and the awkward sizes of the range, and of each of its parts."""
        found = [sizes for x in (self.shapes.bounds, *(x.bounds for x in self.parts)) for sizes in sizes_to_check(x)]
        for number, sizes in enumerate(found):
            if sizes not in found[:number]:
                yield sizes, self.model_at(sizes)


def plan_model(place: str, shape: Json, ranges: Bounds, hardware: HardwareClass) -> Plan:
    """Traces the model that the function `place` returns. Raises InputError if no executable can be made of it."""
    if both := sorted(shape.keys() & ranges.keys()):
        raise InputError(f"{both[0]} has both a --shape and a --range")
    fixed = shape | {name: low for name, (low, high) in ranges.items() if low == high}
    bounds = {name: ends for name, ends in ranges.items() if name not in fixed}

    def load(arguments: Json) -> UserModel:
        return load_model(Path.cwd(), place, arguments, "cpu")

    if not bounds:
        model = load(fixed)
        return Plan(InputShapes({}, []), [Part({}, trace_model(model, hardware))], lambda _: model)
    ranged = RangedModel.load(load, RangedShape(fixed, bounds))
    shapes, examples = InputShapes.fitted(bounds, ranged.examples), list(ranged.examples)

    def model_at(sizes: Sizes) -> UserModel:
        if (model := next((model for at_sizes, model in examples if at_sizes == sizes), None)) is None:
            examples.append((sizes, model := replace(load(fixed | sizes), module=ranged.typical.module)))
            shapes.require_fit(sizes, model)
        return model

    parts = cut_range(bounds, lambda sizes: trace_model(model_at(sizes), hardware, shapes.axes))
    for part in parts:
        _require_narrow_indices(part)
    return Plan(shapes, parts, model_at)


def _require_narrow_indices(part: Part) -> None:
    """Raises InputError if a tensor outgrows the kernels' 32-bit indices at the part's greatest sizes."""
    sizes = {name: high for name, (_, high) in part.bounds.items()}
    values = {name: int(at(expression, sizes)) for name, expression in part.model.interface.symbols.items()}
    for kernel in part.model.program.kernels:
        if any(resolved(x.size, values) >= 2**31 for x in (*kernel.nodes, *(view.node for view in kernel.inputs))):
            raise InputError(f"at {sizes}, {kernel.name} has a tensor too large for 32-bit indices; narrow the range")
