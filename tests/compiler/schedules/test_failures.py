"""Checks which failures of a schedule family the user hears of."""

import pytest
from tvm import te, topi
from tvm.target import Target

from farm.compiler.schedules import cpu, default_schedule, failures
from farm.compiler.tir.toolchain import target_config
from farm.hardware.classes import parse_class
from tests.compiler.schedules.functions import FUNCTIONS, dense

AVX2 = Target({"kind": "llvm", "mcpu": "znver3", "num-cores": 2})
H100 = Target(target_config(parse_class("cuda-h100-80gb-hbm3-sm90")))


def divides_by_zero(contraction, *_):
    return 1 / 0


def asks_the_impossible(contraction, *_):
    contraction.stage.sch.parallel(contraction.stage.sch.get_loops(contraction.stage.rv)[-1])


@pytest.mark.parametrize(("rule", "cause"), [(divides_by_zero, "ZeroDivision"), (asks_the_impossible, "ScheduleError")])
def test_a_rule_that_raises_is_reported_once_and_the_next_family_is_used(monkeypatch, caplog, rule, cause):
    monkeypatch.setattr(cpu, "schedule_matmul", rule)
    monkeypatch.setattr(failures, "_reported", set())
    for rows in (64, 96):
        assert "T.parallel" in default_schedule(dense(rows, 256, 256), AVX2).mod.script()
    (record,) = caplog.records
    assert record.levelname == "WARNING" and "'tiled' failed" in record.message and cause in record.message


def test_a_function_that_no_family_is_written_for_gives_no_warning(caplog):
    x = te.placeholder((te.var("rows"), 64))
    for func in (te.create_prim_func([x, topi.exp(x)]), FUNCTIONS["without blocks"](), FUNCTIONS["running sum"]()):
        default_schedule(func, AVX2)
    for name in ("recurrence", "nested"):
        with pytest.raises(ValueError, match="binds no CUDA threads"):
            default_schedule(FUNCTIONS[name](), H100)
    assert not caplog.records
