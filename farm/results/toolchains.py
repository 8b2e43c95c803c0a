"""Which of a tuner's toolchains the user means."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from farm.canonical import digest
from farm.database.task_results import TaskResult
from farm.errors import InputError
from farm.records.types import Toolchain


@dataclass(frozen=True)
class WantedToolchain:
    versions: Mapping[str, str] = field(default_factory=dict)
    newest: bool = False

    @classmethod
    def parse(cls, texts: Iterable[str]) -> "WantedToolchain":
        """From NAME=VERSION and `newest`, apart or joined by commas."""
        parts = [part.strip() for text in texts for part in text.split(",")]
        pairs = [part.replace("==", "=").partition("=") for part in parts if part != "newest"]
        for name, sign, version in pairs:
            if not (name and version):
                raise InputError(f"toolchain {name + sign + version!r}: write NAME=VERSION, as triton=3.6.0, or newest")
        return cls({name.strip().lower(): version.strip() for name, _, version in pairs}, "newest" in parts)

    def concerns(self, toolchain: Toolchain) -> bool:
        return any(name in toolchain for name in self.versions)

    def allows(self, toolchain: Toolchain) -> bool:
        """3.6 stands for 3.6.0 and 3.6.1+cpu, but not for 3.60."""
        return all(
            toolchain[name] == version or toolchain[name].startswith((f"{version}.", f"{version}+"))
            for name, version in self.versions.items()
            if name in toolchain
        )

    def choose(self, won: Sequence[TaskResult], installed: Toolchain | None) -> list[TaskResult]:
        """Of one tuner's winners on one class, those of one toolchain: the installed one, unless another is wanted."""
        allowed = [each for each in won if self.allows(each.toolchain)]
        present = [each for each in allowed if each.toolchain == installed]
        others = allowed if self.newest else [each for each in allowed if self.concerns(each.toolchain)]
        if (present and not self.newest) or not others:
            return present
        latest = max(others, key=lambda each: (each.record["time"], digest(each.toolchain)))
        return [each for each in others if each.toolchain == latest.toolchain]
