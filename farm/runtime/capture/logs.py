"""Merges the logs that the processes of a captured program wrote. `LaunchRecorder` describes their format."""

import json
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from farm.canonical import Json
from farm.runtime.capture.session import MAX_SAMPLES


@dataclass
class SampledLaunch:
    """Holds one saved launch, and how many launches it represents."""

    launch: Json  # from `save_launch`
    hardware: str
    size: int  # bytes in its tensors
    count: int  # its own launches, and those of the unsaved ones that it stands for


@dataclass
class MergedLaunchLog:
    """Holds what all processes recorded: the saved launches, and the kernels that have none."""

    samples: list[SampledLaunch] = field(default_factory=list)
    refused: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # reasons, by kernel
    jit: Counter[str] = field(default_factory=Counter)  # launches of plain jit kernels that were only counted

    @property
    def is_empty(self) -> bool:
        return not (self.samples or self.refused or self.jit)


def read_logs(folder: Path) -> MergedLaunchLog:
    """Reads every log in the folder, and keeps each task's most frequent launches.

    A last line with no newline is skipped, since its process was killed while writing it.
    """
    launches = MergedLaunchLog()
    counts: Counter[str] = Counter()
    tasks: dict[tuple[str, str], dict[str, Json]] = defaultdict(dict)
    saved: dict[str, Json] = {}
    for log in sorted(folder.glob("*.log")):
        with log.open() as lines:
            for event in (json.loads(line) for line in lines if line.endswith("\n")):
                if isinstance(event, str):
                    counts[event] += 1
                elif "new" in event:
                    tasks[event["task"], event["hardware"]][event["new"]] = event
                elif "sample" in event:
                    saved.setdefault(event["sample"], event["launch"])
                elif "refused" in event:
                    launches.refused[event["refused"]].add(event["why"])
                else:
                    launches.jit[event["jit"]] += 1
    for (_, hardware), seen in tasks.items():
        kept = sorted((identity for identity in seen if identity in saved), key=lambda identity: -counts[identity])
        samples = {item: SampledLaunch(saved[item], hardware, seen[item]["size"], 0) for item in kept[:MAX_SAMPLES]}
        # A launch that was not kept counts towards the sample that is nearest in size.
        for identity, event in seen.items():
            if samples:
                nearest = min(samples.values(), key=lambda s: abs(math.log((s.size + 1) / (event["size"] + 1))))
                samples.get(identity, nearest).count += counts[identity]
            elif event["name"] not in launches.refused:
                launches.refused[event["name"]].add("it ran only while a CUDA graph was being recorded")
        launches.samples += samples.values()
    return launches
