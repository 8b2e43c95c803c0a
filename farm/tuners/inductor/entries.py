"""Defines the `inductor:` entry of a campaign."""

from pydantic import Field, JsonValue, field_validator

from farm.errors import suggestion
from farm.runtime.inductor.recipes import SETTINGS, check_setting
from farm.tuners.entry import Count, Entry, OneOrMore, Shape
from farm.tuners.protocol import Request
from farm.tuners.sources import Sources, require_callable_with


class InductorEntry(Entry):
    """Tunes a model for torch.compile's default backend, Inductor."""

    inductor: str = Field(description="file.py:name of a function of the shape that returns (module, example inputs).")
    shapes: OneOrMore[Shape] = Field([{}])
    space: dict[str, OneOrMore[JsonValue]] | None = Field(
        None, description="Fusion settings and the values to try, in place of those that the farm picks."
    )
    gemm_trials: Count | None = Field(None, description="At most this many of the budget's trials for each GEMM.")
    fusion_trials: Count | None = Field(None, description="At most this many for the whole model.")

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
        definition = sources.function(self.inductor)
        for shape in self.shapes:
            require_callable_with(definition, self.inductor, shape)
        spec = self.model_dump(mode="json", include={"inductor", "space", "gemm_trials", "fusion_trials"})
        return [Request(self.name or self.inductor.rpartition(":")[2], shape, spec) for shape in self.shapes]
