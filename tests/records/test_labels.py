"""Tests how workloads and candidates are described."""

import pytest

from farm.records.labels import describe_candidate, describe_workload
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
