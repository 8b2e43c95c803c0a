"""Turns a campaign into a list of work, with no cluster or GPU and without running the user's code."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from farm.campaign.document import Document, read_document
from farm.campaign.sampling import DrawLimit
from farm.campaign.schema import Campaign, parse_campaign, parse_entry
from farm.canonical import Json, canonical
from farm.errors import InputError
from farm.hardware.classes import HardwareClass, selector_kind
from farm.records.labels import label, normalize_name, operator_options
from farm.records.types import Workload, names_of
from farm.tuners.entry import Budget, Entry, Section, Timeouts
from farm.tuners.protocol import Request, Tuner
from farm.tuners.sources import Sources

MAX_REQUESTS = 10_000

SectionT = TypeVar("SectionT", bound=Section)


@dataclass(frozen=True, eq=False)
class Item:
    """Holds one request to a tuner, usually one shape of an entry, with the settings that apply to it."""

    place: str  # the entry's file and line, for messages
    tuner: Tuner
    request: Request
    hardware: tuple[str, ...]  # selectors; none means every real class that the tuner supports
    threads: tuple[int, ...]
    budget: Budget
    timeouts: Timeouts
    weight: float
    common: int = 0  # the entry's `common` key, or 0
    share: float | None = None  # the entry's, of a captured program's time

    @property
    def options(self) -> Json:
        """Returns a built-in operator's dtype, bias and activation. Other entries have none until their code runs."""
        return operator_options(self.request.spec)

    @property
    def label(self) -> str:
        return label(self.request.name, self.request.shape, self.options)

    def is_for(self, hardware: HardwareClass) -> bool:
        """Says whether the item is to be tuned on a class. One that is named exactly counts whatever `threads` says."""
        selector_matches = any(map(hardware.matches, self.hardware)) if self.hardware else True
        threads_match = hardware.kind != "cpu" or not self.threads or hardware.threads in self.threads
        return (
            selector_matches and hardware.kind in self.tuner.kinds and (threads_match or hardware.name in self.hardware)
        )

    def matches_workload(self, workload: Workload) -> bool:
        """Says whether a workload looks like one of this request's, which are named NAME or NAME/KERNEL.

        It compares names, shapes and operator options, since keys are known only once the user's code has run.
        """
        ours, theirs = self.request.spec.get("operator"), workload["definition"].get("operator")
        if ours and theirs and any(ours[option] != theirs[option] for option in ("op", "dtype", "bias", "activation")):
            return False
        return workload["tuner"] == self.tuner.name and any(
            f"{each['name']}/".startswith(f"{self.request.name}/") and self.has_shape(each["shape"])
            for each in names_of(workload)
        )

    def has_shape(self, shape: Json) -> bool:
        """Says whether a workload's shape covers every size that the request gives."""
        return all(covers(shape.get(key), value) for key, value in self.request.shape.items())


@dataclass(frozen=True)
class Plan:
    """Holds a campaign's name, its items, and the source and data files that workers need."""

    name: str
    items: list[Item]
    sources: Sources
    max_slots: int | None = None  # of each hardware class

    @cached_property
    def groups(self) -> list[list[Item]]:
        """Returns the items in groups that have one tuner and ask for the same hardware.

        The first of a group says where all of it can run, so placing a campaign on a node does not grow with its size.
        """
        groups: dict[object, list[Item]] = {}
        for item in self.items:
            groups.setdefault((item.tuner.name, item.hardware, item.threads), []).append(item)
        return list(groups.values())


def covers(tuned: Any, asked: Any) -> bool:
    """Says whether a tuned size equals the requested one, or is a bucket that contains it."""
    if is_bucket(tuned) and isinstance(asked, int):
        return tuned["from"] <= asked <= tuned["to"]
    return tuned == asked


def is_bucket(size: Any) -> bool:
    return isinstance(size, dict) and size.keys() == {"from", "to"}


def plan_campaign(campaign: str | os.PathLike[str] | Mapping[str, Any]) -> Plan:
    """Plans a campaign from a file, or from a mapping with the same keys. Raises InputError if it is invalid.

    Paths in a file are relative to its folder, and those in a mapping to the working directory.
    """
    if isinstance(campaign, Mapping):
        document, folder = Document("campaign", dict(campaign)), Path()
    else:
        document, folder = read_document(Path(campaign)), Path(campaign).parent
    settings, sources = parse_campaign(document), Sources(folder.resolve())
    _attach_files(settings.files or [], sources, document)
    too_many = f"a campaign may have at most {MAX_REQUESTS:,} shapes in all"
    if len(settings.workloads) > MAX_REQUESTS:
        raise InputError(f"{document.place(('workloads', MAX_REQUESTS))}: {too_many}")
    items: list[Item] = []
    limit = DrawLimit()
    for index, value in enumerate(settings.workloads):
        tuner, entry = parse_entry(value, document, ("workloads", index), limit)
        place = document.place(("workloads", index))
        if len(getattr(entry, "shapes", None) or ()) > MAX_REQUESTS:
            raise InputError(f"{place}: {too_many}")
        try:
            items += _entry_items(settings, tuner, entry, sources, place)
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        if len(items) > MAX_REQUESTS:
            raise InputError(f"{place}: {too_many}")
    name = normalize_name(settings.name or "") or normalize_name(Path(document.name).stem)
    return Plan(name, items, sources, settings.max_slots)


def _attach_files(patterns: list[str], sources: Sources, document: Document) -> None:
    """Adds the data files that match the campaign's `files` patterns to those that workers get."""
    for index, pattern in enumerate(patterns):
        try:
            matches = [path for path in sources.root.glob(pattern) if path.is_file()]
        except (ValueError, IndexError, NotImplementedError, OSError):
            raise InputError(
                f"{document.place(('files', index))}: {pattern!r} is not a relative pattern such as data/**/*.npy"
            ) from None
        if not matches:
            raise InputError(f"{document.place(('files', index))}: no file in {sources.root} matches {pattern!r}")
        for path in matches:
            sources.attach(str(path.relative_to(sources.root)))


def _entry_items(settings: Campaign, tuner: Tuner, entry: Entry, sources: Sources, place: str) -> list[Item]:
    """Returns an item for each request of an entry. The entry's settings override the campaign's.

    Hardware that the tuner cannot use is an error if the entry names it, or if the campaign names no other.
    """
    asked = entry.hardware or settings.hardware or []
    usable = tuple(dict.fromkeys(selector for selector in asked if selector_kind(selector) in tuner.kinds))
    unusable = [selector for selector in asked if selector not in usable]
    if unusable and (entry.hardware or not usable):
        raise InputError(f"this entry runs on {' or '.join(tuner.kinds)}, not on {', '.join(unusable)}")
    threads = tuple(dict.fromkeys(entry.threads or settings.threads or ()))
    budget, timeouts = (
        _with_overrides(settings.budget, entry.budget),
        _with_overrides(settings.timeouts, entry.timeouts),
    )
    requests = tuner.plan(entry, sources)
    for request in requests:
        try:
            canonical(request.shape)
        except ValueError:
            raise InputError(f"shape {request.shape}: a number must be finite, or be passed as text") from None
    return [
        Item(place, tuner, request, usable, threads, budget, timeouts, entry.weight, entry.common or 0, entry.share)
        for request in requests
    ]


def _with_overrides(general: SectionT, specific: SectionT) -> SectionT:
    return general.model_copy(update=specific.model_dump(exclude_none=True))
