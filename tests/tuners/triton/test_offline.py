"""Tests compiling and tracing for an absent H100. Tasks come from the interpreter, whose keys are the same."""

from dataclasses import replace

import pytest

from farm.hardware.classes import cuda_class
from farm.runtime.folder import PulledFolder, write_folder
from tests.support.triton.worker import HERE, JOBS, worker

pytestmark = pytest.mark.slow

H100 = cuda_class("NVIDIA H100 80GB HBM3", (9, 0))
TILE = {"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 64, "GROUP_M": 8, "num_warps": 4, "num_ctas": 1, "num_stages": 3}


def test_one_binary_serves_the_shapes_that_share_it_and_the_real_launch(tmp_path):
    tasks = worker().discover("kernels.py:run_matmul", JOBS, shapes=[{"m": m, "n": 64, "k": 128} for m in (64, 128)])
    assert worker(H100).run("offline.py:compiles", tasks, TILE, H100, JOBS, tmp_path) == [("ok", [False]), ("ok", [])]
    assert worker(H100).run("offline.py:real_arguments_hit_the_cache", TILE, H100, JOBS, tmp_path) == [True]
    assert (
        worker(H100).run("offline.py:compiles", tasks[:1], TILE, H100, JOBS, tmp_path, 1024)[0][0] == "out_of_resources"
    )
    assert (
        worker(H100).run("offline.py:compiles", tasks[:1], TILE | {"BLOCK_M": 48}, H100, JOBS, tmp_path)[0][0]
        == "build_error"
    )


def test_clusters_are_tried_only_where_the_gpu_has_them_and_no_input_is_overwritten(tmp_path):
    cases = [(H100, False), (H100, True), (cuda_class("NVIDIA A100", (8, 0)), False)]
    found = [worker(H100).run("offline.py:cluster_sizes", *case) for case in cases]
    assert found == [([2], True), (None, False), (None, True)]
    tasks = worker().discover("kernels.py:run_matmul", JOBS, shapes=[{"m": 128, "n": 128, "k": 128}])
    clustered = TILE | {"BLOCK_M": 128, "num_ctas": 2}
    assert worker(H100).run("offline.py:compiles", tasks, clustered, H100, JOBS, tmp_path) == [("ok", [False])]


def test_a_host_side_config_compiles_on_meta_tensors(tmp_path):
    tasks = worker().discover("tricky.py:run_hosted", space={"MODE": [0], "BLOCK_SIZE_M": [32]})
    ((outcome, hits),) = worker(H100).run(
        "offline.py:compiles", tasks, {"MODE": 0, "BLOCK_SIZE_M": 32}, H100, HERE, tmp_path
    )
    assert (outcome, hits) == ("ok", [False, False])


@pytest.mark.parametrize(
    ("shape", "block", "result"),
    [({}, 32, ("ok", [False])), ({}, 256, ("build_error", [])), ({"reads_data": True}, 32, ("ok", []))],
)
def test_a_builder_compiles_inside_a_custom_operator_and_reports_its_error(tmp_path, shape, block, result):
    tasks = worker().discover("operators.py:run_hosted", shapes=[shape], space={"BLOCK": [block]})
    assert worker(H100).run("offline.py:compiles", tasks, {"BLOCK": block}, H100, HERE, tmp_path) == [result]


def test_a_builder_takes_the_path_that_host_code_takes_on_a_gpu(tmp_path):
    tasks = worker().discover("operators.py:run_for_gpu_alone", space={"BLOCK": [256]})  # which does not compile
    assert worker(H100).run("offline.py:compiles", tasks, {"BLOCK": 256}, H100, HERE, tmp_path) == [("build_error", [])]


def square_folder(path, block, released=False, **options):
    """Writes a folder whose winner is MODE 1 with this block. The best listed config is MODE 2, with a block of 64."""
    _, task = worker().discover("tricky.py:run_pipeline", shapes=[{"kernel": "honest"}])
    return worker(H100).pull(path, [(task, task.stock[2] | {"BLOCK": block} | options, task.stock[3])], released)


def traced(folder, *arguments):
    return worker(H100).serve(folder, "offline.py:traced_configs", H100, *arguments)


@pytest.mark.parametrize("options", [{"num_ctas": 2}, {"maxnreg": 64}])
def test_torch_compile_gets_no_winner_whose_options_it_would_drop(tmp_path, options):
    configs, (warning,) = traced(square_folder(tmp_path / "winners", 128, **options), "square", False, (100, 1))
    assert configs == [[(2, 64)]] and "would drop" in warning


def test_torch_compile_gets_a_widened_winner_only_where_it_was_checked(tmp_path):
    folder = square_folder(tmp_path / "winners", 128)
    assert traced(folder, "square", False, (100, 1)) == ([[(1, 128)]], [])
    assert traced(folder, "square", True, (100, 1)) == ([[(2, 64)]], [])
    configs, (miss,) = traced(folder, "square", False, (100, 2))
    assert configs == [[(2, 64)]] and "not checked on a launch like this one" in miss
    assert traced(square_folder(tmp_path / "released", 128, True), "square", False, (100, 1))[0] == [[(2, 64)]]


def test_torch_compile_does_not_get_a_winner_that_changes_a_constant(tmp_path):
    (task,) = worker().discover("offline.py:run_moded_square", constants="auto")
    winner = task.stock[0] | {"BLOCK": 32, "grid[0]": "N/BLOCK"}
    folder = worker(H100).pull(tmp_path / "winners", [(task, winner, task.stock[1])])
    configs, (miss,) = traced(folder, "moded_square", False, (100, 1))
    assert configs == [[(1, None)]] and "changes a constant" in miss


def test_a_builder_compiles_the_changed_constant(tmp_path):
    tasks = worker().discover("fixed.py:run_scale", constants="auto")
    candidates = ({"num_warps": 4, "BLOCK": block, "grid[0]": "n/BLOCK"} for block in (32, 48))
    results = [worker(H100).run("offline.py:compiles", tasks, each, H100, HERE, tmp_path)[0] for each in candidates]
    assert results == [("ok", [False]), ("build_error", [])]


def test_changes_of_the_code_reach_the_compiler_through_callees_and_leave_the_kernel_alone():
    changes = {"loops.stages": 3, "loops.unroll": 2, "grid.order": "1 2 -0", "maxnreg": 64}
    changed, stock = (worker(H100).run("offline.py:compiled_code", H100, each) for each in (changes, {}))
    assert (changed[0], changed[2], stock[0], stock[2]) == ("prefix_sums", 64, "prefix_sums", None)
    assert ["tt.num_stages = 3" in ir for ir in (changed[1], stock[1])] == [True, False]
    assert ["get_num_programs z" in ir for ir in (changed[1], stock[1])] == [True, False]
    assert changed[1].count("tt.load") > stock[1].count("tt.load")


def test_a_program_that_keeps_a_binary_gets_the_one_for_its_own_constants():
    candidate = {"num_warps": 4, "num_stages": 3, "BLOCK": 64, "grid[0]": "n/BLOCK"}
    assert worker(H100).run("offline.py:kept_binaries", H100, candidate) == ([64], [16, 16])


def test_a_check_on_an_accepted_class_does_not_count(tmp_path):
    (section,) = PulledFolder(square_folder(tmp_path / "h100", 128)).sections()
    a100 = cuda_class("NVIDIA A100", (8, 0))
    folder = write_folder(tmp_path / "a100", [replace(section, hardware=a100)], accepted=[a100]).path
    assert traced(folder, "square", False, (100, 1))[0] == [[(2, 64)]]


def test_torch_compile_does_not_get_a_winner_that_cannot_launch(tmp_path):
    folder = square_folder(tmp_path / "winners", 128)
    configs, (miss,) = worker(H100).serve(folder, "offline.py:traced_on_a_small_device", H100, 128)
    assert configs == [[(2, 64)]] and "shared memory" in miss


def test_a_dynamic_graph_keeps_its_winner_only_where_pruning_admits_it(tmp_path):
    (task,) = worker().discover("offline.py:run_pruned_square")
    folder = worker(H100).pull(tmp_path / "winners", [(task, task.stock[1])])
    assert traced(folder, "pruned_square", True, (100, 1), (200, 1))[0] == [[(1, 128)], [(0, 256), (1, 256)]]


def test_a_new_pull_or_a_revocation_gets_through_the_caches_of_torch_compile(tmp_path):
    first, second = (square_folder(tmp_path / str(block), block) for block in (128, 256))
    folders = [first, first, second, worker(H100).pull(tmp_path / "revoked", [])]
    configs, _ = worker(H100).serve(first, "offline.py:traced_across_pulls", H100, folders)
    assert configs == [[(1, 128)], [(1, 256)], [(3, 64), (0, 64), (1, 64), (2, 64)]]
    (keys, in_operator), _ = worker(H100).serve(first, "offline.py:operator_under_each", H100, folders)
    assert [keys.index(key) for key in keys] == [0, 0, 2, 3]
    assert in_operator == [configs[0], *configs]


def test_a_widened_tile_that_cannot_fit_the_registers_is_not_compiled(tmp_path):
    tasks = worker().discover("kernels.py:run_matmul", JOBS, shapes=[{"m": 64, "n": 64, "k": 128}], space="auto")
    huge = TILE | {"BLOCK_M": 256, "BLOCK_N": 256, "BLOCK_K": 16, "num_warps": 2}
    outcomes = [
        worker(H100).run("offline.py:compiles", tasks, tile, H100, JOBS, tmp_path)[0][0] for tile in (huge, TILE)
    ]
    assert outcomes == ["out_of_resources", "ok"]
