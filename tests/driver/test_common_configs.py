"""Tests an entry's `common` setting."""

from tests.support.simulated_node import cpu_node


def test_the_best_candidates_are_measured_on_every_shape_once(simulation):
    entries = [
        {"toy": "searched", "fastest": 7, "common": 2},
        {"toy": "hurried", "budget": {"trials": 2}, "common": 2},
        {"toy": "follower", "after": "searched", "budget": {"trials": 2}, "common": 2},
        {"toy": "apart", "budget": {"trials": 2}},
    ]
    run = simulation(*entries, nodes=[cpu_node("a", slots=2)]).run()
    assert run.measured == 8 + 3 + 3 + 2
    tried = {name: set() for name in ("searched", "hurried", "follower", "apart")}
    for trial in run.records("trial"):
        tried[trial["name"]].add(trial["candidate"]["n"])
    assert (tried["hurried"], tried["follower"], tried["apart"]) == ({0, 1, 7}, {0, 1, 7}, {0, 1})
    assert simulation(*entries, nodes=[cpu_node("a", slots=2)]).run().measured == 0
