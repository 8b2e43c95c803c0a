"""Tests the order of a search, its evolution, and how searchers share a task."""

import json
import math
import random
from dataclasses import replace

import pytest
import tvm_ffi

from farm.canonical import digest
from farm.compiler.schedules.design_space import DesignSpace, is_sampled
from farm.compiler.schedules.tile_prior import TilePrior
from farm.compiler.tir.build import BuiltFunction
from farm.compiler.tir.targets import target_for
from farm.compiler.tir.traces import candidate_of, replay
from farm.compiler.tir.workloads import from_definition
from farm.hardware.classes import parse_class
from farm.tuners.metaschedule.search.evolution import Evolution
from farm.tuners.metaschedule.search.searcher import TraceSearcher
from farm.tuners.metaschedule.tuner import TUNER
from farm.tuners.protocol import Knowledge
from tests.support.metaschedule import checked, cpu_site, discover, take, trial

SHAPE = {"m": 32, "n": 64, "k": 48}


@pytest.fixture
def site(tmp_path):
    return cpu_site(tmp_path)


def sampled(task, site, count, seed=0):
    """Returns `count` candidates from the task's design space, as they come back from JSON."""
    space = DesignSpace(from_definition(task.workload["definition"]), site.hardware, seed)
    evolution, schedules = Evolution(space, lambda sch: True, seed), []
    while len(schedules) < count:
        schedules += evolution.propose(count - len(schedules))
    return [json.loads(json.dumps(candidate_of(sch))) for sch in schedules]


def searcher(task, knowledge, site):
    """Returns the searcher of the task's traces alone."""
    return TraceSearcher(replace(task, stock=task.stock[:1]), knowledge, site)


def tiles_of(candidate):
    return [decision for _, decision in candidate["trace"][1] if isinstance(decision, list)]


@pytest.mark.slow
def test_a_resumed_search_spends_its_budget_on_new_code(site):
    task = discover(site, op="dense", shapes=SHAPE)
    first = take(searcher(task, Knowledge(), site), 48)
    history = [trial(task, site, candidate, 1.0 + n) for n, candidate in enumerate(first)]
    second = take(searcher(task, Knowledge(trials=history), site), 16)
    func, target = from_definition(task.workload["definition"]), target_for(site.hardware)
    assert len({tvm_ffi.structural_hash(replay(func, c, target).mod) for c in first + second}) == 64
    assert first[0] == task.stock[0] and not is_sampled(first[1]) and all(map(is_sampled, second))
    bench = TUNER.bench(task, site)
    for candidate in second[:4]:
        checked(task, site, candidate, bench)


def test_searchers_that_begin_together_split_the_expert_family(site):
    task = discover(site, op="dense", shapes={"m": 64, "n": 256, "k": 256})
    alone = take(searcher(task, Knowledge(), site), 12)
    parts = [take(searcher(task, Knowledge(seat=(seat, 3)), site), 3) for seat in range(3)]
    assert [part[0] for part in parts] == alone[:3]
    ranks = {alone.index(candidate) for part in parts for candidate in part}
    assert len(ranks) >= 7  # two ranks may give one trace, which the driver drops
    assert all(map(is_sampled, take(searcher(task, Knowledge(seat=(3, 3)), site), 2)))
    assert task.most_searchers > 1 == discover(site, op="dense", shapes={"m": 4, "n": 4, "k": 4}).most_searchers


def test_a_tiny_space_ends_and_stays_ended(site):
    task = discover(site, op="dense", shapes={"m": 1, "n": 1, "k": 1})
    candidates = take(TUNER.searcher(task, Knowledge(), site), 50)
    assert 1 <= len(candidates) <= 4
    history = [trial(task, site, candidate) for candidate in candidates]
    assert take(TUNER.searcher(task, Knowledge(trials=history), site), 50) == []


def test_valid_seeds_follow_the_default(site):
    task = discover(site, op="dense", shapes=SHAPE)
    (seed,) = sampled(task, site, 1)
    stale = {"trace": [[["GetSBlock", [], ["renamed", "main"], ["b0"]]], []]}
    seeds = [stale, {"trace": [[], [[7, 1]]]}, {"trace": 3}, task.stock[0], seed, seed]
    proposed = take(searcher(task, Knowledge(seeds=seeds), site), 3)
    assert proposed[:2] == [task.stock[0], seed] and not is_sampled(proposed[2])


def test_the_best_of_a_related_shape_is_refitted(site):
    task, other = (discover(site, op="dense", shapes=SHAPE | {"m": m}) for m in (64, 32))
    assert task.workload["family"] == other.workload["family"]
    slow, fast = sampled(other, site, 2, seed=5)
    related = [trial(other, site, slow, 9.0), trial(other, site, fast, 1.0)]
    refitted = next(filter(is_sampled, take(searcher(task, Knowledge(related=related), site), 17)))
    assert [tile[1:] for tile in tiles_of(refitted)] == [tile[1:] for tile in tiles_of(fast)]
    checked(task, site, refitted)


def test_evolution_learns_from_results(site):
    task = discover(site, op="dense", shapes={"m": 64, "n": 256, "k": 256})
    space = DesignSpace(from_definition(task.workload["definition"]), site.hardware, 0)
    evolution, rounds = Evolution(space, lambda sch: True, 0), []
    for _ in range(8):
        batch = evolution.propose(8)
        # An invented machine, which wants the reduction's inner loop to be 32 long.
        rounds.append([1 + abs(math.log2(tiles_of(candidate_of(sch))[2][1] / 32)) for sch in batch])
        evolution.learn(list(zip(batch, rounds[-1], strict=True)))
    early, late = ([cost for costs in part for cost in costs] for part in (rounds[:1], rounds[-3:]))
    assert sum(late) / len(late) < 0.75 * sum(early) / len(early)


def test_drawn_tiles_fit_the_registers():
    prior, generator = TilePrior(parse_class("cpu-znver3-avx2-2t")), random.Random(0)
    for _ in range(20):
        tiles = prior.draw({"i": [128, 1, 1, 1], "j": [3072, 1, 1, 1], "k": [769, 1]}, generator)
        assert [math.prod(tile) for tile in tiles.values()] == [128, 3072, 769]
        assert tiles["j"][-1] % 8 == 0 and 32 <= tiles["i"][-1] * tiles["j"][-1] <= 128


@pytest.mark.slow
def test_sampled_tensor_core_candidates_lower_without_a_gpu(site):
    site = replace(site, hardware=parse_class("cuda-h100-sm90"))
    task = discover(site, op="dense", shapes={"m": 512, "n": 512, "k": 256}, dtype="float16", bias=True)
    candidates = sampled(task, site, 4)
    assert len(set(map(digest, candidates))) == 4
    for candidate in candidates:
        built = BuiltFunction.from_trace(
            from_definition(task.workload["definition"]), candidate, target_for(site.hardware)
        )
        assert "wmma::mma_sync" in built.module.imports[0].inspect_source()
