"""Tests the config files that are written for vLLM and torchao."""

import json

import pytest

from farm.errors import InputError
from farm.hardware.classes import INTERPRETER, cuda_class
from farm.tuners.triton.entry import Export
from farm.tuners.triton.exports import export_targets
from farm.tuners.triton.tuner import TUNER
from tests.support.triton.worker import worker

CONFIG = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 1, "num_warps": 4}


def layer(hidden, tokens, **export):
    """Returns the winners of one MoE layer, one for each number of tokens."""
    shapes = [{"experts": 8, "hidden": hidden, "tokens": size} for size in tokens]
    targets = export_targets(Export(format="vllm", E="experts", N=512, M="tokens", **export), shapes)
    return [
        ({"key": str(shape), "name": "moe", "shape": shape, "definition": {"export": target}}, CONFIG, 1.0)
        for shape, target in zip(shapes, targets, strict=True)
    ]


@pytest.mark.parametrize(
    ("device", "export", "name"),
    [
        ("NVIDIA H100 80GB HBM3", {"dtype": "bfloat16"}, "NVIDIA_H100_80GB_HBM3"),
        ("NVIDIA H200 NVL", {}, "NVIDIA_H200"),
        ("NVIDIA A100-SXM4-80GB", {}, "NVIDIA_A100-SXM4-80GB"),
        ("NVIDIA GeForce RTX 4090", {}, "NVIDIA_GeForce_RTX_4090"),
        ("NVIDIA L4", {"dtype": "fp8_w8a8", "block_shape": [128, 64]}, "NVIDIA_L4,dtype=fp8_w8a8,block_shape=[128,64]"),
    ],
)
def test_vllm_files(tmp_path, device, export, name):
    TUNER.export_as("vllm", layer(64, [16, 2], **export), cuda_class(device, (9, 0)), {"triton": "3.6.0"}, tmp_path)
    body = json.loads((tmp_path / f"E=8,N=512,device_name={name}.json").read_text())
    assert list(body.items()) == [("triton_version", "3.6.0"), ("2", CONFIG), ("16", CONFIG)]


@pytest.mark.parametrize("change", [{"BLOCK_SIZE_K": 16}, {"num_stages": 7}, {"SPLIT_K": 4}, {"MODE": 1}])
@pytest.mark.parametrize("listed_sizes", [[], [2, 64]])
def test_vllm_runs_a_config_that_it_does_not_list_only_on_the_checked_sizes(tmp_path, change, listed_sizes):
    widened = [(workload, CONFIG | change, 1.0) for workload, _, _ in layer(64, [1, 16, 17, 128])]
    TUNER.export_as("vllm", widened + layer(64, listed_sizes), INTERPRETER, {"triton": "3.6.0"}, tmp_path)
    (file,) = tmp_path.iterdir()
    table = {int(size): config for size, config in json.loads(file.read_text()).items() if size != "triton_version"}
    chosen = {size: table[min(table, key=lambda key: abs(key - size))] for size in range(1, 300)}
    assert [size for size, config in chosen.items() if config == CONFIG | change] == [1, 16, 17, 128]
    default = {"BLOCK_SIZE_M": 64, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 32, "GROUP_SIZE_M": 8}
    assert chosen[15] == chosen[299] == (CONFIG if listed_sizes else default)


def test_two_layers_with_one_file_name_collide(tmp_path):
    with pytest.raises(InputError, match="collide"):
        TUNER.export_as("vllm", layer(64, [1]) + layer(128, [2]), INTERPRETER, {"triton": "3.6.0"}, tmp_path)
    with pytest.raises(InputError, match="collide"):
        export_targets(Export(format="vllm", E=8, N=512, M="m"), [{"m": 1, "routing": kind} for kind in "ab"])


def test_torchao_gets_a_table_keyed_by_layouts(tmp_path):
    space = {"BLOCK_M": [16], "BLOCK_N": [32], "BLOCK_K": [64], "GROUP_M": [8], "num_warps": [2]}
    (task,) = worker().discover("programs.py:run_int_matmul", space=space, export={"format": "torchao"})
    winners = [(task.workload, {name: values[0] for name, values in space.items()}, 1500.0)]
    worker().call(TUNER.export_as, "torchao", winners, INTERPRETER, {}, tmp_path)
    kwargs, warps, milliseconds = worker().run("programs.py:torchao_choice", tmp_path / "data.pkl")
    assert (kwargs, warps, milliseconds) == ({"BLOCK_M": 16, "BLOCK_N": 32, "BLOCK_K": 64, "GROUP_M": 8}, 2, 1.5)
