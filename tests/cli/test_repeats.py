"""Tests that a cause which strikes many tasks or nodes is said once."""

from farm.cli.repeats import without_repeats
from tests.support.records import CPU


def test_a_cause_is_given_once_with_whom_it_concerns():
    failures = [f"dense m={m} on {CPU}: no valid candidate ({m} build_error): no compiler" for m in range(1, 51)]
    nodes = [f"node {name} was not used: it has farm 0.0" for name in "aba"]
    other = f"c.yaml:7: norm on {CPU}: it launches nothing"
    first, second, third = without_repeats([*failures[:9], *nodes, other, *failures[9:]])
    assert first.startswith(f"{failures[0]}\nFor the same cause: dense m=2 on") and first.endswith("and 44 more")
    assert (second, third) == (f"{nodes[0]}\nFor the same cause: node b was not used", other)
