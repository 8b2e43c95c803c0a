"""Tests how workloads and candidates are described."""

import pytest

from farm.records.labels import describe_candidate, describe_workload, describe_workloads
from tests.support.records import workload


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({}, "dense m=128"),
        ({"definition": {"operator": {"dtype": "int8", "bias": False, "activation": "relu"}}}, "dense int8+relu m=128"),
        ({"work": {"dtype": "tfloat32"}}, "dense tfloat32 m=128"),
        ({"definition": {"arguments": {"x": "torch.bfloat16", "at": "torch.int32", "N": 4}}}, "dense bfloat16 m=128"),
        ({"work": {"dtype": "float16"}, "shape": {"dtype": "float16"}}, "dense dtype=float16"),
    ],
)
def test_a_workload_is_named_with_its_dtype_once(fields, words):
    assert describe_workload(workload(**fields)) == words


def test_a_trace_reads_as_calls_and_anything_else_as_it_is():
    instructions = [["SamplePerfectTile", ["l1"], [2, 64], ["v2", "v3"]], ["Parallel", ["l1"], [], []]]
    assert describe_candidate({"trace": [instructions, [[0, [4, 8]]]]}).splitlines() == [
        "v2, v3 = SamplePerfectTile(l1, 2, 64, decision=[4,8])",
        "Parallel(l1)",
    ]
    for other in ({"BLOCK": 64}, {"trace": [[1], []]}, {"trace": [[], [1]]}):
        assert describe_candidate(other) == repr(other)


def test_a_long_label_keeps_what_tells_it_from_the_others():
    flags = {f"USE_A_LONG_FLAG_{number}": True for number in range(50)} | {"M": 128}
    shapes = [flags | {"Z_MODE": mode, "USE_A_LONG_FLAG_7": flag} for mode in "ab" for flag in (False, True)]
    labels = describe_workloads([workload(shape=shape) for shape in shapes] + [workload("other")])
    assert len(set(labels)) == 5 and max(map(len, labels)) < 80 and labels[4] == "other m=128"
    assert all("M=128" in each and each.endswith(" ...") for each in labels[:4])
    assert len(describe_workload(workload(shape=shapes[0] | {"LIST": [0] * 500}))) < 140
