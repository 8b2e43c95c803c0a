"""Tests compiling and tracing for an absent H100. Tasks come from the interpreter, whose keys are the same."""

import pytest

from farm.hardware.classes import cuda_class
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


def test_a_host_side_config_compiles_on_meta_tensors(tmp_path):
    tasks = worker().discover("tricky.py:run_hosted", space={"MODE": [0], "BLOCK_SIZE_M": [32]})
    ((outcome, hits),) = worker(H100).run(
        "offline.py:compiles", tasks, {"MODE": 0, "BLOCK_SIZE_M": 32}, H100, HERE, tmp_path
    )
    assert (outcome, hits) == ("ok", [False, False])


def test_winners_reach_torch_compile(tmp_path):
    _, task = worker().discover("tricky.py:run_pipeline", shapes=[{"kernel": "honest"}])
    folder = worker(H100).pull(tmp_path / "winners", [(task, task.stock[2] | {"BLOCK": 128})])
    assert worker(H100).serve(folder, "offline.py:traced_configs", H100, False) == ([(0, 128)], [])
    best_stock = task.stock[0]["MODE"], task.stock[0]["BLOCK"]
    assert worker(H100).serve(folder, "offline.py:traced_configs", H100, True) == ([best_stock], [])


def test_a_widened_tile_that_cannot_fit_the_registers_is_not_compiled(tmp_path):
    tasks = worker().discover("kernels.py:run_matmul", JOBS, shapes=[{"m": 64, "n": 64, "k": 128}], space="auto")
    huge = TILE | {"BLOCK_M": 256, "BLOCK_N": 256, "BLOCK_K": 16, "num_warps": 2}
    outcomes = [
        worker(H100).run("offline.py:compiles", tasks, tile, H100, JOBS, tmp_path)[0][0] for tile in (huge, TILE)
    ]
    assert outcomes == ["out_of_resources", "ok"]
