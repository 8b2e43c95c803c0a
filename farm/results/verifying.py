"""Checks that a pulled folder is intact, fits the installed versions, covers a campaign and is still right here.

This is `farm verify`.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast

from farm.campaign.coverage import WorkloadIndex
from farm.campaign.plan import Item, Plan, plan_campaign
from farm.canonical import digest
from farm.compiler.tir.ffi import ffi_problem
from farm.driver.task_run import joined, with_settings
from farm.errors import InputError
from farm.hardware.classes import HardwareClass
from farm.hardware.slots import Inventory, Slot, take_inventory
from farm.records.history import Winner
from farm.records.labels import describe_workload
from farm.records.types import Final, Finalist
from farm.runtime.folder import MANIFEST, PulledFolder, PulledSection, PulledWinner, describe_toolchain
from farm.tuners.protocol import Task
from farm.tuners.registry import tuners
from farm.tuners.sources import Sources
from farm.worker.node import WorkerNode
from farm.worker.runner import TaskError
from farm.worker.scratch import Scratch


@dataclass(frozen=True)
class Finding:
    """Holds the result of one check, which `farm verify` prints as one line."""

    status: Literal["ok", "skipped", "failed"]
    subject: str
    detail: str


def verify(
    directory: str | os.PathLike[str], campaign: str | os.PathLike[str] | None = None, offline: bool = False
) -> Iterator[Finding]:
    """Yields a finding for each check as it ends. With `offline`, it runs neither a kernel nor the campaign's code."""
    plan = plan_campaign(campaign) if campaign else Plan("verify", [], Sources(Path.cwd()))
    try:
        folder = PulledFolder(directory)
        sections = folder.sections()
    except InputError as error:
        if not (Path(directory) / MANIFEST).exists():
            raise
        yield Finding("failed", "integrity", str(error))
        return
    yield Finding("ok", "integrity", f"{len(folder.files)} files match their checksums")
    inventory = take_inventory(gpus=None if any(each.kind == "cuda" for each in folder.classes) else 0)
    slots = {each: slot for each in folder.classes if (slot := _slot_for(each, folder, inventory))}
    runnable = []
    for section in sections:
        finding = _check_versions(section, is_required=section.hardware in slots or not slots)
        yield finding
        if finding.status == "ok" and section.hardware in slots:
            runnable.append(section)
    checked_by_key = [] if offline else list(slots)
    indexes = {
        hardware: WorkloadIndex(each.workload for one in sections if one.hardware == hardware for each in one.winners)
        for hardware in folder.classes
        if plan.items and hardware not in checked_by_key
    }
    gaps = [finding for item in plan.items for finding in _check_coverage(item, folder.classes, indexes)]
    yield from gaps
    if offline:
        if plan.items and not gaps:
            yield Finding("ok", "coverage", f"each of the campaign's {len(plan.items)} shapes has a winner, by name")
        return
    if not slots:
        here = ", ".join(each.name for each in inventory.classes())
        yield Finding("failed", "hardware", f"none of its classes is served on this machine, which is {here}")
    scratch = Scratch()
    node = WorkerNode(inventory, plan.sources.root, scratch.path, plan.name)
    try:
        for hardware, slot in slots.items():
            its_sections = [each for each in runnable if each.hardware == hardware]
            yield from _check_on_device(node, slot, plan, hardware, its_sections)
    finally:
        node.close()
        scratch.close()


def _slot_for(hardware: HardwareClass, folder: PulledFolder, inventory: Inventory) -> Slot | None:
    """Returns a slot of this class on this machine or, for an accepted class, any slot that can run its code."""
    substitutes = [each for each in inventory.classes() if hardware in folder.accepted and each.can_run(hardware)]
    return next((slot for each in (hardware, *substitutes) for slot in inventory.slots(each)), None)


def _check_versions(section: PulledSection, is_required: bool) -> Finding:
    """Compares a section's toolchain with the installed one. A mismatch fails only if the section `is_required`."""
    subject, pulled = f"{section.hardware}/{section.tuner}", describe_toolchain(section.toolchain)
    if section.tuner not in tuners():
        return Finding("skipped", subject, "this version of farm has no such tuner")
    installed = tuners()[section.tuner].toolchain(section.hardware)
    if installed != section.toolchain:
        detail = f"tuned with {pulled}, but this machine has {describe_toolchain(installed)}"
    elif "tvm" in installed and (problem := ffi_problem()):
        detail = problem
    else:
        return Finding("ok", subject, f"{len(section.winners)} winners for {pulled}")
    return Finding("failed" if is_required else "skipped", subject, detail)


def _check_coverage(
    item: Item, classes: list[HardwareClass], indexes: dict[HardwareClass, WorkloadIndex]
) -> Iterator[Finding]:
    """Yields a finding wherever the folder has no winner with an item's name and shape.

    The classes that have no index are left to `_check_on_device`, which discovers the exact keys.
    """
    subject = item.label
    if not any(item.is_for(hardware) for hardware in classes):
        yield Finding("failed" if item.hardware else "skipped", subject, "the folder has no class that it is tuned for")
    for hardware, index in indexes.items():
        if item.is_for(hardware) and not index.has_match(item):
            yield Finding("failed", subject, f"no winner for {hardware}")


def _check_on_device(
    node: WorkerNode, slot: Slot, plan: Plan, hardware: HardwareClass, sections: list[PulledSection]
) -> Iterator[Finding]:
    """Discovers the campaign's tasks on one class, reports those that have no winner, and reruns every winner."""
    winners = {winner.workload["key"]: winner for section in sections for winner in section.winners}
    tasks: dict[str, Task] = {}
    for item in plan.items:
        try:
            found = node.discover(item.tuner.name, slot.hardware, item.request) if item.is_for(hardware) else []
        except TaskError as error:
            yield Finding("failed", item.label, str(error))
            continue
        for task in (with_settings(each, item) for each in found):
            key = task.workload["key"]
            tasks[key] = joined(tasks[key], task) if key in tasks else task
    for key, task in tasks.items():
        if key not in winners:
            yield Finding("failed", describe_workload(task.workload), f"no winner for {hardware}")
    for key, winner in winners.items():
        subject = f"{describe_workload(winner.workload)} on {hardware}"
        try:
            yield _rerun(node, slot, subject, tasks.get(key), winner, winners)
        except (TaskError, InputError) as error:
            yield Finding("failed", subject, str(error))


def _rerun(
    node: WorkerNode,
    slot: Slot,
    subject: str,
    task: Task | None,
    winner: PulledWinner,
    winners: dict[str, PulledWinner],
) -> Finding:
    """Rebuilds, checks and times one winner, in a final of its own.

    `task` is None if the campaign did not give it, and is then rebuilt from the stored workload where possible.
    """
    task = task or node.revive(winner.workload, slot.hardware, winner.candidate)
    if task is None:
        return Finding("skipped", subject, "running it needs its code: name its campaign with --campaign")
    if task.after:
        earlier = {key: _as_winner(winners[key], slot.hardware) for key in task.after if key in winners}
        task = node.resolve(task, slot.hardware, earlier)
    record = node.final(task, slot, [winner.candidate], [digest(winner.candidate)], untuned=False).records[-1]
    node.release(winner.workload["key"], slot.hardware)
    if record["kind"] == "trial":
        return Finding("failed", subject, f"{record['outcome']}: {record.get('error')}")
    detail = f"right; {record['finalists'][0]['microseconds']:,.1f} µs now, {winner.microseconds:,.1f} µs when tuned"
    if (baseline := record["baseline"]) and baseline["name"] != "stock":
        detail += f"; {baseline['name']} takes {baseline['microseconds']:,.1f} µs"
    return Finding("ok", subject, detail)


def _as_winner(pulled: PulledWinner, hardware: HardwareClass) -> Winner:
    """Rebuilds a Winner from the part of its final that the folder keeps, for the tasks that depend on it."""
    finalist = Finalist(
        candidate=pulled.candidate, stock=pulled.stock, samples=pulled.samples, microseconds=pulled.microseconds
    )
    baseline = pulled.baseline and {"name": pulled.baseline[0], "microseconds": pulled.baseline[1], "samples": []}
    final = {"id": pulled.final, "hardware": hardware.name, "check": pulled.check, "baseline": baseline}
    named = {"workload": pulled.workload["key"], "name": pulled.workload["name"], "shape": pulled.workload["shape"]}
    return Winner(cast(Final, final | named | {"finalists": [finalist]}), [finalist])
