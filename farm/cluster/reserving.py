"""Connects a campaign's Allocator to Ray, through threads, so that the driver never waits for a reservation."""

import math
import threading
import time
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from ray.exceptions import RayError

from farm.campaign.placement import HardwareRequest
from farm.campaign.plan import Plan
from farm.cluster import resources
from farm.cluster.allocation import Allocator, Granted, View
from farm.cluster.autoscaling import AutoscalerRequest, Growth, bundle_for
from farm.cluster.holding import Amount
from farm.cluster.protocol import SlotDemand, Worker
from farm.hardware.cpu import Core
from farm.hardware.slots import Slot

_UPDATE_SECONDS, _LOOK_SECONDS = 0.1, 0.5  # between decisions, and between looks at the cluster
_MOST_OF_THE_TIME = 0.03  # that either may take; on a large cluster they are further apart
_GROWTH_SECONDS = 3.0  # for which a shortage must last before the autoscaler hears of it

Tell = Callable[[Worker, list[Slot], list[Core], Callable[[], None]], None]


class Reserver:
    """Implements the Allocator's `Cluster`, and asks the autoscaler for what the cluster lacks.

    `post` has a function run later in the driver's thread, which is also the only one to call the public methods.
    """

    def __init__(self, plan: Plan, tell: Tell, post: Callable[[Callable[[], None]], None]) -> None:
        self.tell, self._post = tell, post
        self.allocator = Allocator(plan.name, plan.max_slots, self, time.monotonic)
        self.demands: list[SlotDemand] = []
        self.absent: set[HardwareRequest] = set()  # hardware that the campaign names, and no node has
        self._threads = ThreadPoolExecutor(16)
        self._groups: set[Any] = set()
        self._short_since: dict[SlotDemand, float] = {}
        self._next_update = 0.0
        self._growth: tuple[dict[Hashable, Growth], Mapping[str, Mapping[str, float]]] = ({}, {})
        self._is_closing = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def update(self, demands: Callable[[], list[SlotDemand]], known: Mapping[str, Mapping[str, float]]) -> None:
        """Has the allocator decide, unless it just has. `known` holds the resources of the nodes that were probed."""
        if (now := time.monotonic()) < self._next_update:
            return
        started = time.thread_time()
        self.demands = demands()
        self.allocator.update(self.demands)
        unmet = self.allocator.unmet
        self._short_since = {demand: self._short_since.get(demand, now) for demand in unmet}
        growth: dict[Hashable, Growth] = {request: Growth(bundle_for(*request), 1) for request in self.absent}
        for demand, slots in unmet.items():
            if now - self._short_since[demand] >= _GROWTH_SECONDS or demand.hardware in self._growth[0]:
                growth[demand.hardware] = self._nodes_for(demand, slots, known)
        self._growth = (growth, dict(known))
        self._next_update = now + max(_UPDATE_SECONDS, (time.thread_time() - started) / _MOST_OF_THE_TIME)

    def add_worker(self, worker: Worker, total: Mapping[str, float]) -> None:
        self.allocator.add_worker(worker, Amount(total["CPU"], int(total.get("GPU", 0))))
        if not self.demands:
            self._next_update = 0.0

    def reserve(self, worker: Worker, amounts: list[Amount], then: Callable[[list[Granted | None]], None]) -> None:
        is_only_gpu = self.allocator.holdings[worker.node_id].total.gpus == len(worker.inventory.gpus) == 1
        only_gpu = worker.inventory.gpus[0].visible_as if is_only_gpu else None

        def reserve() -> list[Granted | None]:
            answers = resources.reserve(worker.node_id, amounts, names_gpus=not is_only_gpu)
            self._groups.update(answer[0] for answer in answers if answer)
            return [each and Granted(each[1] or only_gpu, partial(self._give_back, each[0])) for each in answers]

        def deliver(done: Future[list[Granted | None]]) -> None:
            then([None] * len(amounts) if isinstance(done.exception(), RayError) else done.result())

        self._threads.submit(reserve).add_done_callback(lambda done: self._post(partial(deliver, done)))

    def close(self) -> None:
        """Gives everything back. Ray would do that when the job ends, but a program may go on after its campaign."""
        self._is_closing.set()
        self._threads.shutdown(cancel_futures=True)
        self._watcher.join()
        with suppress(RayError):
            while self._groups:
                resources.give_back(self._groups.pop())

    def _give_back(self, group: Any) -> None:
        def give_back() -> None:
            resources.give_back(group)
            self._groups.discard(group)

        self._threads.submit(give_back)

    def _nodes_for(self, demand: SlotDemand, slots: int, known: Mapping[str, Mapping[str, float]]) -> Growth:
        """Returns a request for enough nodes like one that has the class."""
        model = self.allocator.holdings[min(demand.nodes & self.allocator.holdings.keys())]
        names = ["CPU", "GPU"] if demand.hardware.kind == "cuda" else ["CPU", *demand.hardware.features[:1]]
        its_resources = known[model.worker.node_id]
        bundle = {name: its_resources[name] for name in names if its_resources.get(name)}
        return Growth(bundle, math.ceil(slots / len(model.worker.inventory.slots(demand.hardware))), demand.nodes)

    def _watch(self) -> None:
        """Keeps the allocator's view, the campaign's standing and its requests to the autoscaler up to date."""
        board, autoscaler, pause = resources.Board(self.allocator.standing.id), AutoscalerRequest(), 0.0
        try:
            while not self._is_closing.wait(pause):
                started = time.thread_time()
                with suppress(RayError):  # the head does not answer; if that lasts, Ray ends the job
                    self._post(partial(self._on_view, board.look(self.allocator.standing)))
                    autoscaler.update(*self._growth)
                pause = min(3.0, max(_LOOK_SECONDS, (time.thread_time() - started) / _MOST_OF_THE_TIME))
            with suppress(RayError):
                autoscaler.update({}, {})
                board.leave()
        except Exception as error:
            self._post(partial(_raise, error))

    def _on_view(self, view: View) -> None:
        self.allocator.view = view


def _raise(error: Exception) -> None:
    raise error
