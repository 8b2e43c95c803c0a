"""Chooses configs for a function's other kernels while one is tuned. Theirs may be wrong too, or hang."""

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

_MAX_COMBINATIONS = 64
_SEARCH_SECONDS = 12


class OtherKernelConfigs:
    """Searches `choices`, which lists the candidates of each other task, for a combination that works.

    What it learns is kept in files in `folder` and beside it, so that it outlasts a child that crashes.
    """

    def __init__(self, choices: dict[str, list[Candidate]], folder: Path) -> None:
        self._choices, self._folder = choices, folder
        self._known_good = folder / "known_good.json"
        self.configs: dict[str, Candidate] = {}  # the present combination, by task key
        folder.mkdir(exist_ok=True)

    def attempt(self, run: Callable[[], T], is_good: Callable[[T], bool] = lambda _: True) -> T:
        """Calls `run` with `configs` set, and returns its result.

        Until some run has gone well, a failure may be another kernel's fault, so other combinations are tried for a
        limited time. The first that gives a good result is used from then on.
        """
        if self._known_good.exists():
            self.configs = json.loads(self._known_good.read_text())
            return run()
        deadline = time.monotonic() + _SEARCH_SECONDS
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
            if is_good(results[-1]):
                draft = self._folder / f"{os.getpid()}.json"
                draft.write_text(json.dumps(self.configs))
                draft.replace(self._known_good)
                return results[-1]
        if results:
            return results[0]
        raise errors[0]

    @contextmanager
    def launching(self, key: str, device: str) -> Iterator[None]:
        """Surrounds another kernel's launch, and leaves a marker if it never returns, so the next child avoids it."""
        if self._known_good.exists() or key not in self.configs:
            yield
            return
        marker = self._marker(key, self.configs[key])
        marker.write_text(str(os.getpid()))
        yield
        if device == "cuda":
            torch.cuda.synchronize()
        marker.unlink(missing_ok=True)

    def _combinations(self) -> list[dict[str, Candidate]]:
        """Returns what to try, in order: all first configs, all second ones and so on, then mixes of the first four."""
        usable = [
            [config for config in configs if not self._killed_a_child(key, config)] or configs
            for key, configs in self._choices.items()
        ]
        longest = max(map(len, usable), default=1)
        same_index = [tuple(min(index, len(configs) - 1) for configs in usable) for index in range(longest)]
        mixed = sorted(islice(product(*(range(min(len(configs), 4)) for configs in usable)), 4096), key=sum)
        return [
            {key: configs[index] for key, configs, index in zip(self._choices, usable, indices, strict=True)}
            for indices in list(dict.fromkeys([*same_index, *mixed]))[:_MAX_COMBINATIONS]
        ]

    def _killed_a_child(self, key: str, config: Candidate) -> bool:
        marker = self._marker(key, config)
        return marker.exists() and not psutil.pid_exists(int(marker.read_text() or os.getpid()))

    def _marker(self, key: str, config: Candidate) -> Path:
        return self._folder.with_name(digest([key, config])[:32])
