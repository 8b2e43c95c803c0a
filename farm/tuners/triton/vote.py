"""Finds one case's right answer by a vote of the kernel's own configs. The votes outlive a child that crashes."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from farm.canonical import Json
from farm.file_locks import locked
from farm.measure.outcomes import UncheckableError
from farm.tuners.triton.outputs import Answer, Testimony


class Jury:
    """With a `reference` the answer is known, and the vote only shows whether any config can do without a reset."""

    def __init__(self, folder: Path, size: int, precision: Json, device: str, reference: Answer | None) -> None:
        self._folder, self._size, self._precision, self._device = folder, size, precision, device
        self._reference = reference
        self._answers: dict[int, Answer] = {}
        folder.mkdir(parents=True, exist_ok=True)

    def has_heard(self, witness: str) -> bool:
        with self._votes() as votes:
            return witness in votes["abstained"] or any(witness in side["members"] for side in votes["sides"])

    def is_settled(self) -> bool:
        with self._votes() as votes:
            side = _largest(votes)
            is_majority = 2 * len(side["members"]) > self._size - len(votes["abstained"])
            return (is_majority or self._reference is not None) and not (side["needs_reset"] or side["unfinished"])

    def hear(self, witness: str, testimony: Testimony) -> None:
        with self._votes() as votes:
            sides = votes["sides"]
            side = next((side for side in sides if not self._answer(side).mismatch(testimony.outputs)), None)
            if side is None:
                side = _empty_side(len(sides)) | {"flaw": testimony.flaw, "unfinished": testimony.unfinished}
                torch.save(testimony.outputs, self._folder / f"{side['number']}.pt")
                sides.append(side)
            side["members"] = sorted({*side["members"], witness})
            side["poisoned"] = sorted({*side["poisoned"], *testimony.poisoned})
            side["needs_reset"] &= testimony.needs_reset

    def excuse(self, witness: str, why: str) -> None:
        with self._votes() as votes:
            votes["abstained"][witness] = why

    def verdict(self) -> tuple[Answer, list[str], bool]:
        """The answer, the arguments to poison, and whether every launch may have the autotuner's reset."""
        with self._votes() as votes:
            side, counts = _largest(votes), sorted((len(side["members"]) for side in votes["sides"]), reverse=True)
        if self._reference is None:
            if not counts:
                example = next((f", such as: {why}" for why in votes["abstained"].values()), "")
                raise UncheckableError(f"uncheckable: every one of the kernel's own configs failed{example}")
            if 2 * counts[0] <= sum(counts):
                raise UncheckableError(
                    f"uncheckable: no majority of the kernel's own configs agrees (they split {counts}); "
                    "give the entry a `reference`, or say with `compare` how its scratch buffers are compared"
                )
            finished = {name for s in votes["sides"] for name in s["poisoned"] if name not in s["unfinished"]}
            if disputed := finished.intersection(side["unfinished"]):
                raise UncheckableError(
                    f"uncheckable: most of the kernel's own configs leave part of {min(disputed)} unwritten, "
                    "but not all; tune it through a function with a `reference`"
                )
            if side["flaw"]:
                raise UncheckableError(side["flaw"])
        return self._answer(side), side["poisoned"], side["needs_reset"]

    def _answer(self, side: Json) -> Answer:
        if self._reference is not None:
            return self._reference
        if (number := side["number"]) not in self._answers:
            outputs = torch.load(self._folder / f"{number}.pt", map_location=self._device)
            self._answers[number] = Answer(outputs, self._precision)
        return self._answers[number]

    @contextmanager
    def _votes(self) -> Iterator[Json]:
        file = self._folder / "votes.json"
        with locked(self._folder / "lock", create=True):
            before = file.read_text() if file.exists() else json.dumps({"sides": [], "abstained": {}})
            votes = json.loads(before)
            yield votes
            if (after := json.dumps(votes)) != before:
                file.with_suffix(".new").write_text(after)
                file.with_suffix(".new").replace(file)


def _empty_side(number: int) -> Json:
    return {"number": number, "members": [], "poisoned": [], "unfinished": [], "needs_reset": True, "flaw": None}


def _largest(votes: Json) -> Json:
    return max(votes["sides"], key=lambda side: len(side["members"]), default=_empty_side(0))
