"""Renders a heuristic's record as a Python function that needs no import, and as an SVG picture of its tree."""

import keyword
import re
from collections.abc import Iterator, Sequence
from html import escape

from farm.canonical import Json
from farm.runtime.folder import describe_toolchain
from farm.runtime.heuristics.model import HeuristicModel
from farm.runtime.heuristics.pulled import argument_names, constants

_HEADER = '''\
"""Written by `farm learn`. Each function returns configs for a shape, best first, or [] where it is unsure.

The configs are predicted: none was checked on your shape. Apply the kernel's own pruning to them.
"""


def _cdiv(size, tile):
    return -(-size // tile)


def _fill(waves):
    return waves / _cdiv(waves, 1)
'''
_ROW_HEIGHT, _INDENT_WIDTH, _CHARACTER_WIDTH = 22, 24, 7.3  # pixels


def python_source(records: Sequence[Json]) -> str:
    """Returns a module with a function `NAME_configs` for each record.

    NAME is the kernel's name, followed by the class if several records have that name.
    """
    names = [record["name"] for record in records]
    labels = [
        f"{name}_{each['hardware']}" if names.count(name) > 1 else name
        for name, each in zip(names, records, strict=True)
    ]
    functions = _identifiers([f"{label}_configs" for label in labels])
    return "\n\n".join(
        [_HEADER, *(_function_source(name, each) for name, each in zip(functions, records, strict=True))]
    )


def picture(record: Json) -> str:
    """Draws the tree as an indented outline in SVG, with a row for each split and each leaf."""
    model = HeuristicModel(**record["model"])
    rows = list(_picture_rows(model.tree, model, {name: name for name in argument_names(model)}, 0, ""))
    title = f"{record['name']} on {record['hardware']}: {_summary(record)}"
    row_widths = (depth * _INDENT_WIDTH + len(text) * _CHARACTER_WIDTH for depth, text, _ in rows)
    width, height = max(len(title) * _CHARACTER_WIDTH, *row_widths) + 40, (len(rows) + 2) * _ROW_HEIGHT
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height}" '
        'font-family="monospace" font-size="12"><rect width="100%" height="100%" fill="white"/>',
        f'<text x="10" y="{_ROW_HEIGHT}" font-weight="bold">{escape(title)}</text>',
    ]
    parents: dict[int, int] = {}  # the y of the latest row at each depth
    for number, (depth, text, colour) in enumerate(rows, 2):
        x, y = 10 + depth * _INDENT_WIDTH, number * _ROW_HEIGHT
        parents[depth] = y
        if depth:
            parts.append(f'<path d="M{x - 16} {parents[depth - 1] + 5}V{y - 4}h12" fill="none" stroke="gray"/>')
        parts.append(f'<text x="{x}" y="{y}" fill="{colour}">{escape(text)}</text>')
    return "\n".join([*parts, "</svg>\n"])


def _picture_rows(
    node: Json, model: HeuristicModel, names: dict[str, str], depth: int, prefix: str
) -> Iterator[tuple[int, str, str]]:
    """Yields the depth, text and colour of each row of a subtree. `prefix` says which branch leads to it."""
    if "feature" in node:
        condition, yes, no = _split_condition(node, names)
        yield depth, f"{prefix}{condition} ?", "black"
        yield from _picture_rows(yes, model, names, depth + 1, "yes: ")
        yield from _picture_rows(no, model, names, depth + 1, "no: ")
        return
    config = " ".join(f"{name}={value}" for name, value in model.configs[node["ranking"][0]].items())
    note, colour = (", unsure", "firebrick") if node["slowdown"] > model.max_slowdown else ("", "darkgreen")
    yield depth, f"{prefix}{config} (expects {node['slowdown']:.2f}x{note})", colour


def _function_source(name: str, record: Json) -> str:
    """Returns the source of one model's function.

    An argument that never varied in training defaults to its one value, and one that some region lacks defaults to
    None.
    """
    model = HeuristicModel(**record["model"])
    names = dict(zip(argument_names(model), _identifiers(argument_names(model)), strict=True))
    required = set.intersection(*({*region["when"], *region["ranges"]} for region in model.regions))
    defaults = dict.fromkeys(names.keys() - required) | constants(model)
    parameters = [names[each] for each in names if each not in defaults]
    parameters += [f"{names[each]}={defaults[each]!r}" for each in names if each in defaults]
    origin = f"For {record['hardware']}, with {describe_toolchain(record['toolchain'])}."
    lines = [
        f"def {name}(*, {', '.join(parameters)}):",
        f"    # {' '.join(origin.split())}",
        f"    # On shapes that it did not train on: {_summary(record)}.",
        "    configs = [",
        *(f"        {config!r}," for config in model.configs),
        "    ]",
        "    if not (",
        "        " + "\n        or ".join(_region_test(region, model, names) for region in model.regions),
        "    ):",
        "        return []",
        *_branch_lines(model.tree, model, names, "    "),
    ]
    return "\n".join(lines) + "\n"


def _region_test(region: Json, model: HeuristicModel, names: dict[str, str]) -> str:
    """Returns an expression that is true for the shapes in a region. `names` maps arguments to identifiers."""
    tests = [_equality(names[name], value) for name, value in region["when"].items()]
    for name, (low, high, _) in region["ranges"].items():
        if not all(name in other["ranges"] for other in model.regions):
            tests.append(f"isinstance({names[name]}, (int, float))")
        tests.append(f"{low!r} <= {names[name]} <= {high!r}")
    return " and ".join(tests)


def _branch_lines(node: Json, model: HeuristicModel, names: dict[str, str], indent: str) -> Iterator[str]:
    """Yields the `if` and `return` statements of a subtree."""
    if "feature" in node:
        condition, yes, no = _split_condition(node, names)
        yield f"{indent}if {condition}:"
        yield from _branch_lines(yes, model, names, indent + "    ")
        yield from _branch_lines(no, model, names, indent)
    elif node["slowdown"] > model.max_slowdown:
        yield f"{indent}return []"
    else:
        yield f"{indent}return [configs[index] for index in {tuple(node['ranking'])!r}]"


def _split_condition(node: Json, names: dict[str, str]) -> tuple[str, Json, Json]:
    """Returns a split as a Python condition, with the branch where it holds and the branch where it does not.

    Each case must compute what its namesake in `farm.runtime.heuristics.features.FUNCTIONS` does.
    """
    match node["feature"]:
        case ["is", name, value]:
            return _equality(names[name], value), node["high"], node["low"]
        case ["divisible", size, divisor]:
            return f"{names[size]} % {divisor!r} == 0", node["high"], node["low"]
        case ["ratio", first, second]:
            value = f"{names[first]} / {names[second]}"
        case ["intensity", *sizes]:
            value = f"1 / ({' + '.join(f'1 / {names[size]}' for size in sizes)})"
        case ["waves" | "fill" as kind, tiles, units]:
            waves = " * ".join(f"_cdiv({names[size]}, {tile!r})" for size, tile in tiles.items()) + f" / {units!r}"
            value = waves if kind == "waves" else f"_fill({waves})"
        case ["value" | "product", *sizes]:
            value = " * ".join(names[size] for size in sizes)
    return f"{value} <= {node['threshold']!r}", node["low"], node["high"]


def _equality(name: str, value: object) -> str:
    return f"{name} is None" if value is None else f"{name} == {value!r}"


def _summary(record: Json) -> str:
    template = "regret {regret:.3f}, worst {worst:.3f}; the best fixed config has {fixed_regret:.3f}"
    return template.format(**record["validation"])


def _identifiers(names: Sequence[str]) -> list[str]:
    """Turns names into distinct Python identifiers that shadow nothing that the generated code uses."""
    taken = ["configs", "index", "isinstance", "int", "float", "_cdiv", "_fill"]
    for name in names:
        identifier = re.sub(r"\W|^(?=\d)|^$", "_", name, flags=re.ASCII)
        while identifier in taken or keyword.iskeyword(identifier):
            identifier += "_"
        taken.append(identifier)
    return taken[len(taken) - len(names) :]
