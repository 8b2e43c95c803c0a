"""Tests how `op:` and `tir:` entries become requests."""

import subprocess
import sys

import pytest

from farm.errors import InputError
from tests.support.metaschedule import CONV, plan

DENSE = {"m": 2, "n": 3, "k": 4}


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"op": "dens", "shapes": DENSE}, "did you mean 'dense'"),
        ({"op": "dense", "shapes": {"m": 2, "j": 3, "k": 4}}, "unknown key 'j', n is missing; dense takes m, n, k"),
        ({"op": "dense", "shapes": DENSE | {"k": 0}}, "k should be a positive integer"),
        ({"op": "dense", "shapes": DENSE | {"k": True}}, "k should be a positive integer"),
        ({"op": "dense", "shapes": DENSE | {"k": 2.5}}, "k should be a positive integer"),
        ({"op": "dense", "shapes": DENSE | {"m": 10**6, "n": 10**6}}, "elements"),
        ({"op": "dense", "shapes": DENSE, "dtype": "float7"}, "there are float32, bfloat16, float16"),
        ({"op": "dense", "shapes": DENSE, "activation": "rely"}, "unknown activation"),
        ({"op": "dense", "shapes": DENSE, "dtype": "int8", "activation": "gelu"}, "only activation"),
        ({"op": "conv2d", "shapes": CONV | {"kernel_size": 11}}, "larger than the padded input"),
        ({"op": "conv2d", "shapes": CONV | {"stride": [1, 2, 3]}}, "positive integer or two"),
        ({"op": "softmax", "shapes": {"m": 1, "n": 2}, "bias": True}, "no bias"),
        ({"op": "layer_norm", "shapes": {"m": 1, "n": 2}, "dtype": "int8"}, "float32, bfloat16 or float16"),
        ({"op": "layer_norm", "shapes": {"m": 1, "n": 2, "eps": "small"}}, "eps should be"),
        ({"tir": "tir_kernels.py:matmul", "shapes": {"m": 1, "n": 2}}, "k is missing"),
        ({"tir": "tir_kernels.py:axpy", "reference": "tir_kernels.py:absent"}, "defines no 'absent'"),
    ],
)
def test_bad_entries_are_explained(entry, message):
    with pytest.raises(InputError, match=message):
        plan(entry)


@pytest.mark.parametrize("spelling", ["fp16", "half", "torch.float16", "Float16"])
def test_dtype_spellings_are_one_request(spelling):
    entry = {"op": "dense", "shapes": DENSE}
    assert plan(entry | {"dtype": spelling}) == plan(entry | {"dtype": "float16"}) != plan(entry)


def test_keys_may_have_any_case_and_numbers_may_be_quoted():
    assert plan({"op": "Dense", "shapes": {"M": 2, "N": "3", "k": 4}}) == plan({"op": "dense", "shapes": DENSE})


def test_planning_imports_no_framework():
    program = (
        "import sys; from farm.hardware.cpu import cpu_class; from farm.tuners.metaschedule.tuner import TUNER;"
        f"TUNER.plan(TUNER.entries['op'](op='dense', shapes={DENSE}), None); TUNER.toolchain(cpu_class());"
        "assert not {'tvm', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
