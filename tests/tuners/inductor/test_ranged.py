"""Ranges through real Dynamo. Inductor's code generation is left to test_ranged_campaign.py, since it takes seconds."""

import warnings
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from farm.campaign.plan import plan_campaign
from farm.errors import InputError, MissWarning
from farm.hardware.cpu import cpu_class
from farm.measure.outcomes import WrongResultError
from farm.runtime.inductor import serving
from farm.runtime.inductor.adapter import compiling
from farm.runtime.inductor.adapter.choices import LoweringReport
from farm.runtime.inductor.graphs import graph_key, inputs_key, is_dynamic
from farm.tuners.inductor import model_bench
from farm.tuners.inductor.discovery import _loaded
from farm.tuners.inductor.ranged import timing_weight
from farm.tuners.protocol import Case, Site, Task
from farm.tuners.ranges import RangedShape, sizes_to_check
from tests.support.inductor import ranged_models

MODELS = Path(ranged_models.__file__)
SITE = Site(cpu_class(1), MODELS.parent, MODELS.parent)
WAYS = ["automatic", "dynamic", "marked", "marked with limits"]


def requests(model, shapes=({},), **ranges):
    written = {name: {"from": low, "to": high} for name, (low, high) in ranges.items()}
    entry = {"inductor": f"{MODELS}:{model}", "ranges": written, "shapes": list(shapes)}
    return [item.request for item in plan_campaign({"workloads": [entry]}).items]


@cache
def definitions(model, listed=None, **ranges):
    found = []
    for request in requests(model, [{"length": listed} if listed else {}], **ranges):
        loaded, _, definition = _loaded(request, SITE)

        def record(graph, inputs, definition=definition):
            definition |= {"graphs": [graph_key(graph, inputs)], "inputs": [inputs_key(inputs)]}
            return graph

        if not definition:
            loaded.run(loaded.compiled(record))
        found.append(definition | {"other_templates": []})
    return found


@pytest.fixture
def serve(monkeypatch):
    """Serves the definitions with the recipes that `numbers` name. Each call gives those of the graphs that it ran."""
    ran, compiled_graphs = [], []

    def compile_with(recipe, hardware, graph, inputs, **keywords):
        compiled_graphs.append(is_dynamic(inputs))
        return lambda *args: ran.append(recipe.settings.get("max_fusion_size")) or graph(*args), LoweringReport()

    def start(model, tuned, numbers, way):
        winners = {
            index: SimpleNamespace(
                workload={"definition": each}, candidate={"settings": {"max_fusion_size": n}}, microseconds=1
            )
            for index, (each, n) in enumerate(zip(tuned, numbers, strict=True))
        }
        served = SimpleNamespace(why_empty=None, by_key=winners, path="winners")
        activation = SimpleNamespace(folder=SimpleNamespace(winners=lambda *_: served), top_k=0, on_miss="warn")
        found = serving.InductorWinners(activation, SITE.hardware)
        monkeypatch.setattr(serving, "_winners_for", lambda *_: found)
        make = getattr(ranged_models, model)
        module = make(length=2)[0].eval()
        compiled = torch.compile(
            module,
            backend=lambda graph, inputs: serving._compile_with_winners(activation, graph, inputs, {}),
            dynamic=True if way == "dynamic" else None,
        )

        def call(**shape):
            inputs = make(**shape)[1]
            for tensor in (each for each in inputs if way.startswith("marked") and isinstance(each, torch.Tensor)):
                for dimension in (index for index in range(len(shape)) if tensor.shape[index] > 1):
                    torch._dynamo.mark_dynamic(tensor, dimension, **({"min": 2, "max": 999} if "limits" in way else {}))
            ran.clear()
            with torch.no_grad(), warnings.catch_warnings():
                warnings.simplefilter("ignore", MissWarning)
                torch.testing.assert_close(compiled(*inputs), module(*inputs))
            return set(ran)

        call.graphs = compiled_graphs
        return call

    monkeypatch.setattr(compiling, "compile_with", compile_with)
    monkeypatch.setattr(serving.artifacts, "before_compiling", lambda *_: False)
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=8):
        yield start
    torch.compiler.reset()


def test_ranges_are_cut_at_one_and_where_they_are_wide_and_listed_sizes_stand_alone():
    planned = requests("attending", [{"batch": 1, "length": 1}, {"length": 64}], batch=(1, 16), length=(1, 256))
    many, short, long = ({"from": low, "to": high} for low, high in ((2, 16), (2, 16), (17, 256)))
    assert [(each.shape["batch"], each.shape["length"]) for each in planned] == [
        (2, 64), (1, 1), (1, short), (1, long), (many, 1), (many, short), (many, long)
    ]  # fmt: skip
    ranged = RangedShape(**planned[-1].spec["range"])
    weights = {tuple(x.values()): timing_weight(ranged, x) for x in sizes_to_check(ranged.bounds, ranged.listed)}
    assert {sizes: n for sizes, n in weights.items() if n} == {(2, 17): 1, (6, 66): 1, (16, 256): 1, (2, 64): 4}


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS[:2])
def test_every_size_in_the_ranges_is_a_hit(serve, way):
    tuned = definitions("attending", batch=(2, 3), length=(1, 24))
    call = serve("attending", tuned, [1, 2], way)
    for length in (12, *range(1, 25)):
        for batch in (2, 3):
            assert call(batch=batch, length=length) == {1 + (length > 1)}, (batch, length)
    assert None in call(batch=4, length=5)


@pytest.mark.parametrize("way", WAYS[:2])
def test_graphs_after_a_break_and_integer_inputs_are_served(serve, way):
    call = serve("broken", definitions("broken", length=(2, 20)), [1], way)
    assert [call(length=length) for length in range(20, 1, -1)] == [{1}] * 19
    assert call(length=21) == {None}


@pytest.mark.parametrize("way", WAYS)
def test_each_size_gets_the_recipe_of_its_part_in_any_order(serve, way):
    call = serve("pointwise", definitions("pointwise", listed=9, length=(2, 256)), [9, 1, 2], way)
    listed = 1 if way.startswith("marked") else 9
    expected = {300: None, 400: None, 5: 1, 16: 1, 17: 2, 9: listed, 256: 2, 257: None, 2: 1, 10: 1, 12: 1}
    for _ in range(2):
        assert {length: call(length=length).pop() for length in expected} == expected
    assert len(call.graphs) <= 5


def test_parts_with_one_recipe_share_a_graph(serve):
    call = serve("pointwise", definitions("pointwise", listed=9, length=(2, 256))[1:], [1, 1], "dynamic")
    assert [call(length=length) for length in (5, 200, 9, 17)] == [{1}] * 4 and call.graphs == [True]
    assert call(length=5, width=7) == {None}  # though that dimension is dynamic too


def test_a_model_that_needs_a_graph_for_each_size_is_refused():
    with pytest.raises(InputError, match="a graph for each size of dimension 0"):
        definitions("looping", length=(2, 5))


def test_a_model_that_fails_within_its_range_is_refused():
    with pytest.raises(InputError, match=r"at \{'length': 513\}: the model fails"):
        definitions("attending", length=(512, 513))


@pytest.mark.parametrize("wrong_at", [2, 17, 19, 20])
def test_a_recipe_that_is_wrong_at_an_end_or_an_awkward_size_fails_its_check(monkeypatch, wrong_at):
    def compile_with(recipe, hardware, graph, inputs):
        return lambda *args: [each + (len(each) == wrong_at) for each in graph(*args)], LoweringReport()

    monkeypatch.setattr(model_bench, "compile_with", compile_with)
    (request,) = requests("pointwise", length=(2, 20))
    case = Case("inputs", "reference", "digest", _loaded(request, SITE)[1])
    kernel = model_bench.RecipeBench(Task({}, (case,)), SITE).load({}, None)
    with pytest.raises(WrongResultError):
        kernel.check()
