"""Writes captured launches as a campaign file, with its data in a folder beside it."""

import json
import shutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from farm.canonical import Json, digest
from farm.runtime.capture.logs import Launches, Sample


def write_campaign(launches: Launches, tensors: Path, out: Path) -> list[str]:
    """Returns a report, which the file also holds as comments."""
    data = _DataFolder(out, tensors)
    entries: dict[tuple[str, str, str], list[tuple[Sample, str]]] = defaultdict(list)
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


def _notes(launches: Launches) -> Iterator[str]:
    for name, reasons in sorted(launches.refused.items()):
        for why in sorted(reasons):
            yield f"cannot replay {name}: {' '.join(why.split())}"
    for name, count in launches.jit.most_common():
        yield f"plain @triton.jit kernel {name}, {count} launches: --jit would tune its num_warps and num_stages"


class _DataFolder:
    def __init__(self, out: Path, tensors: Path) -> None:
        self._root, self._folder, self._pending = out.parent, out.with_suffix(".capture"), tensors

    def add(self, launch: Json) -> tuple[str, str]:
        """The kernel as the campaign names it, and the launch's file."""
        tensors = self._made("tensors")
        for ignore in (".gitignore", ".rayignore"):
            (tensors / ignore).write_text("*\n")
        for buffer in launch["buffers"]:
            if (self._pending / buffer["file"]).exists():
                (self._pending / buffer["file"]).replace(tensors / buffer["file"])
        placed = {file: self._place(Path(file), Path(root)) for file, root in launch["modules"].items()}
        home = launch["home"]
        by_file = home["file"] and (home["script"] or "." not in home["module"])
        stored = {name: value for name, value in launch.items() if name != "modules"} | {
            "home": {key: home[key] for key in ("module", "index", "script")},
            "code": sorted(file for file, _ in placed.values()),
            "paths": list(dict.fromkeys(root for _, root in placed.values())),
            "tensors": self._relative(tensors),
            "origin": str(tensors),
        }
        file = self._made("launches") / f"{digest(stored)[:16]}.json"
        file.write_text(json.dumps(stored) + "\n")
        return f"{placed[home['file']][0] if by_file else home['module']}:{home['name']}", self._relative(file)

    def _place(self, file: Path, root: Path) -> tuple[str, str]:
        """Code that lies outside the campaign's folder is copied into it, so that the folder can travel."""
        if not root.is_relative_to(self._root) or (file.suffix != ".py" and not file.suffix.endswith("so")):
            copy = self._made("code") / file.relative_to(root)
            copy = copy if copy.suffix else copy.with_suffix(".py")
            copy.parent.mkdir(parents=True, exist_ok=True)
            file, root = shutil.copyfile(file, copy), self._made("code")
        return self._relative(file), self._relative(root)

    def _made(self, name: str) -> Path:
        (self._folder / name).mkdir(parents=True, exist_ok=True)
        return self._folder / name

    def _relative(self, path: Path) -> str:
        return str(path.relative_to(self._root))
