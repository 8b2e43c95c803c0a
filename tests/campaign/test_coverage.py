"""Tests that the index of workloads finds what comparing an item with each of them would."""

from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from farm.campaign.coverage import WorkloadIndex
from farm.campaign.plan import Item, plan_campaign
from farm.tuners.protocol import Request
from tests.support.records import workload

(ITEM,) = plan_campaign({"workloads": [{"op": "softmax", "shapes": {"m": 1, "n": 1}}]}).items
names = st.sampled_from(["a", "a/k", "ab"])
sizes = st.sampled_from([1, 1.0, 2, 3, None, [1, 2], {"from": 1, "to": 2}, {"from": 2, "to": 3}])
shapes = st.dictionaries(st.sampled_from("mn"), sizes)
aliases = st.fixed_dictionaries({"name": names, "shape": shapes})


def item(name, shape):
    return replace(ITEM, request=Request(name, shape, {}))


@given(st.lists(st.builds(workload, names, shape=shapes, aliases=st.lists(aliases, max_size=1)), max_size=4), st.data())
def test_the_index_agrees_with_comparing_each_workload(workloads, data):
    workloads = [each | {"tuner": ITEM.tuner.name} for each in workloads]
    index = WorkloadIndex(workloads)
    for each in data.draw(st.lists(st.builds(item, names, shapes), min_size=10)):
        assert index.has_match(each) == any(map(each.matches_workload, workloads))


def test_an_item_is_compared_only_with_the_workloads_of_its_shape(monkeypatch):
    grid = [{"m": m, "n": n} for m in range(20) for n in range(20)]
    index = WorkloadIndex(workload("a", shape=shape, tuner=ITEM.tuner.name) for shape in grid)
    compared, matches = [], Item.matches_workload
    monkeypatch.setattr(Item, "matches_workload", lambda self, each: compared.append(each) or matches(self, each))
    assert all(index.has_match(item("a", shape)) for shape in grid)
    assert len(compared) == len(grid)
