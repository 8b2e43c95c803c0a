"""Merges what the processes of a captured program logged."""

import json
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from farm.canonical import Json
from farm.runtime.capture.session import MOST_SAMPLES


@dataclass
class Sample:
    launch: Json
    hardware: str
    size: int
    count: int  # its own launches, and those of the unsaved ones that it stands for


@dataclass
class Launches:
    samples: list[Sample] = field(default_factory=list)
    refused: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # reasons, by kernel
    jit: Counter[str] = field(default_factory=Counter)

    @property
    def is_empty(self) -> bool:
        return not (self.samples or self.refused or self.jit)


def read_logs(folder: Path) -> Launches:
    launches = Launches()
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
        samples = {item: Sample(saved[item], hardware, seen[item]["size"], 0) for item in kept[:MOST_SAMPLES]}
        for identity, event in seen.items():
            if samples:
                nearest = min(samples.values(), key=lambda s: abs(math.log((s.size + 1) / (event["size"] + 1))))
                samples.get(identity, nearest).count += counts[identity]
            elif event["name"] not in launches.refused:
                launches.refused[event["name"]].add("it ran only while a CUDA graph was being recorded")
        launches.samples += samples.values()
    return launches
