"""Tests the store's reads and writes, on SQLite and on PostgreSQL."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from farm.canonical import canonical, digest
from farm.database.outbox import Outbox, Run
from farm.database.store import open_store
from farm.database.task_results import Selection
from farm.errors import InputError
from tests.support.records import CHECK, CPU, GPU, UNCHECKED, final, revocation, task, trial, workload

OTHER_CPU = "cpu-skylake-avx2-4t"


def served(store, **selection):
    """Returns the block of each selected task's best candidate, and whether it is a winner and not provisional."""
    return [(each.best["candidate"]["BLOCK"], bool(each.winner)) for each in store.winners(Selection(**selection))]


def test_adding_is_a_union_that_keeps_what_it_does_not_know(store):
    records = [trial(1, 5.0, power_watts=3), {"id": "x", "kind": "future_kind", "says": "\0 \ud800 é"}]
    assert store.add(records + records, [workload()]) == 2
    assert store.add([*records, trial(2, 4.0)]) == 1
    assert all(record in list(store.records()) for record in records)
    assert store.records_of_kind("future_kind") == records[1:]
    outbox = Outbox(store)
    assert sum(map(len, next(outbox.batches(*outbox.pending_runs())).records.values())) == 3


def test_a_batch_with_a_bad_record_stores_nothing(store):
    with pytest.raises(InputError, match="microseconds"):
        store.add([trial(1, 5.0), trial(2, float("nan"))], [workload()])
    assert not list(store.records())
    assert not Outbox(store).pending_runs()


def test_the_newest_final_wins_even_if_an_older_one_was_faster(store):
    older, newer = final({1: 5.0}), final({2: 9.0, 1: 9.5})
    store.add([newer, trial(3, 1.0), trial(3, 1.1), trial(4), older])
    (result,) = store.winners()
    assert (result.best["candidate"], result.best["microseconds"], result.trials) == ({"BLOCK": 2}, 9.0, 2)
    assert result.winner == store.history(task()).winner()


def test_each_kind_of_revocation_withdraws_a_winner(store):
    finals = [final({1: 5.0, 2: 6.0}), final({3: 5.0}, node="bad"), final({4: 5.0})]
    store.add([trial(1, 4.0), trial(5, 7.0), trial(6, 1.0, node="bad"), *finals])
    assert served(store) == [(4, True)]
    store.add([revocation(records=[finals[2]["id"]]), revocation(node="bad", until=1.0)])
    assert served(store) == [(3, True)]
    store.add([revocation(node="bad", since=1.0)])
    assert served(store) == [(1, True)]
    bar = {"workload": task().workload, "candidate": digest({"BLOCK": 1})}
    store.add([revocation(**bar, hardware=GPU)])
    assert served(store) == [(1, True)]
    store.add([revocation(**bar)])
    assert served(store) == [(2, True)]
    store.add([trial(2)])
    assert served(store) == [(5, False)]
    assert store.winners()[0].trials == 3


def test_a_provisional_best_is_checked_if_any_is_and_never_one_found_wrong(store):
    store.add([trial(1, 1.0, check=UNCHECKED)])
    assert store.winners()[0].record["check"] == UNCHECKED
    store.add([trial(2, 2.0), trial(2), trial(3, 3.0), trial(4, name="all wrong")])
    assert served(store) == [(3, False)]
    assert store.winners()[0].record["check"] == CHECK
    assert len(store.tasks()) == 2


def test_selections(store):
    store.add(
        [final({1: 5.0}), final({2: 5.0}, hardware=GPU, campaign="gpu"), final({3: 5.0}, "conv[0]", shape={"n": 7})]
    )
    store.add([final({4: 5.0}, hardware="rocm-future", tuner="future")])
    blocks = lambda **selection: sorted(block for block, _ in served(store, **selection))  # noqa: E731
    assert blocks(hardware=["avx2"]) == blocks(hardware=[CPU]) == [1, 3]
    assert blocks(campaigns=["gpu"]) == blocks(hardware=["cuda"], workloads=["de*"]) == [2]
    assert blocks(workloads=["conv[0]"]) == blocks(workloads=[digest("conv[0]")[:8]]) == blocks(shape=["n=7"]) == [3]
    assert blocks(tuners=["future"]) == [4]


def test_seeds_come_from_older_toolchains_then_imports_then_other_classes(store):
    imported = {"check": UNCHECKED, "hardware": OTHER_CPU, "toolchain": {"compiler": "imported"}}
    store.add([final({4: 1.0}, hardware=OTHER_CPU), trial(3, 3.0, **imported), trial(2, 2.0, **imported)])
    store.add([final({1: 9.0}, toolchain={"compiler": "0.9"}), final({7: 1.0}), final({8: 1.0}, hardware=GPU)])
    store.add([trial(5, 1.0, **imported), revocation(workload=task().workload, candidate=digest({"BLOCK": 5}))])
    assert [seed["BLOCK"] for seed in store.seeds(task(), 10)] == [1, 2, 3, 4]
    assert len(store.seeds(task(), 2)) == 2


def test_related_trials_share_the_limit_and_include_each_best(store):
    store.add([], [workload(), workload("few"), workload("many"), workload("unrelated", family="other")])
    store.add(
        [trial(block, 100.0 - block, "many") for block in range(50)] + [trial(1, 5.0, "few"), trial(2, name="few")]
    )
    store.add([trial(1, 5.0), trial(1, 5.0, "unrelated"), trial(1, 5.0, "few", hardware="interpreter")])
    related = store.related("family", task(), 16)
    assert sorted(each["name"] for each in related) == ["few"] * 2 + ["many"] * 14
    blocks = {each["candidate"]["BLOCK"] for each in related if each["name"] == "many"}
    assert 49 in blocks and min(blocks) < 10


def test_large_related_trials_are_fewer_and_still_include_the_best(store):
    large = [trial(block, 100.0 - block, "large", trace="x" * 300_000) for block in range(20)]
    store.add(large, [workload(), workload("large")])
    blocks = [each["candidate"]["BLOCK"] for each in store.related("family", task(), 4000)]
    assert len(blocks) == 10 and 19 in blocks


def test_related_trials_come_from_the_nearest_shapes_as_the_family_grows(store):
    def add(name, hardware=CPU, **shape):
        store.add([trial(1, 5.0, name, hardware=hardware)], [workload(name, shape=shape)])

    def nearest(count, own="unstored", **shape):
        return {each["name"] for each in store.related("family", task(own), 8 * count, shape)}

    for size in (16, 64, 1024):
        add(f"m{size}", m=size)
    assert nearest(1, m=300) == {"m1024"} and nearest(2, m=40) == {"m16", "m64"}
    add("other class", OTHER_CPU, m=256)
    add("gpu", GPU, m=300)
    assert nearest(1, m=300) == {"other class"}
    add("m256", m=256)
    add("causal", m=512, mask="causal")
    assert nearest(1, m=300) == {"m256"} and nearest(1, m=300, mask="causal") == {"causal"}
    assert nearest(1, own="m16") == {"m64"}


def test_a_history_is_current_until_its_task_or_the_revocations_change(store):
    store.add([trial(1, 5.0), trial(2, 6.0, node="broken"), revocation(node="broken")])
    history, ours = store.history(task()), trial(3, 4.0)
    history.add([ours])
    store.add([ours, trial(1, 5.0, "other")])
    assert not store.has_changed(task(), history)
    for added in (final({1: 5.0}), revocation(records=[ours["id"]])):
        history = store.history(task())
        store.add([added])
        assert store.has_changed(task(), history)


def test_only_new_records_wait_for_mlflow(store):
    first, second, third = (trial(block, 10**20, node='nœud "7"') for block in range(3))
    store.add([second], run="one")
    assert store.add([third, second, first, third], run="two") == 2
    batch = next(Outbox(store).batches(Run("two")))
    assert batch.records == {task(): [canonical(first), canonical(third)]}


def test_writers_that_race_to_create_and_to_add_lose_and_double_nothing(database_url):
    names = [f"w{number}" for number in range(20)]
    records = [trial(block, 1.0, name) for name in names for block in range(10)]

    def add(step):
        return open_store(database_url, create=True).add(records[::step], list(map(workload, names))[::step])

    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(add, [1, -1, 2, -3])) == len(records)
    assert sorted(open_store(database_url).records(), key=lambda record: record["id"]) == records


def test_tasks_are_selected_by_shape_even_if_all_their_trials_failed(store):
    store.add([trial(1), trial(1, name="conv", shape={"n": 7})], [workload(), workload("conv", shape={"n": 7})])
    assert store.tasks(Selection(shape=["n=7"])) == [task("conv")]


def test_the_winners_of_a_workload_that_was_defined_otherwise_are_seeds(store):
    shape = {"n": 2, "m": 1}
    earlier = [
        workload(name, shape=size, family="earlier") for name, size in (("a", shape), ("b", {"m": 2}), ("c", shape))
    ]
    finals = [final({1: 1.0}, "a") | {"name": "dense"}, final({2: 1.0}, "b") | {"name": "dense"}, final({3: 1.0}, "c")]
    store.add([*finals, final({4: 1.0}, "a", hardware=GPU) | {"name": "dense"}], earlier)
    assert store.namesake_seeds(task(), workload(shape=shape), 10) == [{"BLOCK": 1}]
