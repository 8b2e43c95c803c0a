"""Tests how launches find their pulled winners, and what happens on a miss."""

import pytest

from farm import MissError
from farm.hardware.classes import cuda_class
from farm.runtime.folder import PulledSection, PulledWinner, write_folder
from tests.support.triton.worker import worker


def bump_folder(path, blocks, **entry):
    """Writes a folder of winners from `blocks`, which maps each size to its BLOCK."""
    tasks = worker().discover("tricky.py:run_bump", shapes=[{"n": n} for n in blocks], **entry)
    choices = [(task, task.stock[0] | {"BLOCK": block}) for task, block in zip(tasks, blocks.values(), strict=True)]
    return worker().pull(path / "winners", choices)


def test_own_and_widened_winners_launch_with_no_benchmark(tmp_path):
    folder = bump_folder(tmp_path, {100: 32, 200: 128})
    (runs, benchmarks), misses = worker().serve(folder, "programs.py:bump", 100, 200, 100)
    assert runs == [(True, 32), (True, 128), (True, 32)]
    assert (benchmarks, misses) == (0, [])


def test_a_miss_autotunes_and_is_reported_once(tmp_path):
    (runs, benchmarks), misses = worker().serve(bump_folder(tmp_path, {100: 32}), "programs.py:bump", 90, 90)
    assert (runs, benchmarks) == ([(True, 16)] * 2, 2)
    assert len(misses) == 1
    assert "N=90" in misses[0] and "other arguments" in misses[0]


def test_a_kernel_that_keeps_missing_warns_three_times(tmp_path):
    _, misses = worker().serve(bump_folder(tmp_path, {100: 32}), "programs.py:bump", *range(40, 46))
    assert ["Further misses" in miss for miss in misses] == [False, False, True]


def test_a_miss_follows_the_programs_edits_of_its_autotuner(tmp_path):
    blocks, _ = worker().serve(bump_folder(tmp_path, {100: 32}), "programs.py:bump_on_an_edited_cache", 90)
    assert blocks == [16, 16, 32, 16]


def test_a_librarys_patch_of_the_autotuner_sees_every_launch(tmp_path):
    calls, _ = worker().serve(bump_folder(tmp_path, {100: 32}), "programs.py:bump_under_a_patch", 100, 100, 90, 90)
    assert calls == 4


def test_the_nearest_winner_must_pass_the_kernels_pruning(tmp_path):
    folder = bump_folder(tmp_path, {40: 32, 130: 128, 1000: 512})
    (runs, benchmarks), misses = worker().serve(folder, "programs.py:bump", 200, 120, 700, on_miss="nearest")
    assert (runs, benchmarks, len(misses)) == ([(True, 128), (True, 32), (True, 512)], 0, 3)


def test_a_miss_can_be_an_error(tmp_path):
    with pytest.raises(MissError, match="N=90"):
        worker().serve(bump_folder(tmp_path, {100: 32}), "programs.py:bump", 90, on_miss="error")


def test_a_bucket_serves_all_of_its_sizes(tmp_path):
    folder = bump_folder(tmp_path, {100: 64}, buckets={"N": "pow2"})
    (runs, _), misses = worker().serve(folder, "programs.py:bump", 65, 128, 129)
    assert runs == [(True, 64), (True, 64), (True, 16)]
    assert len(misses) == 1


def test_another_class_is_never_served(tmp_path):
    (task,) = worker().discover("tricky.py:run_bump", shapes=[{"n": 100}])
    winners = [PulledWinner(task.workload, task.stock[1], 1.0)]
    write_folder(tmp_path / "winners", [PulledSection(cuda_class("NVIDIA H100", (9, 0)), "triton", {}, winners)])
    (runs, _), misses = worker().serve(tmp_path / "winners", "programs.py:bump", 100)
    assert runs == [(True, 16)]
    assert "cuda-h100-sm90" in misses[0]


def test_the_first_and_second_calls_give_what_stock_autotuning_gives(tmp_path):
    (task,) = worker().discover("tricky.py:run_total", shapes=[{"kernel": "atomic"}])
    folder = worker().pull(tmp_path / "winners", [(task, task.stock[1])])
    assert worker().serve(folder, "programs.py:accumulate_twice", True)[0] == ([100, 200], True)
    assert worker().serve(folder, "programs.py:accumulate_twice", False)[0] == ([100, 200], False)


def test_a_winners_pre_hook_runs(tmp_path):
    (task,) = worker().discover("tricky.py:run_total", shapes=[{"kernel": "hooked"}])
    folder = worker().pull(tmp_path / "winners", [(task, task.stock[1] | {"BLOCK": 16})])
    assert worker().serve(folder, "programs.py:hooked_total") == (100, [])


def test_plain_kernels_get_their_launch_options(tmp_path):
    (task,) = worker().discover("tricky.py:run_plain", jit=True)
    folder = worker().pull(tmp_path / "winners", [(task, {"num_warps": 16, "num_stages": 1})])
    assert worker().serve(folder, "programs.py:plain_options") == ([16], [])


def test_a_subclass_with_its_own_tuning_loop_is_served(tmp_path):
    (task,) = worker().discover("programs.py:run_own_loop")
    folder = worker().pull(tmp_path / "winners", [(task, task.stock[2])])
    assert worker().serve(folder, "programs.py:own_loop_choice") == ((2, 0), [])


def test_a_launch_that_breaks_torch_compiles_graph_is_served(tmp_path):
    _, task = worker().discover("tricky.py:run_pipeline", shapes=[{"kernel": "honest"}])
    folder = worker().pull(tmp_path / "winners", [(task, task.stock[2])])
    assert worker().serve(folder, "programs.py:compiled_square") == (([3], 1, 0), [])


def test_a_winner_is_not_used_for_other_constexprs(tmp_path):
    counts, misses = worker().serve(bump_folder(tmp_path, {100: 32}), "programs.py:bump_both_ways")
    assert counts == [0, 2]
    assert "NEGATE=True" in misses[0]


def test_dtypes_inside_descriptors_and_tuples_tell_tasks_apart(tmp_path):
    (task,) = worker().discover("programs.py:run_described")
    folder = worker().pull(tmp_path / "winners", [(task, task.stock[1])])
    _, (source, target) = worker().serve(folder, "programs.py:described_three_ways")
    assert "source=['torch.float16']" in source and "targets=['torch.float16']" in target
