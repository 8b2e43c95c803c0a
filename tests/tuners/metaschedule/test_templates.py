"""Tests how templates compete with traces in one task, and how their winners are pulled and served."""

import json
from dataclasses import replace

import torch

import farm
from farm.canonical import digest
from farm.records.types import is_template
from farm.results.exporting import export_sections
from farm.runtime.folder import PulledFolder, PulledSection, PulledWinner, write_folder
from farm.tuners.metaschedule.search.templates import TemplateSearcher
from farm.tuners.metaschedule.tuner import TUNER
from farm.tuners.protocol import Knowledge
from tests.support.metaschedule import cpu_site, discover, take, trial

DENSE = {"op": "dense", "shapes": {"m": 40, "n": 48, "k": 64}, "dtype": "bfloat16", "bias": True}
GRID = [
    {"template": "product", "a": a, "b": b, "c": c, "d": d}
    for a in range(3)
    for b in range(3)
    for c in range(3)
    for d in range(3)
]


def result(candidate, microseconds):
    return {"candidate": candidate, "outcome": "ok", "microseconds": microseconds, "workload": "other"}


def test_the_search_follows_the_best_candidate_and_then_ends():
    searcher, tried = TemplateSearcher(GRID, Knowledge()), []
    while batch := searcher.propose(2):
        tried += batch
        searcher.observe([result(x, 100 - sum(x[name] for name in "abcd")) for x in batch])
    assert batch is None
    assert tried[0] == GRID[0] and GRID[-1] in tried[:30]
    assert len(set(map(digest, tried))) == len(tried) < len(GRID)


def test_searchers_share_the_candidates_and_start_near_a_related_winner():
    related = [result(GRID[-1] | {"d": 9}, 1)]
    first, second = (TemplateSearcher(GRID, Knowledge(related=related, seat=(n, 2))).propose(99) for n in (0, 1))
    assert first[0] == GRID[0] and all(first[1][name] == 2 for name in "abc")
    assert not set(map(digest, first)) & set(map(digest, second))


def test_the_faster_kind_gets_most_trials_and_the_other_still_gets_some(tmp_path):
    site = cpu_site(tmp_path)
    task = discover(site, **DENSE)
    trace, template = task.stock
    assert set(map(digest, take(TUNER.searcher(task, Knowledge(), site), 2))) == {digest(trace), digest(template)}
    for times, templates in (((9, 1), 11), ((1, 9), 1)):
        trials = [trial(task, site, x, time) for x, time in zip(task.stock, times, strict=True)]
        assert sum(map(is_template, take(TUNER.searcher(task, Knowledge(trials), site), 12))) == templates


def test_a_template_that_has_won_is_loaded_and_plain_tvm_gets_the_best_trace(tmp_path):
    site = cpu_site(tmp_path)
    task = discover(site, **DENSE)
    trace, template = task.stock
    winner = PulledWinner(task.workload, template, 1.0, exported=(trace, 2.0))
    section = PulledSection(site.hardware, TUNER.name, TUNER.toolchain(site.hardware), [winner])
    sections, files = export_sections([section], [])
    folder = write_folder(tmp_path / "pulled", sections, files=files).path
    assert PulledFolder(folder).sections()[0].winners[0].exported == (trace, 2.0)
    (records,) = folder.glob("*/metaschedule/database_tuning_record.json")
    assert json.loads(records.read_text())[1][:2] == [trace["trace"], [2e-6]]
    x, weight, bias = (torch.randn(shape).bfloat16() for shape in ((40, 64), (48, 64), (48,)))
    expected = torch.nn.functional.linear(x.float(), weight.float(), bias.float()).bfloat16()
    torch.testing.assert_close(farm.load(folder, "dense")(x, weight, bias), expected)
    assert not any(export_sections([replace(section, winners=[replace(winner, exported=None)])], [])[1].values())
