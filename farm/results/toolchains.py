"""Chooses which toolchain's winners to take, where a tuner has winners from several."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from farm.canonical import digest
from farm.database.task_results import TaskResult
from farm.errors import InputError
from farm.records.types import Toolchain
from farm.runtime.folder import describe_toolchain


@dataclass(frozen=True)
class WantedToolchain:
    """Holds the versions that the user asked for. With none, and without `newest`, it means what is installed."""

    versions: Mapping[str, str] = field(default_factory=dict)
    newest: bool = False

    @classmethod
    def parse(cls, texts: Iterable[str]) -> "WantedToolchain":
        """Parses texts of the form NAME=VERSION or `newest`, given separately or joined by commas."""
        parts = [part.strip() for text in texts for part in text.split(",")]
        pairs = [part.replace("==", "=").partition("=") for part in parts if part != "newest"]
        for name, sign, version in pairs:
            if not (name and version):
                raise InputError(f"toolchain {name + sign + version!r}: write NAME=VERSION, as triton=3.6.0, or newest")
        return cls({name.strip().lower(): version.strip() for name, _, version in pairs}, "newest" in parts)

    def applies_to(self, toolchain: Toolchain) -> bool:
        """Says whether the user named a version for any part of this toolchain."""
        return any(name in toolchain for name in self.versions)

    def allows(self, toolchain: Toolchain) -> bool:
        """Says whether no wanted version rules this toolchain out. 3.6 matches 3.6.0 and 3.6.1+cpu, but not 3.60."""
        return all(
            toolchain[name] == version or toolchain[name].startswith((f"{version}.", f"{version}+"))
            for name, version in self.versions.items()
            if name in toolchain
        )

    def choose(self, won: Sequence[TaskResult], installed: Toolchain | None) -> list[TaskResult]:
        """Takes one tuner's winners on one class, and returns those of a single toolchain, or none.

        That is the installed toolchain, if it is allowed and has winners. Otherwise it is the one last tuned with among
        those that match a named version. With `newest`, it is the one last tuned with among all that are allowed.
        """
        allowed = [each for each in won if self.allows(each.toolchain)]
        of_installed = [each for each in allowed if each.toolchain == installed]
        others = allowed if self.newest else [each for each in allowed if self.applies_to(each.toolchain)]
        if (of_installed and not self.newest) or not others:
            return of_installed
        latest = max(others, key=lambda each: (each.record["time"], digest(each.toolchain)))
        return [each for each in others if each.toolchain == latest.toolchain]

    def explain(self, won: Sequence[TaskResult], chosen: Sequence[TaskResult], installed: Toolchain) -> str:
        """Returns why `choose` left out the other toolchains among `won`, for the end of a message."""
        if chosen and chosen[0].toolchain != installed:
            return f"--toolchain chose {describe_toolchain(chosen[0].toolchain)}"
        if any(not self.allows(each.toolchain) for each in won):
            return f"--toolchain asks for {describe_toolchain(dict(self.versions))}"
        return f"this machine has {describe_toolchain(installed)} (see --toolchain)"
