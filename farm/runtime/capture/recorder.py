"""Runs inside the captured program: counts its launches, and saves a few of each task with their inputs."""

import hashlib
import json
import os
import sys
import threading
from collections import Counter
from pathlib import Path
from typing import Any

from farm.canonical import Json, digest
from farm.runtime.capture.session import MOST_SAMPLES, CaptureSettings
from farm.runtime.triton.intercept import Arguments, Handler, Keywords
from farm.runtime.triton.launch import Launch
from farm.runtime.triton.serving import hardware_of


class Recording(Handler):
    """Records each launch, and leaves the running to `inner`."""

    def __init__(self, recorder: "Recorder", inner: Handler) -> None:
        self._recorder, self._inner = recorder, inner
        self._thread = threading.local()

    def autotuned(self, kernel: Any, args: Arguments, kwargs: Keywords) -> Any:
        if getattr(self._thread, "autotuning", False):
            return self._inner.autotuned(kernel, args, kwargs)
        self._recorder.record(Launch(kernel, args, kwargs))
        self._thread.autotuning = True
        try:
            return self._inner.autotuned(kernel, args, kwargs)
        finally:
            self._thread.autotuning = False

    def jit(self, kernel: Any, args: Arguments, kwargs: Keywords) -> Any:
        if not getattr(self._thread, "autotuning", False):
            self._recorder.record(Launch(kernel, args, kwargs))
        return self._inner.jit(kernel, args, kwargs)

    def traced(self, launch: Launch, dynamic: bool) -> Keywords | None:
        self._recorder.refuse(launch, "torch.compile traces it; capture with TORCH_COMPILE_DISABLE=1")
        return self._inner.traced(launch, dynamic)


class Recorder:
    """Appends to its process's log as it goes, so that a program which is killed loses nothing."""

    def __init__(self, settings: CaptureSettings) -> None:
        self._settings = settings
        self._folder = Path(settings.folder)
        self._counts: Counter[str] = Counter()
        self._tried: dict[str, list[str]] = {}
        self._lock = threading.RLock()

    def record(self, launch: Launch) -> None:
        if launch.kwargs.get("warmup") or not self._folder.is_dir():
            return
        try:
            with self._lock:
                self._record(launch)
        except Exception as error:  # the program must go on as it would have
            self.refuse(launch, f"{type(error).__name__}: {error}")

    def refuse(self, launch: Launch, why: str) -> None:
        try:
            self._log({"refused": launch.function.__name__, "why": why})
        except OSError as error:
            print(f"farm: cannot record {launch.function.__name__}: {error}", file=sys.stderr)

    def _record(self, launch: Launch) -> None:
        from farm.runtime.capture.saving import is_capturing_graph, signature, size_of

        if not launch.autotuned and not (self._settings.jit or self._settings.misses_only):
            self._log({"jit": launch.function.__name__})
            return
        arguments = launch.task_arguments()
        task, hardware = launch.key(arguments), hardware_of(launch).name
        identity = digest([task, hardware, signature(launch)])[:16]
        if identity not in self._counts:
            kind = {"task": task, "hardware": hardware}
            self._log({"new": identity, "name": launch.function.__name__, "size": size_of(launch), **kind})
        self._counts[identity] += 1
        self._log(identity)
        if self._deserves_sample(task, identity) and not is_capturing_graph(launch):
            self._tried[task].append(identity)
            self._sample(launch, identity)

    def _deserves_sample(self, task: str, identity: str) -> bool:
        """The first few, and later ones that turn out to be more frequent, as after a warm-up."""
        tried = self._tried.setdefault(task, [])
        if identity in tried or len(tried) >= 3 * MOST_SAMPLES:
            return False
        held = sorted((self._counts[other] for other in tried), reverse=True)[:MOST_SAMPLES]
        return len(held) < MOST_SAMPLES or self._counts[identity] >= 2 * held[-1]

    def _sample(self, launch: Launch, identity: str) -> None:
        from farm.runtime.capture.arguments import UnreplayableError
        from farm.runtime.capture.saving import save_launch

        tensors = self._folder / "tensors"
        room = self._settings.most_bytes - sum(file.stat().st_size for file in tensors.glob("[!.]*"))
        try:
            self._log({"sample": identity, "launch": save_launch(launch, self._store, room)})
        except UnreplayableError as error:
            self.refuse(launch, str(error))

    def _store(self, content: memoryview) -> str:
        name = hashlib.sha256(content).hexdigest()
        final = self._folder / "tensors" / name
        if not final.exists():
            partial = final.with_name(f".{os.getpid()}")
            partial.write_bytes(content)
            partial.replace(final)
        return name

    def _log(self, event: Json | str) -> None:
        with (self._folder / f"{os.getpid()}.log").open("a") as log:
            log.write(json.dumps(event) + "\n")
