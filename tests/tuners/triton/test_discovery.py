"""Tests the keys, digests, spaces and order of the tasks that an entry yields."""

import pytest
import yaml

from farm.errors import InputError
from tests.support.triton.worker import JOBS, worker

SOURCE = """
import torch
import triton
import triton.language as tl

import {helpers} as helpers

OFFSET = tl.constexpr(1)
SCALE = 2


def clear(name):
    return lambda args: args[name].fill_(0) if kernel else None


@triton.autotune([triton.Config({{"BLOCK": size}}, pre_hook=clear("y")) for size in (16, 32)], key=["N"])
@triton.jit
def kernel(x, y, bias, N, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, helpers.twice(tl.load(x + at, at < N)) + OFFSET, at < N)


KERNELS = {{"only": kernel}}


def run(device, n, rows=1, bias=False):
    x = torch.randn(rows, n, device=device)
    y = torch.zeros_like(x)
    KERNELS["only"][lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y, x if bias else None, n)
    return y


def expected(device, n):
    return SCALE * torch.randn(1, n, device=device) + 1
"""
HELPERS = "import triton\nimport triton.language as tl\n\n@triton.jit\ndef twice(value):\n    return value * 2\n"


def identity(folder, old="", new=""):
    """Returns the task's key, check digest and inputs, with `old` replaced by `new` in its source."""
    name = folder.name.replace("-", "_")
    (folder / f"{name}.py").write_text(SOURCE.format(helpers=f"{name}_helpers").replace(old, new))
    (folder / f"{name}_helpers.py").write_text(HELPERS.replace(old, new))
    (task,) = worker().discover(f"{name}.py:run", folder, shapes=[{"n": 40}], reference=f"{name}.py:expected")
    return task.workload["key"], task.check["digest"], task.check["inputs"]


@pytest.mark.parametrize(
    ("old", "new", "same_key", "same_digest"),
    [
        ("(16, 32)", "(16, 32, 64)", True, True),
        ("import triton\n", "# moved down\n\n\nimport triton\n", True, True),
        ("    at = tl", '    """Doubles."""\n    # a comment\n    at   =   tl', True, True),
        ("device) + 1", "device) + 2", True, False),
        ("SCALE = 2", "SCALE = 3", True, False),
        ("torch.randn(rows", "torch.rand(rows", True, False),
        ("fill_(0)", "fill_(1)", True, False),
        ('clear("y")', 'clear("x")', True, False),
        ('clear("y")', "None", True, False),
        ("constexpr(1)", "constexpr(2)", False, False),
        ("value * 2", "value + value", False, False),
    ],
)
@pytest.mark.slow
def test_what_an_edit_changes(tmp_path_factory, old, new, same_key, same_digest):
    before, after = identity(tmp_path_factory.mktemp("before")), identity(tmp_path_factory.mktemp("after"), old, new)
    assert [ours == theirs for ours, theirs in zip(before, after, strict=True)] == [same_key, same_digest, True]


def test_tasks_differ_by_autotune_key_and_by_which_arguments_are_none(tmp_path):
    identity(tmp_path)
    shapes = [{"n": 40}, {"n": 40, "rows": 2}, {"n": 40, "bias": True}, {"n": 41}]
    keys = [task.workload["key"] for task in worker().discover(f"{tmp_path.name}.py:run", tmp_path, shapes=shapes)]
    assert [keys.index(key) for key in keys] == [0, 0, 2, 3]


def test_nearby_sizes_share_a_bucket():
    tasks = worker().discover(
        "tricky.py:run_bump", shapes=[{"n": n} for n in (33, 64, 65, 500)], buckets={"n": [64, 128]}
    )
    keys = [task.workload["key"] for task in tasks]
    assert [keys.index(key) for key in keys] == [0, 0, 2, 3]
    assert tasks[2].workload["shape"] == {"n": {"from": 65, "to": 128}}


def test_tied_knobs_take_a_value_that_every_shape_can_use():
    entry = {"shapes": [{"n": 20}, {"n": 300}], "tie": "BLOCK", "space": {"BLOCK": [8, 64], "num_warps": [2]}}
    leader, follower = worker().tune("tricky.py:run_bump", **entry)
    assert leader.task.workload["shape"] == {"n": 300}
    assert leader.outcomes("BLOCK") == {8: "ok", 16: "ok"}
    assert follower.outcomes("BLOCK") == {leader.winner["BLOCK"]: "ok"}


def test_constraints_narrow_the_space_but_not_the_kernels_own_configs():
    space = {"auto": True, "num_warps": [4], "num_stages": [3], "constraints": "BLOCK * 2 >= N"}
    (tuned,) = worker().tune("tricky.py:run_bump", shapes=[{"n": 100}], space=space)
    assert list(tuned.outcomes("BLOCK")) == [16, 32, 64]


def test_a_space_too_large_to_list_is_searched_after_the_kernels_own_configs():
    space = {"BLOCK": [16, 32, 64], "num_stages": list(range(1, 200)), "maxnreg": list(range(32, 200))}
    (tuned,) = worker().tune("tricky.py:run_bump", shapes=[{"n": 40}], space=space, trials=5)
    assert [trial[0] for trial in tuned.trials[:2]] == list(tuned.task.stock)
    assert (len(tuned.trials), tuned.errors()) == (5, [])
    assert tuned.task.default_trials == 98


@pytest.mark.parametrize(
    ("function", "entry", "message"),
    [
        ("run_bump", {"space": {"BLOK": [16]}}, "no knob is called 'BLOK'"),
        ("run_bump", {"space": {"EVEN": [True]}}, "no knob is called 'EVEN'"),
        ("run_bump", {"space": {"BLOCK": [16], "constraints": "M > 1"}}, "constraints"),
        ("run_bump", {"tie": "K"}, "tie: no knob"),
        ("run_bump", {"buckets": {"rows": "pow2"}}, "buckets: no integer argument"),
        ("run_bump", {"shapes": [{"m": 1}]}, "has no parameter 'm'"),
        ("run_bump", {"shapes": [{}]}, "needs 'n'"),
        ("run_bump", {"shapes": [{"n": -1}]}, "failed on {'n': -1}"),
        ("run_bump", {"export": {"format": "torchao"}}, "`config` parameter"),
        ("run_hosted", {}, "needs a `space`"),
        ("returns_nothing", {"shapes": [{}]}, "returns no tensor"),
        ("square", {}, "is a kernel"),
    ],
)
def test_bad_entries_name_their_cause(function, entry, message):
    with pytest.raises(InputError, match=message):
        worker().discover(f"tricky.py:{function}", **{"shapes": [{"n": 40}]} | entry)


def work(**formulas):
    (task,) = worker().discover("kernels.py:run_matmul", JOBS, shapes=[{"m": 8, "n": 16, "k": 32}], work=formulas)
    return task.workload["work"]


def test_formulas_give_a_kernel_its_work():
    assert work(flops="2 * m * N * K") == {"flops": 8192, "bytes": 2 * (8 * 32 + 32 * 16 + 8 * 16), "dtype": "float16"}
    assert work(bytes=100) == {"flops": 0, "bytes": 100, "dtype": "float16"}


@pytest.mark.parametrize(
    ("formula", "cause"), [("2 * rows", "unknown name rows"), ("m / 0", "zero"), ("-m", "no count")]
)
def test_a_faulty_formula_is_named(formula, cause):
    with pytest.raises(InputError, match=f"work.flops: .*{cause}"):
        work(flops=formula)


def test_a_captured_case_has_the_signature_of_the_programs_launch(tmp_path):
    live = worker().run("masks.py:capture", tmp_path / "c.yaml")
    (entry,) = yaml.safe_load((tmp_path / "c.yaml").read_text())["workloads"]
    (task,) = worker().discover(entry.pop("triton"), tmp_path, **entry)
    assert task.check["launches"] == [live]
