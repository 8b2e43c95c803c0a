"""Tests that a launch's quick key tells launches apart exactly as its signature does."""

from itertools import combinations

import torch
import triton
import triton.language as tl

from farm.runtime.triton.launch import Launch
from farm.runtime.triton.signatures import Signer


@triton.jit
def kernel(x, y, n, BLOCK: tl.constexpr):
    pass


def calls():
    """Returns calls that all differ in some part of their signature. Each call of this makes other tensors."""
    x, y, wide = torch.empty(4, 4), torch.empty(4, 4), torch.empty(64)
    tensors = [
        (x, y),
        (x, x),
        (x, y.T),
        (x, y.half()),
        (x, y[:2]),
        (x, None),
        (x, (y, 1)),
        (x, (y, 2)),
        (x, (x, 1)),
        (x, wide[1:17].view(4, 4)),
        *((wide[:16].view(4, 4), wide[start : start + 16].view(4, 4)) for start in (4, 16)),
    ]
    usual = {"BLOCK": 4, "grid": (1,), "warmup": False}
    changes = [{"BLOCK": 8}, {"BLOCK": tl.float16}, {"BLOCK": tl.float32}, {"num_warps": 4}, {"num_stages": 4}]
    changes += [{"grid": (2,)}, {"grid": (1, 2)}, {"grid": lambda meta: (3,)}, {"grid": lambda meta: (meta["n"],)}]
    return [
        *(((*pair, 16), usual) for pair in tensors),
        *(((x, y, n), usual) for n in (1, 1.0, True, 17)),
        *(((x, y, 16), usual | change) for change in changes),
    ]


def test_keys_are_equal_only_for_launches_with_one_signature():
    sign = Signer(Launch(kernel, (), {}))
    for first, second in combinations(calls(), 2):
        assert sign(*first) != sign(*second) and sign.key(*first) != sign.key(*second)


def test_a_warm_up_has_the_key_of_its_launch():
    sign = Signer(Launch(kernel, (), {}))
    assert all(sign.key(args, kwargs) == sign.key(args, kwargs | {"warmup": True}) for args, kwargs in calls())


def test_keys_do_not_depend_on_which_tensors_are_passed():
    sign = Signer(Launch(kernel, (), {}))
    assert all({sign.key(*first)} == {sign.key(*again)} for first, again in zip(calls(), calls(), strict=True))
