"""Loads the heuristics of a pulled folder, and finds the one that applies to a device and toolchain."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from farm.canonical import Json
from farm.errors import InputError, MissError
from farm.hardware.classes import INTERPRETER, HardwareClass, parse_class
from farm.hardware.devices import device_class
from farm.records.types import Candidate, Toolchain
from farm.runtime.folder import PulledFolder, describe_toolchain
from farm.runtime.heuristics.features import is_number
from farm.runtime.heuristics.model import MODEL_FORMAT, HeuristicModel, Prediction
from farm.runtime.heuristics.subjects import AUTOHEURISTIC, Subject
from farm.runtime.inductor.toolchain import toolchain as inductor_toolchain
from farm.runtime.triton.toolchain import toolchain as triton_toolchain

FOLDER = "heuristics"


@dataclass(frozen=True)
class Heuristic:
    """Holds one kernel's model for one hardware class and toolchain.

    Its choices are predicted: none was checked on the shape that it is asked about.
    """

    subject: Subject
    hardware: HardwareClass
    toolchain: Toolchain
    model: HeuristicModel
    oversized: list[Candidate]  # its configs that did not build, or did not fit the device, at some shape
    metadata: Json  # the metadata of the AutoHeuristic logs that it was learned from, if any
    record: str  # the id of its record
    spans: Sequence[Json] = ()  # for each config, {name: [minimum, maximum]} over the shapes where it passed a check

    @classmethod
    def of(cls, record: Json) -> "Heuristic":
        subject = Subject(record["tuner"], record["subject"], record["name"])
        return cls(
            subject,
            parse_class(record["hardware"]),
            record["toolchain"],
            HeuristicModel(**record["model"]),
            record["oversized"],
            record["metadata"],
            record["id"],
            record.get("spans", ()),
        )

    def is_within_span(self, config: Candidate, context: Json) -> bool:
        """Tells whether each number of the shape lies in the range over which `config` passed its checks."""
        span = self.spans[self.model.configs.index(config)] if self.spans else {}
        return all(low <= context[name] <= high for name, (low, high) in span.items() if is_number(context.get(name)))

    def why_inapplicable(self, hardware: HardwareClass, toolchain: Toolchain) -> str | None:
        """Returns why the heuristic does not apply to this class and toolchain, or None if it does.

        AutoHeuristic's logs name no toolchain, and identify a GPU only by its capability and shared memory. So a model
        learned from them applies to every class of the same capability.
        """
        if self.subject.tuner == AUTOHEURISTIC and hardware.capability == self.hardware.capability:
            return None
        if hardware != self.hardware:
            return f"it was learned on {self.hardware}, not on {hardware}"
        if toolchain != self.toolchain:
            return f"it was learned with {describe_toolchain(self.toolchain)}, not {describe_toolchain(toolchain)}"
        return None


class Heuristics:
    """Gives access to all heuristics of a pulled folder, which it parses on first use."""

    def __init__(self, folder: PulledFolder) -> None:
        self._folder = folder

    @cached_property
    def all(self) -> list[Heuristic]:
        """Lists the folder's heuristics. One in a later format is skipped, so that the winners still serve."""
        found = []
        for name in (name for name in self._folder.files if name.split("/")[1] == FOLDER):
            try:
                if (record := json.loads(self._folder.files[name]))["format"] == MODEL_FORMAT:
                    found.append(Heuristic.of(record))
            except (KeyError, TypeError, ValueError, RecursionError) as error:
                raise InputError(f"{self._folder.path} is damaged: {name} is malformed ({error!r})") from None
        return found

    def find(self, subject: Subject, hardware: HardwareClass, toolchain: Toolchain) -> tuple[Heuristic | None, str]:
        """Returns the subject's heuristic for this class and toolchain, or None and the reason why none applies.

        The reason is empty if the subject has no heuristic at all.
        """
        reason = ""
        for heuristic in self.all:
            if (heuristic.subject.tuner, heuristic.subject.key) == (subject.tuner, subject.key):
                reason = heuristic.why_inapplicable(hardware, toolchain) or ""
                if not reason:
                    return heuristic, ""
        return None, reason


class LoadedHeuristic:
    """Lets a program query one heuristic directly. `farm.load_heuristic` returns it.

    One that was learned on another class or toolchain is unsure of every shape.
    """

    def __init__(self, heuristic: Heuristic, why_inapplicable: str | None) -> None:
        self._heuristic, self._why_inapplicable = heuristic, why_inapplicable
        self._constants = constants(heuristic.model)
        self._names = set(argument_names(heuristic.model))

    def predict(self, *, top_k: int = 1, **shape: Any) -> Prediction:
        """Returns up to `top_k` configs for the shape, best first, or none and the reason.

        An argument that never varied in training may be left out. A dtype may be given as an object or as its string.
        """
        if type(top_k) is not int or top_k < 1:
            raise InputError(f"top_k is {top_k!r}: use a whole number, 1 or more")
        if unknown := shape.keys() - self._names:
            raise InputError(f"the heuristic knows {', '.join(sorted(self._names))}, not {min(unknown)!r}")
        if self._why_inapplicable:
            return Prediction([], self._why_inapplicable)
        given = {name: str(value) if type(value).__name__ == "dtype" else value for name, value in shape.items()}
        configs, unsure, aligned = self._heuristic.model.predict(self._constants | given, top_k)
        return Prediction([dict(config) for config in configs], unsure, aligned)

    def register(self) -> Any:
        """Makes it the first LearnedHeuristic that Inductor's AutoHeuristic consults under its name, and returns it."""
        from farm.runtime.inductor.autoheuristic import register

        return register(self._heuristic)


def load_heuristic(directory: str | os.PathLike[str], name: str, *, hardware: str | None = None) -> LoadedHeuristic:
    """Loads the heuristic of the kernel or operator `name` from a pulled folder.

    It is for this process's device, unless `hardware` names a class. Raises MissError if the folder has no heuristic of
    that name.
    """
    pulled = Heuristics(PulledFolder(directory)).all
    if not (named := [each for each in pulled if each.subject.name == name]):
        names = ", ".join(sorted({each.subject.name for each in pulled})) or "none: see `farm learn`"
        raise MissError(f"{directory} holds no heuristic for {name}; it has {names}")
    here = parse_class(hardware) if hardware else current_class()
    reasons = [(each, each.why_inapplicable(here, installed_toolchain(each.subject.tuner, here))) for each in named]
    # Prefer one that applies, then one of this very class, then the last in the folder.
    heuristic, reason = min(reversed(reasons), key=lambda pair: (pair[1] is not None, pair[0].hardware != here))
    return LoadedHeuristic(heuristic, reason)


def current_class() -> HardwareClass:
    """Returns the class that this process runs kernels on: Triton's interpreter, its GPU, or else the CPU."""
    if os.environ.get("TRITON_INTERPRET") == "1":
        return INTERPRETER
    import torch

    return device_class("cuda" if torch.cuda.is_available() else "cpu")


def installed_toolchain(tuner: str, hardware: HardwareClass) -> Toolchain:
    return triton_toolchain(hardware) if tuner == "triton" else inductor_toolchain(hardware)


def argument_names(model: HeuristicModel) -> list[str]:
    return sorted({name for region in model.regions for name in (*region["when"], *region["ranges"])})


def constants(model: HeuristicModel) -> Json:
    """Returns the arguments that had a single value throughout training, with those values."""
    first, *others = (
        region["when"] | {name: low for name, (low, high, _) in region["ranges"].items() if low == high}
        for region in model.regions
    )
    return {name: value for name, value in first.items() if all((name, value) in other.items() for other in others)}
