"""Defines the `inductor:` entry of a campaign."""

import math
from dataclasses import asdict
from itertools import pairwise
from typing import Literal

from pydantic import Field, JsonValue, field_validator

from farm.errors import suggestion
from farm.runtime.inductor.recipes import SETTINGS, check_setting
from farm.tuners.entry import Count, Entry, OneOrMore, Shape
from farm.tuners.protocol import Request
from farm.tuners.ranges import Bounds, Ranges, ranged_shapes, regions
from farm.tuners.sources import Sources, require_callable_with

_PART_RATIO = 16  # a range is cut if its ends are further apart than this factor
_MOST_PARTS = 3


class InductorEntry(Entry):
    """Tunes a model for torch.compile's default backend, Inductor."""

    inductor: str = Field(description="file.py:name of a function of the shape that returns (module, example inputs).")
    shapes: OneOrMore[Shape] = Field([{}])
    ranges: Ranges | None = None
    training: bool = Field(False, description="Whether to tune the forward and the backward pass, in train mode.")
    autocast: Literal["bfloat16", "float16"] | None = Field(
        None, description="The dtype of a torch.autocast around the program's call of the compiled model."
    )
    space: dict[str, OneOrMore[JsonValue]] | None = Field(
        None, description="Fusion settings and the values to try, in place of those that the farm picks."
    )
    gemm_trials: Count | None = Field(None, description="At most this many of the budget's trials for each GEMM.")
    fusion_trials: Count | None = Field(None, description="At most this many for the whole model.")
    attention_trials: Count | None = Field(None, description="At most this many for each FlexAttention kernel.")
    launch_trials: Count | None = Field(None, description="At most this many for the generated kernels' launches.")

    @field_validator("space")
    @classmethod
    def _known_settings(cls, space: dict[str, list[JsonValue]] | None) -> dict[str, list[JsonValue]] | None:
        for name, values in (space or {}).items():
            if name not in SETTINGS:
                raise ValueError(f"unknown setting {name!r}{suggestion(name, SETTINGS)}")
            for value in values:
                check_setting(name, value)
        return space

    def requests(self, sources: Sources) -> list[Request]:
        """Returns a request for each listed shape, and one for each part of the ranges."""
        definition, name = sources.model(self.inductor), self.name or self.inductor.rpartition(":")[2]
        spec = self.model_dump(mode="json", include={"inductor", "space", "gemm_trials", "fusion_trials"})
        spec |= self.model_dump(
            include={"training", "autocast", "attention_trials", "launch_trials"}, exclude_defaults=True
        )
        if not self.ranges:
            for shape in self.shapes:
                require_callable_with(definition, self.inductor, shape)
            return [Request(name, shape, spec) for shape in self.shapes]
        requests: list[Request] = []
        for ranged in ranged_shapes(definition, self.inductor, self.ranges, self.shapes):
            parts = [ranged.within(part) for region in regions(ranged.bounds) for part in _cut(region)]
            listed = (ranged.fixed | sizes for sizes in ranged.listed)
            requests += (Request(name, shape, spec) for shape in listed if all(shape != x.shape for x in parts))
            requests += (Request(name, part.shape, spec | {"range": asdict(part)}) for part in parts)
        return requests


def _cut(bounds: Bounds) -> list[Bounds]:
    """Cuts the widest range at powers of two, into parts that are tuned apart. Serving joins those with one recipe."""
    ratios = {name: high / max(low, 1) for name, (low, high) in bounds.items()}
    name = max(ratios, key=ratios.__getitem__)
    (low, high), ratio = bounds[name], ratios[name]
    count = min(math.ceil(math.log2(max(ratio, 1)) / math.log2(_PART_RATIO)), _MOST_PARTS)
    cuts = [2 ** round(math.log2(low * ratio ** (step / count))) for step in range(1, count)]
    return [{**bounds, name: (last + 1, end)} for last, end in pairwise([low - 1, *cuts, high])]
