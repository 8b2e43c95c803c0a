"""Tracks what a campaign holds on one node: the Ray resources that it has reserved, and the slots that they cover.

Ray counts CPUs and does not say which, so the campaign chooses as many cores as it has reserved. Classes overlap, as
one of eight threads does with one of one thread, so a core is reserved once and may serve several slots.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from farm.cluster.protocol import Worker
from farm.hardware.classes import HardwareClass
from farm.hardware.cpu import Core
from farm.hardware.gpus import Gpu
from farm.hardware.slots import Slot


class Amount(NamedTuple):
    """Counts Ray's resources."""

    cpus: float = 0
    gpus: int = 0


class Ask(NamedTuple):
    """Describes one slot to reserve."""

    cores: int  # that the campaign does not hold yet
    slot: Slot | None = None  # None for a GPU, since Ray chooses which

    @property
    def gpus(self) -> int:
        return int(self.slot is None)


@dataclass(eq=False)
class Reservation:
    """Holds the devices that one of Ray's placement groups stands for."""

    cores: frozenset[Core]
    gpu: Gpu | None
    give_back: Callable[[], None]


@dataclass(eq=False)
class Grant:
    """Holds a reserved slot. It is `new` until its worker knows of it, and `closing` while its last calls end."""

    slot: Slot
    cores: frozenset[Core]  # the slot's own, and for a GPU those that build for it
    state: Literal["new", "open", "closing"] = "new"
    opened: float = math.inf
    last_used: float = math.inf


class Holding:
    """Holds one node's reservations and grants. It only keeps the books; `Allocator` decides, and talks to Ray."""

    def __init__(self, worker: Worker, total: Amount) -> None:
        self.worker, self.total = worker, total
        self.grants: list[Grant] = []  # oldest first
        self.reservations: list[Reservation] = []
        self.asked: Counter[HardwareClass] = Counter()  # slots that Ray has yet to answer for
        self.is_telling = False  # the worker has yet to confirm a change
        self.has_changed = False  # since the worker was last told
        self.not_before = 0.0  # the time until which nothing is asked for here
        self._cores = worker.inventory.cores
        self.cores_per_gpu = max(1, len(self._cores) // max(1, len(worker.inventory.gpus)))

    @property
    def cores(self) -> set[Core]:
        return {core for reservation in self.reservations for core in reservation.cores}

    @property
    def is_settled(self) -> bool:
        """Says whether more may be asked for here: nothing is being asked for or given back."""
        return not (self.asked or self.is_telling or any(grant.state == "closing" for grant in self.grants))

    @property
    def staying(self) -> list[Grant]:
        return [grant for grant in self.grants if grant.state != "closing"]

    def count(self, hardware: HardwareClass) -> int:
        """Returns the slots of a class that are held or asked for, and not being given back."""
        return self.asked[hardware] + sum(grant.slot.hardware == hardware for grant in self.staying)

    def of_class(self, hardware: HardwareClass) -> list[Grant]:
        return [grant for grant in self.grants if grant.slot.hardware == hardware]

    def amount(self, ask: Ask) -> Amount:
        """Returns what Ray calls these devices. Its CPUs are hardware threads, so a core may be several."""
        cpus = self.total.cpus * ask.cores / len(self._cores)
        return Amount(math.floor(cpus) if cpus >= 1 else math.floor(cpus * 1000) / 1000, ask.gpus)

    def cores_in(self, free: Amount) -> int:
        """Returns how many more cores fit into Ray's free CPUs."""
        return min(len(self._cores) - len(self.cores), int(free.cpus * len(self._cores) / self.total.cpus + 1e-6))

    def asks(self, hardware: HardwareClass, free: Amount, taken: Collection[int], most: int) -> Iterator[Ask]:
        """Yields up to `most` slots that fit into `free` together. It prefers cores that no campaign has `taken`."""
        cores, ours = self.cores_in(free), self.cores
        granted = [grant.slot for grant in self.of_class(hardware)]
        slots = self.worker.inventory.slots(hardware)
        if hardware.kind == "cuda":
            count = min(most, free.gpus, len(slots) - len(granted), len(slots) if ours else cores)
            for left in range(count, 0, -1):
                share = min(self.cores_per_gpu, math.ceil(cores / left))
                cores -= share
                yield Ask(share)
            return
        costs = {slot: len(set(slot.cores) - ours) for slot in slots if slot not in granted}
        for slot in sorted(costs, key=lambda slot: (overlaps(slot, taken), costs[slot]))[:most]:
            if costs[slot] <= cores:
                cores -= costs[slot]
                yield Ask(costs[slot], slot)

    def add(self, ask: Ask, gpu: Gpu | None, taken: Collection[int], give_back: Callable[[], None]) -> Grant | None:
        """Adds what Ray has granted. Returns None, and adds nothing, for a GPU that would have no core."""
        ours = self.cores
        if ask.slot:
            grant, new = Grant(ask.slot, frozenset(ask.slot.cores)), set(ask.slot.cores) - ours
        else:
            assert gpu
            order = self._cores_for(gpu, taken)
            chosen = [core for core in order if core not in ours][: ask.cores]
            new = set(chosen)
            if not (chosen := chosen + [core for core in order if core in ours][: self.cores_per_gpu - len(new)]):
                return None
            grant = Grant(Slot(gpu.hardware, (chosen[0],), gpu), frozenset(chosen))
        self.reservations.append(Reservation(frozenset(new), gpu, give_back))
        self.grants.append(grant)
        self.has_changed = True
        return grant

    def lacking_cores(self) -> int:
        """Returns how many cores the GPUs are short of, since others held those when the GPUs were granted."""
        return max(0, self.cores_per_gpu * sum(bool(grant.slot.gpu) for grant in self.grants) - len(self.cores))

    def add_cores(self, count: int, taken: Collection[int], give_back: Callable[[], None]) -> None:
        """Adds cores that Ray has granted to those that build for the oldest GPU."""
        grant, ours = next(grant for grant in self.grants if grant.slot.gpu), self.cores
        assert grant.slot.gpu
        new = frozenset([core for core in self._cores_for(grant.slot.gpu, taken) if core not in ours][:count])
        self.reservations.append(Reservation(new, None, give_back))
        grant.cores |= new
        self.has_changed = True

    def close(self, grant: Grant) -> None:
        """Starts to give a slot back. The first GPU of a class takes the others along, since builders use it."""
        same = self.of_class(grant.slot.hardware)
        for each in same if grant is same[0] and grant.slot.gpu else [grant]:
            each.state = "closing"

    def remove_drained(self) -> None:
        """Removes the closing grants on which no call is under way."""
        calls = self.worker.calls
        for grant in reversed([grant for grant in self.grants if grant.state == "closing"]):
            same = self.of_class(grant.slot.hardware)
            serves_class = grant is same[0] and (grant.slot.gpu or not same[1:])
            if not (calls[grant.slot] or (serves_class and (same[1:] or calls[grant.slot.hardware]))):
                self.grants.remove(grant)
                self.has_changed = True

    def give_back_unused(self) -> None:
        """Gives back what no grant uses. Grants that keep the rest of an ended slot's reservation are closed."""
        cores = {core for grant in self.grants for core in grant.cores}
        gpus = {grant.slot.gpu for grant in self.grants}
        for reservation in list(self.reservations):
            has_idle_gpu = reservation.gpu is not None and reservation.gpu not in gpus
            if cores.isdisjoint(reservation.cores) and (has_idle_gpu or reservation.gpu is None):
                self.reservations.remove(reservation)
                reservation.give_back()
            elif has_idle_gpu or not cores.issuperset(reservation.cores):
                for grant in self.grants:
                    if grant.cores & reservation.cores:
                        self.close(grant)

    def _cores_for(self, gpu: Gpu, taken: Collection[int]) -> list[Core]:
        """Returns the node's cores in the order that a GPU prefers them. Each GPU starts with cores of its own."""
        inventory = self.worker.inventory
        (host,) = next(slot.cores for slot in inventory.slots(gpu.hardware) if slot.gpu == gpu)
        last = self._cores.index(host)
        own = set(self._cores[last % len(inventory.gpus) :: len(inventory.gpus)])
        return sorted(self._cores, key=lambda core: (core.identity in taken, core != host, core not in own))


def overlaps(slot: Slot, identities: Collection[int]) -> bool:
    return any(core.identity in identities for core in slot.cores)
