"""Writes the module for a range, whose `main` checks the sizes of its inputs and calls the graph for them."""

from collections.abc import Mapping, Sequence
from typing import Any

import tvm
from tvm import ir, relax, tirx

from farm.compiler.graph.program import Program
from farm.compiler.graph.scalars import dtype_name
from farm.results.executable.expressions import assertion, host_function, in_variables
from farm.results.executable.module import GraphWriter, Interface, ModuleWriter, variable
from farm.results.executable.shapes import InputShapes, symbol
from farm.tuners.ranges import Bounds

RangedGraph = tuple[Program, Interface, list[Bounds]]  # with the parts of the range that it runs


def ranged_module(
    writer: ModuleWriter, graphs: Sequence[RangedGraph], shapes: InputShapes
) -> tuple[tvm.IRModule, list[Any]]:
    """Returns the module, and the parameters that its `main` takes after the inputs."""
    builder = writer.builder
    functions = [_write_graph(writer, graph, shapes, f"graph{n}") for n, graph in enumerate(graphs)]
    extents = [tirx.Var(f"input{x.input}_axis{x.axis}", "int64") for x in shapes.axes]
    inputs = _inputs(graphs[0][1], shapes, extents)
    parameters = [] if writer.embeds else [writer.weight_value(n) for n in range(len(writer.weights))]
    with builder.function("main", pure=False):
        choose = builder.add_func(_choice_function(shapes, [parts for *_, parts in graphs]), "check_sizes")
        choice = builder.emit(relax.Call(choose, extents))
        sizes = relax.ShapeExpr(list(_ranged_values(shapes, extents).values()))
        calls = [function(sizes, *inputs, *(parameters[n] for n in weights)) for function, weights in functions]
        result = calls[-1]
        for number in reversed(range(len(calls) - 1)):
            result = relax.If(tirx.EQ(choice, tirx.IntImm("int64", number)), calls[number], result)
        builder.emit_func_output(builder.emit(result), [*inputs, *parameters])
    return writer.finished()


def _write_graph(writer: ModuleWriter, graph: RangedGraph, shapes: InputShapes, name: str) -> tuple[Any, list[int]]:
    """Adds a function of the ranged arguments, the inputs and some weights. Returns it and those weights' numbers."""
    program, interface, parts = graph
    variables = {argument: tirx.Var(argument, "int64") for argument in shapes.bounds}
    sizes = relax.Var("sizes", relax.ShapeType(list(variables.values())))
    inputs = _inputs(interface, shapes, [in_variables(axis.extent, variables) for axis in shapes.axes])
    # The VM keeps every block of memory for another request of its size, so all sizes ask for the largest.
    attributes = {
        "tir_var_lower_bound": {argument: min(part[argument][0] for part in parts) for argument in variables},
        "tir_var_upper_bound": {argument: max(part[argument][1] for part in parts) for argument in variables},
        "relax.memory_plan_dynamic_func_output": True,
    }
    body = GraphWriter(writer, program, interface, variables)
    with writer.builder.function(name, attrs=attributes, pure=False, private=True):
        function = writer.builder.emit_func_output(body.write(inputs), [sizes, *inputs, *body.parameters.values()])
    return function, list(body.parameters)


def _inputs(interface: Interface, shapes: InputShapes, extents: Sequence[Any]) -> list[relax.Var]:
    """Declares the inputs, with these extents on the axes that vary."""
    varying = {(x.input, x.axis): extent for x, extent in zip(shapes.axes, extents, strict=True)}
    return [
        variable(f"input{n}", [varying.get((n, axis), size) for axis, size in enumerate(x.shape)], dtype_name(x.dtype))
        for n, (_, x) in enumerate(interface.inputs)
    ]


def _ranged_values(shapes: InputShapes, extents: Sequence[Any]) -> dict[str, Any]:
    """Returns each ranged argument's value, from the extents of the axes that vary."""
    values = {}
    for name in shapes.bounds:
        source = shapes.source(name)
        factor, constant = map(int, source.extent.as_poly(symbol(name)).all_coeffs())
        values[name] = (extents[shapes.axes.index(source)] - constant) // factor
    return values


def _choice_function(shapes: InputShapes, parts: Sequence[Sequence[Bounds]]) -> tirx.PrimFunc:
    """Returns the function from the varying extents to a graph's number. It raises ValueError for wrong extents."""
    extents = [tirx.Var("extent", "int64") for _ in shapes.axes]
    values, statements = _ranged_values(shapes, extents), []
    for name, (low, high) in shapes.bounds.items():
        source = shapes.source(name)
        message = f"{name} is out of range: it should be from {low} to {high}, and {source} is {source.extent}"
        statements.append(assertion(_within(values, {name: (low, high)}), ValueError, message))
    for axis, extent in zip(shapes.axes, extents, strict=True):
        sources = (shapes.source(name) for name in shapes.bounds if symbol(name) in axis.extent.free_symbols)
        others = "".join(f", as {source} is {source.extent}" for source in sources if source != axis)
        message = f"the inputs' sizes disagree: {axis} should be {axis.extent}{others}"
        statements.append(assertion(tirx.EQ(extent, in_variables(axis.extent, values)), ValueError, message))
    choice = tirx.IntImm("int64", 0)
    for number, own in enumerate(parts):
        choice = tirx.Select(tirx.any(*(_within(values, part) for part in own)), tirx.IntImm("int64", number), choice)
    return host_function(extents, [*statements, tirx.Return(choice)], ir.PrimType("int64"))


def _within(values: Mapping[str, Any], bounds: Bounds) -> Any:
    return tirx.all(*(tirx.And(values[name] >= low, values[name] <= high) for name, (low, high) in bounds.items()))
