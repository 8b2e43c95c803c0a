"""Tests the tasks of a model with `ranges`, through the tuner's own calls."""

import runpy
from functools import cache
from pathlib import Path

import pytest
import torch
from torch import nn

from farm.compiler.tir.build import BuiltFunction
from farm.errors import MissError
from farm.hardware.cpu import cpu_class
from farm.measure.outcomes import WrongResultError
from farm.runtime.backend import graph_compiler
from farm.runtime.folder import PulledSection, PulledWinner, write_folder
from farm.tuners.model import range_bench
from farm.tuners.model.tuner import TUNER, ModelEntry
from farm.tuners.protocol import Site
from farm.tuners.sources import Sources
from tests.support.models import assert_same, in_tvm

pytestmark = pytest.mark.usefixtures("inference")

HERE = Path(__file__)


def dense(rows=4):
    return nn.Linear(24, 40), (torch.randn(rows, 24),)


def convolution(batch):
    return nn.Conv2d(4, 16, 1), (torch.randn(batch, 4, 4, 4),)


@cache
def generator():
    import transformers

    sizes = {"vocab_size": 60, "n_embd": 16, "n_layer": 1, "n_head": 2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=None, eos_token_id=None)).eval()


def call(number, length):
    serving = runpy.run_path(str(HERE.parents[3] / "jobs" / "serving.py"))
    return generator(), serving["inputs_of_call"](number, generator(), 1, length)


@pytest.fixture
def site(tmp_path):
    return Site(cpu_class(1), HERE.parent, tmp_path)


def requests(function, **keys):
    return TUNER.plan(ModelEntry(model=f"{HERE.name}:{function}", **keys), Sources(HERE.parent))


def tasks_of(site, function, **keys):
    return TUNER.discover(requests(function, **keys)[-1], site)


def stock_folder(tasks, site):
    """A pulled folder in which each task's default has won. It leaves out MetaSchedule's, which would take a search."""
    tasks = [x for x in tasks if x.workload["tuner"] == TUNER.name]
    for definition in (x.workload["definition"] for x in tasks):
        definition["kernels"] = [x.workload["key"] for x in tasks if x.workload["key"] in definition["kernels"]]
    winners = list({x.workload["key"]: PulledWinner(x.workload, x.stock[0], 1.0) for x in tasks}.values())
    section = PulledSection(site.hardware, TUNER.name, TUNER.toolchain(site.hardware), winners)
    return write_folder(site.scratch / "pulled", [section]).path


def test_only_a_listed_size_gets_a_version_of_fixed_shapes(site, monkeypatch):
    monkeypatch.setenv("TVM_NUM_THREADS", "1")
    folder = stock_folder(tasks_of(site, "dense", ranges={"rows": {"from": 2, "to": 9}}, shapes={"rows": 6}), site)
    build, built = graph_compiler.build_executor, []
    monkeypatch.setattr(graph_compiler, "build_executor", lambda *x: built.append(x[0]) or build(*x))
    torch.compiler.reset()
    model = dense()[0]
    compiled = in_tvm(model, True, database=folder, strict=True)
    for rows in range(2, 10):
        assert_same(compiled, model, torch.randn(rows, 24))
    assert [bool(program.graph.symbols) for program in built] == [True, False]
    assert built[1].kernels[0].output.shape == (6, 40)


def test_listed_shapes_are_tuned_by_themselves_and_weigh_more(site):
    keys = {"ranges": {"rows": {"from": 3, "to": 70}}, "shapes": [{"rows": 30}]}
    assert requests("dense", **keys)[:-1] == requests("dense", shapes=keys["shapes"])
    *parts, whole = tasks_of(site, "dense", **keys)
    assert [x.workload["definition"]["rows"] for x in parts] == [[3, 16], [17, 64], [65, 70]]
    weights = dict(parts[1].cases[0].spec["timed"])
    assert weights.pop(30) > max(weights.values())
    assert whole.after == tuple(x.workload["key"] for x in parts)


def test_a_tiling_that_is_wrong_at_one_awkward_size_fails(site, monkeypatch):
    part, _ = tasks_of(site, "dense", ranges={"rows": {"from": 17, "to": 64}})
    candidate, bench = part.spaces[0]["candidates"][-1], TUNER.bench(TUNER.revive(part.workload, {}, site), site)
    loaded = bench.load(candidate, TUNER.build(part, candidate, site))
    loaded.check()

    def skips_a_row(built):
        return lambda rows, *buffers: built.module["main"](rows - (rows == 61), *buffers)

    monkeypatch.setattr(BuiltFunction, "main", property(skips_a_row))
    with pytest.raises(WrongResultError, match="61 rows"):
        loaded.check()


def test_a_model_that_is_wrong_at_one_end_fails(site, monkeypatch):
    build = range_bench.build_executor

    def wrong_at_the_end(*arguments):
        executor = build(*arguments)
        return lambda args: [x + (len(x) == 9) for x in executor(args)]

    monkeypatch.setattr(range_bench, "build_executor", wrong_at_the_end)
    whole = tasks_of(site, "dense", ranges={"rows": {"from": 2, "to": 9}})[-1]
    with pytest.raises(WrongResultError, match="'rows': 9"):
        TUNER.bench(whole, site).load(whole.stock[0], None).check()


def test_a_convolution_is_tuned_for_one_image(site):
    ranged = tasks_of(site, "convolution", ranges={"batch": {"from": 2, "to": 5}})[:-1]
    fixed = tasks_of(site, "convolution", shapes={"batch": 1})[:-1]
    assert [x.workload["key"] for x in ranged] == [x.workload["key"] for x in fixed] != []


@pytest.mark.slow
def test_the_graphs_of_generate_hit(site, monkeypatch):
    monkeypatch.setenv("TVM_NUM_THREADS", "1")
    ranges = {"length": {"from": 2, "to": 12}}
    tasks = [x for number in (0, 1) for x in tasks_of(site, "call", shapes={"number": number}, ranges=ranges)]
    model, folder = generator(), stock_folder(tasks, site)

    def generate(ids):
        return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=4, pad_token_id=0)

    prompts = [torch.randint(1, 60, (1, length)) for length in (3, 10)]
    expected = list(map(generate, prompts))
    torch.compiler.reset()
    monkeypatch.setattr(model, "forward", in_tvm(model.forward, database=folder, strict=True))
    torch.testing.assert_close(list(map(generate, prompts)), expected)
    with pytest.raises(MissError):
        generate(torch.randint(1, 60, (1, 13)))
