"""A hardware class is all that a timing depends on. Its name alone says everything about it."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from farm.errors import InputError

Kind = Literal["cpu", "cuda", "interpreter"]

SELECTORS = ("cpu", "avx2", "avx512", "cuda", "interpreter")
_VECTOR_LEVELS = ("base", "avx2", "avx512")

_CPU_NAME = re.compile(r"cpu-([a-z0-9_]+)-([a-z0-9_]+)-([1-9]\d*)t")
_CUDA_NAME = re.compile(r"cuda-([a-z0-9.-]+)-sm(\d+)(\d)")


@dataclass(frozen=True)
class HardwareClass:
    kind: Kind
    product: str = ""  # a CPU's microarchitecture, or a GPU's product name with its MIG profile
    features: tuple[str, ...] = ()  # the vector level (base, avx2, avx512, neon), then vnni, bf16, amx
    threads: int = 1
    capability: tuple[int, int] = (0, 0)

    @property
    def name(self) -> str:
        if self.kind == "cpu":
            return f"cpu-{self.product}-{'_'.join(self.features)}-{self.threads}t"
        if self.kind == "cuda":
            return f"cuda-{self.product}-sm{self.capability[0]}{self.capability[1]}"
        return "interpreter"

    @property
    def device(self) -> str:
        """The torch device that its tensors live on."""
        return "cuda" if self.kind == "cuda" else "cpu"

    def with_threads(self, threads: int) -> "HardwareClass":
        return replace(self, threads=threads) if self.kind == "cpu" else self

    def matches(self, selector: str) -> bool:
        if selector in _VECTOR_LEVELS:
            return selector in self.features
        return selector in (self.kind, self.name)

    def can_run(self, other: "HardwareClass") -> bool:
        """Whether code tuned for `other` uses only instructions that this class has."""
        if self.kind != other.kind:
            return False
        available = set(self.features)
        if self.features and self.features[0] in _VECTOR_LEVELS:
            available.update(_VECTOR_LEVELS[: _VECTOR_LEVELS.index(self.features[0])])
        return available.issuperset(other.features) and self.capability >= other.capability

    def __str__(self) -> str:
        return self.name


INTERPRETER = HardwareClass("interpreter")


def cuda_class(device_name: str, capability: tuple[int, int]) -> HardwareClass:
    """From the name that CUDA gives a device, which includes its MIG profile."""
    product = re.sub(r"[^a-z0-9.]+", "-", device_name.lower().removeprefix("nvidia")).strip("-")
    return HardwareClass("cuda", product, capability=capability)


def parse_class(name: str) -> HardwareClass:
    if name == "interpreter":
        return INTERPRETER
    if match := _CPU_NAME.fullmatch(name):
        return HardwareClass("cpu", match[1], tuple(match[2].split("_")), int(match[3]))
    if match := _CUDA_NAME.fullmatch(name):
        return HardwareClass("cuda", match[1], capability=(int(match[2]), int(match[3])))
    raise InputError(
        f"unknown hardware {name!r}: use {', '.join(SELECTORS)}, or an exact class as `farm nodes` prints it"
    )


def selector_kind(selector: str) -> Kind:
    """Raises InputError for what is neither a selector nor a class name."""
    if selector in ("cpu", "avx2", "avx512"):
        return "cpu"
    return "cuda" if selector == "cuda" else parse_class(selector).kind


def parse_selector(text: str) -> str:
    """A selector or a class name as people write it. Raises InputError for anything else."""
    selector = text.strip().lower().replace("avx-", "avx")
    selector_kind(selector)
    return selector
