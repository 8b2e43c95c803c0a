"""Reads and writes the pulled folder, which holds the winners that a deployment serves.

It is plain JSON with a checksum for each file, so reading it needs no package and runs no code. manifest.json lists the
files, and CLASS/TUNER/winners.json holds each section's winners.
"""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path

from farm.canonical import Json, digest
from farm.errors import InputError
from farm.hardware.classes import HardwareClass, parse_class
from farm.records.types import Candidate, Check, Toolchain, Workload
from farm.runtime.own_files import Checksums, checksum, current_file, pause_updates, update_folder

FOLDER_FORMAT = 1
MANIFEST = "manifest.json"
_WINNERS = "winners.json"
_PATH_IN_SUBFOLDER = re.compile(r"\w[^/\\\0]*(/\w[^/\\\0]*)+")


@dataclass(frozen=True)
class PulledWinner:
    """Holds one workload's winner. Its field names are the keys in winners.json, so they cannot change."""

    workload: Workload
    candidate: Candidate
    microseconds: float
    baseline: tuple[str, float] | None = None  # its name and microseconds
    check: Check = field(default_factory=lambda: Check(kind="unchecked", digest="", inputs=[]))
    stock: bool = False  # whether the winner is a stock candidate
    best_stock: Candidate | None = None  # the fastest stock candidate in its final
    samples: list[float] = field(default_factory=list)
    final: str = ""  # the id of the final that it comes from
    # If the winner is a template, which other tools cannot read: the final's fastest other candidate, and its time.
    exported: tuple[Candidate, float] | None = None


@dataclass(frozen=True)
class PulledSection:
    """Holds one tuner's winners on one class, all from one toolchain. It is stored under CLASS/TUNER."""

    hardware: HardwareClass
    tuner: str
    toolchain: Toolchain
    winners: Sequence[PulledWinner]
    fields: Json = field(default_factory=dict)  # what the tuner's `export` returned


@dataclass(frozen=True)
class ServedWinners:
    """Holds the winners that a folder has for one tuner on one device, or the reason why it has none."""

    by_key: dict[str, PulledWinner]  # by workload key
    hardware: HardwareClass  # the class that they were tuned on
    path: Path  # of their section
    why_empty: str | None = None
    fields: Json = field(default_factory=dict)


class PulledFolder:
    """Holds a checked copy of a pulled folder in memory, which a later pull does not change.

    Raises InputError if the folder is missing, damaged or in a newer format.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        try:
            self._load()
        except InputError:  # a pull may have updated the folder while it was being read
            with pause_updates(self.path):
                self._load()

    def winners(self, tuner: str, hardware: HardwareClass, toolchain: Toolchain) -> ServedWinners:
        """Returns a tuner's winners for a device, which must be from exactly this toolchain.

        They are those of `hardware` itself or, failing that, of the first accepted class whose code it can run.
        """
        eligible = [hardware, *(other for other in self.accepted if hardware.can_run(other))]
        present = [other for other in eligible if (other, tuner) in self._entries]
        for other in present:
            if self._entries[other, tuner]["toolchain"] == toolchain:
                section = self._section(other, tuner)
                by_key = {winner.workload["key"]: winner for winner in section.winners}
                return ServedWinners(by_key, other, self.path / other.name / tuner, fields=section.fields)
        if present:
            pulled = describe_toolchain(self._entries[present[0], tuner]["toolchain"])
            why = f"holds {tuner} winners for {pulled}, but this process has {describe_toolchain(toolchain)}"
        elif others := [other.name for other, name in self._entries if name == tuner]:
            why = f"holds {tuner} winners for {', '.join(others)}, but this device is {hardware}"
        else:
            why = f"holds no {tuner} winners"
        return ServedWinners({}, hardware, self.path / hardware.name / tuner, f"{self.path} {why}")

    def sections(self) -> list[PulledSection]:
        return [self._section(hardware, tuner) for hardware, tuner in self._entries]

    def _load(self) -> None:
        """Reads the manifest and every file that it lists, and checks their checksums."""
        manifest = _read_manifest(self.path)
        self.digest: str = manifest.pop("checksum", "")
        try:
            if digest(manifest) != self.digest:
                raise ValueError(f"{MANIFEST} does not match its checksum")
            self.classes = [parse_class(name) for name in manifest["classes"]]
            self.accepted = [parse_class(name) for name in manifest["accepted"]]
            self._entries = {
                (hardware, tuner): {"toolchain": dict(entry["toolchain"]), "fields": dict(entry["fields"])}
                for hardware in self.classes
                for tuner, entry in manifest["classes"][hardware.name].items()
            }
            self.files = {name: self._read(name, expected) for name, expected in manifest["files"].items()}
            for hardware, tuner in self._entries:
                if (name := f"{hardware}/{tuner}/{_WINNERS}") not in self.files:
                    raise ValueError(f"{name} is not listed in {MANIFEST}")
        except (OSError, ValueError, InputError) as error:
            raise self._damaged(str(error)) from None
        except (KeyError, TypeError, AttributeError) as error:
            raise self._damaged(f"{MANIFEST} is malformed ({error!r})") from None

    def _read(self, name: str, expected: str) -> bytes:
        file = Path(os.path.realpath(current_file(self.path, name)))
        if not _PATH_IN_SUBFOLDER.fullmatch(name) or not file.is_relative_to(self.path.resolve()):
            raise ValueError(f"{name} leads outside the folder")
        if not file.is_file():
            raise ValueError(f"{name} is missing")
        content = file.read_bytes()
        if checksum(content) != expected:
            raise ValueError(f"{name} does not match its checksum")
        return content

    def _section(self, hardware: HardwareClass, tuner: str) -> PulledSection:
        name, entry = f"{hardware}/{tuner}/{_WINNERS}", self._entries[hardware, tuner]
        try:
            winners = [_decode_winner(winner) for winner in json.loads(self.files[name])]
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise self._damaged(f"{name} is malformed ({error!r})") from None
        return PulledSection(hardware, tuner, entry["toolchain"], winners, entry["fields"])

    def _damaged(self, cause: str) -> InputError:
        return InputError(f"{self.path} is damaged: {cause}. Delete what is damaged, and pull again.")


def describe_toolchain(toolchain: Toolchain) -> str:
    return ", ".join(f"{name} {version}" for name, version in sorted(toolchain.items()))


def _read_manifest(path: Path) -> Json:
    """Returns a folder's manifest, without checking any checksum.

    Raises InputError unless it is farm's, in a format that this version reads.
    """
    if not (file := current_file(path, MANIFEST)).is_file():
        cause = f"it has no {MANIFEST}" if path.exists() else "it does not exist"
        raise InputError(f"{path} is not a pulled folder: {cause}. `farm pull-database --out DIR` writes one.")
    try:
        manifest = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: cannot read {MANIFEST} ({error})") from None
    if not isinstance(manifest, dict) or manifest.get("format") != "farm" or "format_version" not in manifest:
        raise InputError(f"{path} is not a pulled folder: its {MANIFEST} is not farm's")
    if manifest["format_version"] != FOLDER_FORMAT:
        raise InputError(
            f"{path} has format version {manifest['format_version']!r}, newer than the {FOLDER_FORMAT} "
            "that this farm reads: upgrade farm"
        )
    return manifest


def write_folder(
    path: str | os.PathLike[str],
    sections: Iterable[PulledSection],
    *,
    accepted: Sequence[HardwareClass] = (),
    files: Mapping[str, bytes] | None = None,
) -> PulledFolder:
    """Writes or updates a pulled folder, all or nothing. Whatever else is in it stays as it is.

    Equal winners give equal bytes. `files` are any others to write and list in the manifest, by their path in the
    folder, such as CLASS/heuristics/NAME.json.
    """
    contents = dict(files or {})
    classes: Json = {}
    for section in sections:
        entry = {"toolchain": section.toolchain, "winners": len(section.winners), "fields": section.fields}
        classes.setdefault(section.hardware.name, {})[section.tuner] = entry
        ordered = sorted(section.winners, key=lambda winner: winner.workload["key"])
        lines = ",\n".join(json.dumps(_encode_winner(winner), sort_keys=True) for winner in ordered)
        contents[f"{section.hardware}/{section.tuner}/{_WINNERS}"] = f"[\n{lines}\n]\n".encode()
    if outside := [name for name in contents if not _PATH_IN_SUBFOLDER.fullmatch(name)]:
        raise InputError(f"{outside[0]} is not a path inside a class's folder")
    manifest = {
        "format": "farm",
        "format_version": FOLDER_FORMAT,
        "classes": classes,
        "accepted": [hardware.name for hardware in accepted],
        "files": {name: checksum(content) for name, content in contents.items()},
    }
    text = json.dumps(manifest | {"checksum": digest(manifest)}, indent=2, sort_keys=True)
    update_folder(Path(path).expanduser(), contents | {MANIFEST: f"{text}\n".encode()}, _written_files)
    return PulledFolder(path)


def replaceable_files(path: Path) -> Checksums:
    """Returns the files that an earlier pull wrote in `path`, which the next may replace or delete if unchanged.

    Raises InputError unless `path` is absent, a pulled folder, or empty but for the files of Git or a Python package.
    """
    with pause_updates(path):
        return _written_files(path)


def _written_files(path: Path) -> Checksums:
    if not path.exists():
        return {}
    if not path.is_dir():
        raise InputError(f"{path} is a file, not a folder")
    file = current_file(path, MANIFEST)
    if not file.exists() and (any(path.glob(f"*/*/{_WINNERS}")) or all(map(_is_housekeeping, path.iterdir()))):
        return {}  # without a manifest, no file is known to be unchanged
    try:
        manifest = _read_manifest(path)
    except InputError as error:
        raise InputError(f"refusing to replace a folder that this farm did not write: {error}") from None
    listed = manifest["files"] if isinstance(manifest.get("files"), dict) else {}
    written = {name: listed[name] for name in listed if _PATH_IN_SUBFOLDER.fullmatch(name)}
    stated = manifest.pop("checksum", "")
    with suppress(OSError, ValueError):
        if digest(manifest) == stated:
            written[MANIFEST] = checksum(file.read_bytes())
    return written


def _is_housekeeping(entry: Path) -> bool:
    return entry.name.startswith((".git", ".farm-", "__init__.py", "__pycache__", "lost+found"))


def _encode_winner(winner: PulledWinner) -> Json:
    return {name: value for name, value in vars(winner).items() if name != "exported" or value}


def _decode_winner(stored: Json) -> PulledWinner:
    known = {item.name: stored[item.name] for item in fields(PulledWinner) if item.name != "exported"}
    known["exported"] = tuple(stored["exported"]) if stored.get("exported") else None
    if not isinstance(known["workload"]["key"], str) or not isinstance(known["candidate"], dict):
        raise TypeError("a winner needs a workload key and a candidate")
    known["baseline"] = tuple(known["baseline"]) if known["baseline"] else None
    return PulledWinner(**known)
