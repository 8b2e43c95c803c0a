"""Tests that a config runs only where it is listed or checked, and only where it can launch."""

import pytest

from farm.hardware.classes import parse_class
from farm.hardware.gpus import visible_gpus
from tests.support.triton.worker import JOBS, worker

H100 = parse_class("cuda-h100-80gb-hbm3-sm90")


def folder(path, function, shape, block, listed=1, released=False, name="winners", **entry):
    """Writes a folder in which `block` has won, and the own config at index `listed` is the best listed one."""
    (task,) = worker().discover(f"widened.py:{function}", shapes=[shape], **entry)
    return worker().pull(path / name, [(task, task.stock[0] | {"BLOCK": block}, task.stock[listed])], released)


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize(
    ("launch", "block"),
    [
        ((32, 32, 1, "empty"), 8),
        ((40, 40, 1, "empty"), 8),
        ((36, 36, 1, "empty"), 4),
        ((36, 36, 1, "zeros"), 4),  # both configs give zeros on these contents
        ((36, 36, 1, "answer"), 4),  # the output already holds what the winner leaves unwritten
        ((32, 28, 1, "empty"), 4),  # only the grid differs from the tuned launch
        ((32, 32, 2, "empty"), 4),
    ],
)
def test_a_widened_winner_runs_only_where_it_is_right(tmp_path, launch, block, released):
    winners = folder(tmp_path, "run_doubled", {}, 8, released=released)
    runs, misses = worker().serve(winners, "widened.py:doubling", launch, (32, 32, 1, "empty"), (*launch[:3], "empty"))
    assert runs == [(True, block), (True, 8), (True, block)]
    assert ["passed over" in miss for miss in misses] == [True] * (block == 4)


def test_a_launch_is_checked_once_unless_tuning_has_checked_it(tmp_path):
    winners = folder(tmp_path, "run_doubled", {}, 8)
    assert worker().serve(winners, "widened.py:checks_made", [0, 0])[0] == ([8, 8], 2)
    assert worker().serve(winners, "widened.py:checks_made", [1, 1])[0] == ([8, 8], 2 + 6)


def test_a_scalar_that_keeps_changing_stops_being_checked(tmp_path):
    winners = folder(tmp_path, "run_doubled", {}, 8)
    (blocks, launches), _ = worker().serve(winners, "widened.py:checks_made_with_a_limit", [1, 2, 3, 0, 1], 2)
    assert (blocks, launches) == ([8, 8, 4, 8, 8], 5 + 2 * 6)


@pytest.mark.parametrize("entry", [{"buckets": {"N": [128]}}, {}])
def test_a_buckets_or_the_nearest_winner_is_checked_on_other_sizes(tmp_path, entry):
    winners = folder(tmp_path, "run_row_sum", {"n": 20}, 32, **entry)
    launches = (20,), (30,), (100, 10), (100,)  # the first launch of 100 has only zeros where the winner is blind
    runs, _ = worker().serve(winners, "widened.py:row_sums", *launches, on_miss="nearest")
    assert runs == [(20, 32), (30, 32), (10, 128), (100, 128)]


def test_another_order_of_summation_passes_the_check(tmp_path):
    shape, buckets = {"m": 16, "n": 32, "k": 64}, {"K": [256]}
    (task,) = worker().discover("kernels.py:run_matmul", JOBS, shapes=[shape], buckets=buckets)
    winners = worker().pull(tmp_path / "winners", [(task, task.stock[-1] | {"BLOCK_K": 16})])
    assert worker().serve(winners, "kernels.py:run_matmul", "cpu", 16, 32, 200, root=JOBS)[1] == []


def test_integers_alone_are_not_trusted_to_show_a_fault(tmp_path):
    winners = folder(tmp_path, "run_row_sum", {"n": 20, "dtype": "int32"}, 32, buckets={"N": [128]})
    runs, _ = worker().serve(winners, "widened.py:row_sums", (20, 20, "int32"), (99, 9, "int32"), (99, 99, "int32"))
    assert runs == [(20, 32), (9, 128), (99, 128)]


def test_a_winner_that_would_overrun_is_passed_over(tmp_path):
    block, (miss,) = worker().serve(folder(tmp_path, "run_copy", {"n": 64}, 32), "widened.py:copied_block", 48)
    assert block == 16 and "past the end of y" in miss


@pytest.mark.parametrize(
    ("winner", "sizes", "too_large", "runs"),
    [
        (64, [40, 48, 40], [64], [(40, 64), (88, 32), (128, 64)]),
        (128, [40, 48], [128], [(40, 128), (88, 32)]),
        (64, [48, 40], [32, 64], [(48, 16), (88, 64)]),
        (64, [40, 48, 48], [32, 64], [(40, 64), (88, 16), (136, 16)]),  # tuning again must not reset the total
    ],
)
def test_a_winner_that_cannot_launch_gives_way(tmp_path, winner, sizes, too_large, runs):
    winners = folder(tmp_path, "run_count", {"n": 40}, winner)
    found, (miss,) = worker().serve(winners, "widened.py:counts_on_a_small_device", sizes, too_large)
    assert found == runs and "shared memory" in miss


def test_a_withdrawn_winner_does_not_live_on_in_the_autotuners_cache(tmp_path):
    first, second = folder(tmp_path, "run_count", {"n": 40}, 64, listed=2), worker().pull(tmp_path / "second", [])
    assert worker().serve(first, "widened.py:counts_across_pulls", second)[0] == [(40, 64), (80, 16)]


def test_a_lone_unpruned_config_is_reset_only_if_triton_would(tmp_path):
    (stock, served), misses = worker().serve(folder(tmp_path, "run_count", {"n": 1}, 16, 0), "widened.py:lone_survivor")
    assert stock == served and not misses


def test_a_kernel_that_cannot_be_served_is_left_to_triton(tmp_path):
    winners = folder(tmp_path, "run_count", {"n": 40}, 64)
    (total, (warning,)), _ = worker().serve(winners, "widened.py:count_when_triton_has_changed")
    assert total == 40 and "as it would without farm: AttributeError: moved" in warning


@pytest.mark.gpu
def test_on_a_gpu_a_bucket_is_checked_and_shared_memory_is_a_limit(tmp_path):
    gpu = worker(visible_gpus()[0].hardware)
    (task,) = gpu.discover("predicted.py:run_gram", shapes=[{"n": 1024}], buckets={"N": [8192]})
    for change, stages in [({"BLOCK": 64, "num_stages": 2}, 2), ({"BLOCK": 256, "num_stages": 8}, 3)]:
        winners = gpu.pull(tmp_path / "winners", [(task, task.stock[0] | change)])
        for n in (1024, 4096):
            assert gpu.serve(winners, "predicted.py:gram_stages", winners, n)[0] == (True, stages)


@pytest.mark.parametrize(("changes", "rows", "programs"), [({}, 4, 9), ({"BM": 2, "grid[0]": "m/BM"}, 2, 18)])
def test_a_plain_kernels_later_launches_go_straight_to_the_same_binary(changes, rows, programs):
    launches, counts = worker(H100).run("recorded.py:repeated", H100, {"num_warps": 2, "num_stages": 3} | changes)
    assert launches == [(2, (programs, 1, 1), [f"tensor {n}", f"tensor {n + 1}", 12, 20, rows, 8]) for n in (0, 2, 4)]
    assert counts == [0, 1]


@pytest.mark.parametrize(("is_object", "look_ups"), [(False, 0), (True, 3)])
def test_only_launches_of_scalars_and_tensors_skip_the_look_up_of_their_task(tmp_path, is_object, look_ups):
    served = worker(H100).run("recorded.py:served_binaries", H100, tmp_path / "winners", is_object)
    assert served == ([(8, 0), (8, 1), (8, 0), (8, 1), (8, 0)], [], look_ups)
