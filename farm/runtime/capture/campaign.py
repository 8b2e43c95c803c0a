"""Writes captured launches as a campaign file, with its data in a folder beside it."""

import json
import shutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from farm.canonical import Json, digest
from farm.runtime.capture.logs import MergedLaunchLog, SampledLaunch


def write_campaign(launches: MergedLaunchLog, tensors: Path, out: Path) -> list[str]:
    """Writes the campaign to `out`, moving the files that it needs from `tensors`, and returns a report.

    The report's notes on kernels that were left out also open the file, as comments.
    """
    data = _DataFolder(out, tensors)
    entries: dict[tuple[str, str, str], list[tuple[SampledLaunch, str]]] = defaultdict(list)
    for sample in launches.samples:
        reference, file = data.add(sample.launch)
        entries[sample.launch["function"], reference, sample.hardware].append((sample, file))
    classes = sorted({hardware for _, _, hardware in entries})
    total = sum(sample.count for sample in launches.samples)
    notes = list(_notes(launches))
    lines = [*(f"# {note}" for note in notes), f"name: {json.dumps(out.stem)}"]
    lines += [f"hardware: [{', '.join(classes)}]", "workloads:"] if entries else ["workloads: []"]
    for (name, reference, hardware), samples in sorted(entries.items(), key=lambda entry: entry[0]):
        lines += [f"  - triton: {json.dumps(reference)}", f"    name: {json.dumps(name)}"]
        lines += [f"    hardware: [{hardware}]"] if len(classes) > 1 else []
        lines += [f"    weight: {sum(sample.count for sample, _ in samples)}", "    launches:"]
        for sample, file in samples:
            lines.append(
                f"      - {json.dumps({'shape': sample.launch['shape'], 'count': sample.count, 'file': file})}"
            )
    draft = out.with_name(f".{out.name}.draft")
    draft.write_text("\n".join(lines) + "\n")
    draft.replace(out)
    return [f"wrote {out}: {len(entries)} kernels, {len(launches.samples)} samples of {total} launches", *notes]


def _notes(launches: MergedLaunchLog) -> Iterator[str]:
    """Yields a line for each kernel that the campaign leaves out."""
    for name, reasons in sorted(launches.refused.items()):
        for why in sorted(reasons):
            yield f"cannot replay {name}: {' '.join(why.split())}"
    for name, count in launches.jit.most_common():
        yield f"plain @triton.jit kernel {name}, {count} launches: --jit would tune its num_warps and num_stages"


class _DataFolder:
    """Fills the folder NAME.capture beside a campaign with its launches, tensors and code."""

    def __init__(self, out: Path, tensors: Path) -> None:
        self._root, self._folder, self._saved_tensors = out.parent, out.with_suffix(".capture"), tensors

    def add(self, launch: Json) -> tuple[str, str]:
        """Stores a launch. Returns the campaign's reference to its kernel, and the path of the launch's file."""
        tensors = self._subfolder("tensors")
        for ignore in (".gitignore", ".rayignore"):
            (tensors / ignore).write_text("*\n")
        for buffer in launch["buffers"]:
            if (self._saved_tensors / buffer["file"]).exists():
                (self._saved_tensors / buffer["file"]).replace(tensors / buffer["file"])
        placed = {file: self._place(Path(file), Path(root)) for file, root in launch["modules"].items()}
        home = launch["home"]
        by_file = home["file"] and (home["script"] or "." not in home["module"])
        # This is the stored format of a captured launch, and its digest names the file.
        stored = {name: value for name, value in launch.items() if name != "modules"} | {
            "home": {key: home[key] for key in ("module", "index", "script")},
            "code": sorted(file for file, _ in placed.values()),
            "paths": list(dict.fromkeys(root for _, root in placed.values())),
            "tensors": self._relative(tensors),
            "origin": str(tensors),
        }
        file = self._subfolder("launches") / f"{digest(stored)[:16]}.json"
        file.write_text(json.dumps(stored) + "\n")
        return f"{placed[home['file']][0] if by_file else home['module']}:{home['name']}", self._relative(file)

    def _place(self, file: Path, root: Path) -> tuple[str, str]:
        """Returns a module's file and its import root, relative to the campaign's folder.

        Code that lies outside that folder is copied into it, so that the folder can be moved to another machine. So is
        a script whose name lacks ".py".
        """
        if not root.is_relative_to(self._root) or (file.suffix != ".py" and not file.suffix.endswith("so")):
            copy = self._subfolder("code") / file.relative_to(root)
            copy = copy if copy.suffix else copy.with_suffix(".py")
            copy.parent.mkdir(parents=True, exist_ok=True)
            file, root = shutil.copyfile(file, copy), self._subfolder("code")
        return self._relative(file), self._relative(root)

    def _subfolder(self, name: str) -> Path:
        (self._folder / name).mkdir(parents=True, exist_ok=True)
        return self._folder / name

    def _relative(self, path: Path) -> str:
        return str(path.relative_to(self._root))
