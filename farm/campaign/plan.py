"""The work that a campaign asks for, found with no cluster, GPU or user code."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from farm.campaign.document import Document, read_document
from farm.campaign.schema import Campaign, parse_campaign, parse_entry
from farm.canonical import Json, canonical
from farm.errors import InputError
from farm.hardware.classes import HardwareClass, selector_kind
from farm.records.labels import as_typed, label, operator_options
from farm.records.types import Workload, names_of
from farm.tuners.entry import Budget, Entry, Section, Timeouts
from farm.tuners.protocol import Request, Tuner
from farm.tuners.sources import Sources

MOST_REQUESTS = 10_000

S = TypeVar("S", bound=Section)


@dataclass(frozen=True, eq=False)
class Item:
    """One request, with the settings that hold for it."""

    place: str
    tuner: Tuner
    request: Request
    hardware: tuple[str, ...]  # selectors; none means every real class that the tuner supports
    threads: tuple[int, ...]
    budget: Budget
    timeouts: Timeouts
    weight: float
    common: int = 0

    @property
    def options(self) -> Json:
        """Only a built-in operator's are known before its code has run."""
        return operator_options(self.request.spec)

    @property
    def label(self) -> str:
        return label(self.request.name, self.request.shape, self.options)

    def is_for(self, hardware: HardwareClass) -> bool:
        named = any(map(hardware.matches, self.hardware)) if self.hardware else True
        with_its_threads = hardware.kind != "cpu" or not self.threads or hardware.threads in self.threads
        return named and hardware.kind in self.tuner.kinds and (with_its_threads or hardware.name in self.hardware)

    def is_origin_of(self, workload: Workload) -> bool:
        """Whether a workload looks like one of this request's, which are named NAME or NAME/KERNEL."""
        ours, theirs = self.request.spec.get("operator"), workload["definition"].get("operator")
        if ours and theirs and any(ours[option] != theirs[option] for option in ("op", "dtype", "bias", "activation")):
            return False
        return workload["tuner"] == self.tuner.name and any(
            f"{each['name']}/".startswith(f"{self.request.name}/") and self.has_shape(each["shape"])
            for each in names_of(workload)
        )

    def has_shape(self, shape: Json) -> bool:
        return all(_covers(shape.get(key), value) for key, value in self.request.shape.items())


@dataclass(frozen=True)
class Plan:
    name: str
    items: list[Item]
    sources: Sources


def _covers(tuned: Any, asked: Any) -> bool:
    """A workload's shape may give a size as a bucket."""
    if isinstance(tuned, dict) and tuned.keys() == {"from", "to"} and isinstance(asked, int):
        return tuned["from"] <= asked <= tuned["to"]
    return tuned == asked


def plan_campaign(campaign: str | os.PathLike[str] | Mapping[str, Any]) -> Plan:
    """From a file, or from the same keys as a mapping, whose files are relative to the working directory."""
    if isinstance(campaign, Mapping):
        document, folder = Document("campaign", dict(campaign)), Path()
    else:
        document, folder = read_document(Path(campaign)), Path(campaign).parent
    whole, sources = parse_campaign(document), Sources(folder.resolve())
    for index, pattern in enumerate(whole.files or ()):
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
    items: list[Item] = []
    for index, value in enumerate(whole.workloads):
        tuner, entry = parse_entry(value, document, ("workloads", index))
        place = document.place(("workloads", index))
        try:
            items += _items(whole, tuner, entry, sources, place)
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        if len(items) > MOST_REQUESTS:
            raise InputError(f"{place}: a campaign may have at most {MOST_REQUESTS:,} shapes in all")
    return Plan(as_typed(whole.name or "") or as_typed(Path(document.name).stem), items, sources)


def _items(whole: Campaign, tuner: Tuner, entry: Entry, sources: Sources, place: str) -> list[Item]:
    asked = entry.hardware or whole.hardware or []
    usable = tuple(dict.fromkeys(selector for selector in asked if selector_kind(selector) in tuner.kinds))
    unusable = [selector for selector in asked if selector not in usable]
    if unusable and (entry.hardware or not usable):
        raise InputError(f"this entry runs on {' or '.join(tuner.kinds)}, not on {', '.join(unusable)}")
    threads = tuple(dict.fromkeys(entry.threads or whole.threads or ()))
    budget, timeouts = _overlaid(whole.budget, entry.budget), _overlaid(whole.timeouts, entry.timeouts)
    requests = tuner.plan(entry, sources)
    for request in requests:
        try:
            canonical(request.shape)
        except ValueError:
            raise InputError(f"shape {request.shape}: a number must be finite, or be passed as text") from None
    return [
        Item(place, tuner, request, usable, threads, budget, timeouts, entry.weight, entry.common or 0)
        for request in requests
    ]


def _overlaid(general: S, specific: S) -> S:
    return general.model_copy(update=specific.model_dump(exclude_none=True))
