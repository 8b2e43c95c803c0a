"""A model as a Python function that needs no import, and as a picture."""

import keyword
import re
from collections.abc import Iterator, Sequence
from html import escape

from farm.canonical import Json
from farm.runtime.folder import describe_toolchain
from farm.runtime.heuristics.model import Model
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
_ROW, _STEP, _CHARACTER = 22, 24, 7.3  # pixels


def python_source(records: Sequence[Json]) -> str:
    """A function is named after its kernel, and after its class too if there are several."""
    names = [record["name"] for record in records]
    labels = [
        f"{name}_{each['hardware']}" if names.count(name) > 1 else name
        for name, each in zip(names, records, strict=True)
    ]
    functions = _identifiers([f"{label}_configs" for label in labels])
    return "\n\n".join([_HEADER, *(_function(name, each) for name, each in zip(functions, records, strict=True))])


def picture(record: Json) -> str:
    """SVG: one row for each question and each answer."""
    model = Model(**record["model"])
    rows = list(_rows(model.tree, model, {name: name for name in argument_names(model)}, 0, ""))
    title = f"{record['name']} on {record['hardware']}: {_summary(record)}"
    width = max(len(title) * _CHARACTER, *(depth * _STEP + len(text) * _CHARACTER for depth, text, _ in rows)) + 40
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{(len(rows) + 2) * _ROW}" '
        'font-family="monospace" font-size="12"><rect width="100%" height="100%" fill="white"/>',
        f'<text x="10" y="{_ROW}" font-weight="bold">{escape(title)}</text>',
    ]
    parents: dict[int, int] = {}
    for number, (depth, text, colour) in enumerate(rows, 2):
        x, y = 10 + depth * _STEP, number * _ROW
        parents[depth] = y
        if depth:
            parts.append(f'<path d="M{x - 16} {parents[depth - 1] + 5}V{y - 4}h12" fill="none" stroke="gray"/>')
        parts.append(f'<text x="{x}" y="{y}" fill="{colour}">{escape(text)}</text>')
    return "\n".join([*parts, "</svg>\n"])


def _rows(node: Json, model: Model, names: dict[str, str], depth: int, answer: str) -> Iterator[tuple[int, str, str]]:
    if "feature" in node:
        question, yes, no = _question(node, names)
        yield depth, f"{answer}{question} ?", "black"
        yield from _rows(yes, model, names, depth + 1, "yes: ")
        yield from _rows(no, model, names, depth + 1, "no: ")
        return
    config = " ".join(f"{name}={value}" for name, value in model.configs[node["ranking"][0]].items())
    note, colour = (", unsure", "firebrick") if node["slowdown"] > model.max_slowdown else ("", "darkgreen")
    yield depth, f"{answer}{config} (expects {node['slowdown']:.2f}x{note})", colour


def _function(name: str, record: Json) -> str:
    model = Model(**record["model"])
    names = dict(zip(argument_names(model), _identifiers(argument_names(model)), strict=True))
    always = set.intersection(*({*region["when"], *region["ranges"]} for region in model.regions))
    defaults = dict.fromkeys(names.keys() - always) | constants(model)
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
        "        " + "\n        or ".join(_inside(region, model, names) for region in model.regions),
        "    ):",
        "        return []",
        *_branches(model.tree, model, names, "    "),
    ]
    return "\n".join(lines) + "\n"


def _inside(region: Json, model: Model, names: dict[str, str]) -> str:
    tests = [_equality(names[name], value) for name, value in region["when"].items()]
    for name, (least, most, _) in region["ranges"].items():
        if not all(name in other["ranges"] for other in model.regions):
            tests.append(f"isinstance({names[name]}, (int, float))")
        tests.append(f"{least!r} <= {names[name]} <= {most!r}")
    return " and ".join(tests)


def _branches(node: Json, model: Model, names: dict[str, str], indent: str) -> Iterator[str]:
    if "feature" in node:
        question, yes, no = _question(node, names)
        yield f"{indent}if {question}:"
        yield from _branches(yes, model, names, indent + "    ")
        yield from _branches(no, model, names, indent)
    elif node["slowdown"] > model.max_slowdown:
        yield f"{indent}return []"
    else:
        yield f"{indent}return [configs[index] for index in {tuple(node['ranking'])!r}]"


def _question(node: Json, names: dict[str, str]) -> tuple[str, Json, Json]:
    """A condition, the branch where it holds, and the other."""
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
    taken = ["configs", "index", "isinstance", "int", "float", "_cdiv", "_fill"]
    for name in names:
        identifier = re.sub(r"\W|^(?=\d)|^$", "_", name, flags=re.ASCII)
        while identifier in taken or keyword.iskeyword(identifier):
            identifier += "_"
        taken.append(identifier)
    return taken[len(taken) - len(names) :]
