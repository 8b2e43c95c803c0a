"""Configs for the other kernels behind a function, while one is tuned. Theirs may be wrong too, or hang."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice, product
from pathlib import Path
from typing import TypeVar

import psutil
import torch

from farm.canonical import digest
from farm.measure.outcomes import CandidateError
from farm.records.types import Candidate

T = TypeVar("T")

_MOST_COMBINATIONS = 64
_PATIENCE_SECONDS = 12


class Companions:
    def __init__(self, choices: dict[str, list[Candidate]], folder: Path) -> None:
        self._choices, self._folder = choices, folder
        self._proven = folder / "proven.json"
        self.configs: dict[str, Candidate] = {}
        folder.mkdir(exist_ok=True)

    def attempt(self, run: Callable[[], T], is_sound: Callable[[T], bool] = lambda _: True) -> T:
        """Until some run has gone well, a failure may be a companion's, so other combinations get their turn."""
        if self._proven.exists():
            self.configs = json.loads(self._proven.read_text())
            return run()
        deadline = time.monotonic() + _PATIENCE_SECONDS
        results: list[T] = []
        errors: list[Exception] = []
        for combination in self._combinations():
            self.configs = combination
            if (results or errors) and time.monotonic() > deadline:
                if not results:
                    raise CandidateError(f"it or another kernel of the function fails: {errors[0]}")
                break
            try:
                results.append(run())
            except Exception as error:
                errors.append(error)
                continue
            if is_sound(results[-1]):
                draft = self._folder / f"{os.getpid()}.json"
                draft.write_text(json.dumps(self.configs))
                draft.replace(self._proven)
                return results[-1]
        if results:
            return results[0]
        raise errors[0]

    @contextmanager
    def launching(self, key: str, device: str) -> Iterator[None]:
        """Leaves a mark if the launch never returns, so that the next child avoids that config."""
        if self._proven.exists() or key not in self.configs:
            yield
            return
        mark = self._mark(key, self.configs[key])
        mark.write_text(str(os.getpid()))
        yield
        if device == "cuda":
            torch.cuda.synchronize()
        mark.unlink(missing_ok=True)

    def _combinations(self) -> list[dict[str, Candidate]]:
        usable = [
            [config for config in configs if not self._was_fatal(key, config)] or configs
            for key, configs in self._choices.items()
        ]
        longest = max(map(len, usable), default=1)
        abreast = [tuple(min(index, len(configs) - 1) for configs in usable) for index in range(longest)]
        mixed = sorted(islice(product(*(range(min(len(configs), 4)) for configs in usable)), 4096), key=sum)
        return [
            {key: configs[index] for key, configs, index in zip(self._choices, usable, indices, strict=True)}
            for indices in list(dict.fromkeys([*abreast, *mixed]))[:_MOST_COMBINATIONS]
        ]

    def _was_fatal(self, key: str, config: Candidate) -> bool:
        mark = self._mark(key, config)
        return mark.exists() and not psutil.pid_exists(int(mark.read_text() or os.getpid()))

    def _mark(self, key: str, config: Candidate) -> Path:
        return self._folder.with_name(digest([key, config])[:32])
