"""Tests how campaigns reserve and share slots, on simulated nodes and a simulated clock."""

from collections import Counter
from dataclasses import replace
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from farm.cluster.allocation import Allocator, Granted, View
from farm.cluster.holding import Amount
from farm.cluster.protocol import SlotDemand, Worker
from farm.hardware.classes import parse_class
from farm.hardware.cpu import Core
from farm.hardware.gpus import Gpu
from farm.hardware.slots import Inventory

ONE, WIDE, GPU = map(parse_class, ["cpu-znver3-avx2-1t", "cpu-znver3-avx2-8t", "cuda-h100-sm90"])
STEP = 0.5


class World:
    """Stands for Ray: it counts each node's CPUs and GPUs. A node has 8 cores of 2 hardware threads."""

    def __init__(self, nodes=1, gpus=0):
        cores = tuple(Core(number, number, 0) for number in range(8))
        devices = tuple(Gpu(GPU, f"GPU-{number}", str(number)) for number in range(gpus))
        self.inventories = {f"node-{n}": Inventory(f"node-{n}", WIDE, cores, devices) for n in range(nodes)}
        self.total = Amount(16, gpus)
        self.cpus = dict.fromkeys(self.inventories, 16)
        self.gpus = {node: {gpu.visible_as for gpu in devices} for node in self.inventories}
        self.campaigns, self.later, self.now = [], [], 0.0

    def take(self, node, amount):
        if amount.cpus > self.cpus[node] or amount.gpus > len(self.gpus[node]):
            return None
        gpus = set(sorted(self.gpus[node])[: amount.gpus])
        self.cpus[node] -= amount.cpus
        self.gpus[node] -= gpus

        def give_back():
            self.cpus[node] += amount.cpus
            self.gpus[node] |= gpus

        return Granted(min(gpus, default=None), give_back)

    def run(self, seconds):
        for _ in range(int(seconds / STEP)):
            self.now += STEP
            due, self.later = self.later, []
            for function in due:
                function()
            free = {node: Amount(self.cpus[node], len(self.gpus[node])) for node in self.inventories}
            standings = {campaign: campaign.allocator.standing for campaign in self.campaigns}
            for campaign in self.campaigns:
                campaign.step(View(dict(free), [each for other, each in standings.items() if other is not campaign]))
            self.check()

    def check(self):
        """Asserts that the workers use no more than Ray has given, and no GPU twice."""
        for node in self.inventories:
            told = [campaign.told.get(node, ([], [])) for campaign in self.campaigns]
            assert 2 * sum(len(cores) for _, cores in told) <= 16 - self.cpus[node]
            gpus = [slot.gpu.visible_as for slots, _ in told for slot in slots if slot.gpu]
            assert len(gpus) == len(set(gpus) - self.gpus[node])
            assert all(set(slot.cores) <= set(cores) for slots, cores in told for slot in slots)


class Campaign:
    """Wants some slots of each class, and keeps as many as `busy` of those that it holds at work."""

    def __init__(self, world, wants, most=None, busy=None):
        self._world, self.wants, self.busy = world, wants, busy
        self.allocator = Allocator(f"c{len(world.campaigns)}", most, self, lambda: world.now)
        self.allocator.standing = replace(self.allocator.standing, id=str(-len(world.campaigns) % 5))
        self.workers = [Worker(node, None, inventory) for node, inventory in world.inventories.items()]
        self.told, self.slot_seconds, self.reservations = {}, Counter(), 0
        for worker in self.workers:
            self.allocator.add_worker(worker, world.total)
        world.campaigns.append(self)

    def reserve(self, worker, amounts, then):
        self.reservations += len(amounts)
        self._world.later.append(lambda: then([self._world.take(worker.node_id, each) for each in amounts]))

    def tell(self, worker, slots, cores, then):
        assert {*+worker.calls} <= {*slots}, "a slot is not taken from under a batch"
        self._world.later.append(lambda: (self.told.update({worker.node_id: (slots, cores)}), then()))

    def slots(self, hardware):
        return [(worker, slot) for worker in self.workers for slot in worker.slots(hardware)]

    def step(self, view):
        nodes = frozenset(self._world.inventories)
        self.allocator.view = view
        self.allocator.update([SlotDemand(each, nodes, count, count) for each, count in self.wants.items() if count])
        for worker in self.workers:
            worker.calls.clear()
        for hardware, count in self.wants.items():
            for worker, slot in self.slots(hardware)[: min(count, self.busy or count)]:
                worker.calls[slot] += 1
                self.slot_seconds[hardware] += STEP


def held(hardware, *campaigns):
    return [len(campaign.slots(hardware)) for campaign in campaigns]


def test_slots_follow_the_work_up_to_the_limit_and_fill_one_node_before_the_next():
    world = World(nodes=3)
    campaign = Campaign(world, {ONE: 100}, most=10)
    world.run(2)
    assert (sorted(world.cpus.values()), campaign.allocator.unmet) == ([0, 12, 16], {})
    world.run(100)
    assert campaign.reservations == 10, "busy slots are not reserved again"
    campaign.wants[ONE] = 3
    world.run(4)
    assert sorted(world.cpus.values()) == [10, 16, 16]
    campaign.wants[ONE] = 0
    world.run(4)
    assert set(world.cpus.values()) == {16}


def test_only_what_no_node_has_free_is_left_for_the_autoscaler():
    world = World(nodes=2, gpus=2)
    campaign = Campaign(world, {GPU: 7})
    for _ in range(4):
        world.run(STEP)
        assert list(campaign.allocator.unmet.values()) == [3]


def test_slots_that_a_slow_search_leaves_idle_are_given_back_and_no_node_is_asked_for():
    world = World(nodes=2)
    campaign = Campaign(world, {ONE: 256}, busy=2)
    world.run(20)
    assert (held(ONE, campaign), campaign.allocator.unmet) == ([2], {})
    campaign.busy = None
    world.run(200)
    assert held(ONE, campaign) == [16]


def test_a_gpu_that_another_job_holds_is_left_alone_and_cores_are_added_as_they_come_free():
    world = World(gpus=2)
    theirs, their_cpus = world.take("node-0", Amount(2, 1)), world.take("node-0", Amount(12))
    campaign = Campaign(world, {GPU: 2})
    world.run(5)
    ((worker, slot),) = campaign.slots(GPU)
    assert (slot.gpu.visible_as != theirs.gpu, worker.cores) == (True, 1)
    their_cpus.give_back()
    world.run(5)
    assert worker.cores == 4


def test_classes_share_their_cores_and_one_that_ends_leaves_nothing_held():
    world = World(gpus=1)
    campaign = Campaign(world, {GPU: 1, WIDE: 1, ONE: 2})
    world.run(5)
    assert [len(campaign.slots(each)) for each in (GPU, WIDE, ONE)] == [1, 1, 2]
    campaign.wants = {ONE: 2}
    world.run(8)
    assert (held(ONE, campaign), world.cpus, world.gpus) == ([2], {"node-0": 12}, {"node-0": {"0"}})


@pytest.mark.parametrize(
    ("hardware", "wants", "shares"),
    [
        (GPU, [9, 9], [2, 2]),
        (GPU, [9, 1], [3, 1]),
        (WIDE, [9, 9], [1, 1]),
        (ONE, [99, 99], [8, 8]),
        (ONE, [99, 2, 99], [7, 2, 7]),
    ],
)
def test_a_campaign_that_comes_later_gets_its_share_and_then_nothing_moves(hardware, wants, shares):
    world = World(nodes=2, gpus=2)
    for count in wants:
        Campaign(world, {hardware: count})
        world.run(20)
    assert held(hardware, *world.campaigns) == shares
    before = [campaign.reservations for campaign in world.campaigns]
    world.run(100)
    assert [campaign.reservations for campaign in world.campaigns] == before


def test_campaigns_that_start_together_end_up_on_different_cores():
    world = World()
    campaigns = [Campaign(world, {ONE: 2}) for _ in range(4)]
    world.run(30)
    assert held(ONE, *campaigns) == [2] * 4
    assert all({*one.told["node-0"][1]}.isdisjoint(two.told["node-0"][1]) for one, two in combinations(campaigns, 2))


def test_campaigns_take_equal_turns_on_one_slot_and_say_whom_they_wait_for():
    world = World(gpus=1)
    campaigns = [Campaign(world, {GPU: 1}) for _ in range(3)]
    world.run(10)
    (holder,) = (campaign for campaign in campaigns if campaign.slots(GPU))
    message = f"waiting for a slot of {GPU}, whose GPUs are held by campaign {holder.allocator.standing.name}"
    assert [campaign.allocator.waits for campaign in campaigns if campaign is not holder] == [[message]] * 2
    world.run(590)
    assert all(175 <= campaign.slot_seconds[GPU] <= 210 for campaign in campaigns)


def test_a_campaign_that_only_another_job_blocks_takes_nothing_from_a_third():
    world = World()
    world.take("node-0", Amount(2))
    narrow, wide = Campaign(world, {ONE: 99}), Campaign(world, {WIDE: 1})
    world.run(100)
    assert (held(ONE, narrow), narrow.reservations, wide.reservations) == ([7], 7, 0)


wants = st.dictionaries(st.sampled_from([ONE, WIDE, GPU]), st.sampled_from([1, 3, 99]), min_size=1, max_size=2)


@given(st.integers(1, 2), st.integers(1, 3), st.lists(wants, min_size=2, max_size=3))
def test_no_campaign_starves_and_all_is_given_back(nodes, gpus, all_wants):
    world = World(nodes, gpus)
    for each in all_wants:
        Campaign(world, dict(each))
        world.run(2)
    world.run(150)
    for campaign in world.campaigns:
        assert sum(campaign.slot_seconds.values()) >= 25
        campaign.wants = {}
    world.run(10)
    assert {(world.cpus[node], len(world.gpus[node])) for node in world.inventories} == {(16, gpus)}
