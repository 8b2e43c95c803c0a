"""Finds one case's expected outputs by a vote of the kernel's own configs."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from farm.canonical import Json
from farm.file_locks import locked
from farm.measure.outcomes import UncheckableError
from farm.tuners.triton.outputs import ExpectedOutputs, ObservedOutputs


class OutputVote:
    """Groups the configs that give the same outputs. A strict majority of those that did not abstain is right.

    The votes are kept in `folder`, so that they outlive a child that crashes. With a `reference` the outputs are known,
    and the vote only shows whether any config can do without a reset.
    """

    def __init__(
        self, folder: Path, voters: int, precision: Json, device: str, reference: ExpectedOutputs | None
    ) -> None:
        self._folder, self._voters, self._precision, self._device = folder, voters, precision, device
        self._reference = reference
        self._loaded: dict[int, ExpectedOutputs] = {}
        folder.mkdir(parents=True, exist_ok=True)

    def has_voted(self, voter: str) -> bool:
        with self._votes() as votes:
            return voter in votes["abstained"] or any(voter in group["members"] for group in votes["groups"])

    def is_settled(self) -> bool:
        """Tells whether no more votes are needed.

        A majority that needs a reset, or that leaves part of an output unwritten, is not enough: a later config may
        show that this is a fault.
        """
        with self._votes() as votes:
            group = _largest(votes)
            is_majority = 2 * len(group["members"]) > self._voters - len(votes["abstained"])
            return (is_majority or self._reference is not None) and not (group["needs_reset"] or group["unfinished"])

    def add(self, voter: str, observed: ObservedOutputs) -> None:
        """Puts the voter in the group whose outputs it matches, or in a new one."""
        with self._votes() as votes:
            groups = votes["groups"]
            group = next((group for group in groups if not self._expected(group).mismatch(observed.outputs)), None)
            if group is None:
                group = _empty_group(len(groups)) | {
                    "uncheckable": observed.uncheckable,
                    "unfinished": observed.unfinished,
                }
                torch.save(observed.outputs, self._folder / f"{group['number']}.pt")
                groups.append(group)
            group["members"] = sorted({*group["members"], voter})
            group["poisoned"] = sorted({*group["poisoned"], *observed.poisoned})
            group["needs_reset"] &= observed.needs_reset

    def abstain(self, voter: str, why: str) -> None:
        """Records that a config failed, so that it does not count towards the majority."""
        with self._votes() as votes:
            votes["abstained"][voter] = why

    def result(self) -> tuple[ExpectedOutputs, list[str], bool]:
        """Returns the expected outputs, the arguments to poison, and whether every run may start with a reset.

        Raises UncheckableError if the votes do not decide the outputs.
        """
        with self._votes() as votes:
            group = _largest(votes)
            counts = sorted((len(each["members"]) for each in votes["groups"]), reverse=True)
        if self._reference is None:
            if not counts:
                example = next((f", such as: {why}" for why in votes["abstained"].values()), "")
                raise UncheckableError(f"uncheckable: every one of the kernel's own configs failed{example}")
            if 2 * counts[0] <= sum(counts):
                raise UncheckableError(
                    f"uncheckable: no majority of the kernel's own configs agrees (they split {counts}); "
                    "give the entry a `reference`, or say with `compare` how its scratch buffers are compared"
                )
            finished = {name for each in votes["groups"] for name in each["poisoned"] if name not in each["unfinished"]}
            if disputed := finished.intersection(group["unfinished"]):
                raise UncheckableError(
                    f"uncheckable: most of the kernel's own configs leave part of {min(disputed)} unwritten, "
                    "but not all; tune it through a function with a `reference`"
                )
            if group["uncheckable"]:
                raise UncheckableError(group["uncheckable"])
        return self._expected(group), group["poisoned"], group["needs_reset"]

    def _expected(self, group: Json) -> ExpectedOutputs:
        if self._reference is not None:
            return self._reference
        if (number := group["number"]) not in self._loaded:
            outputs = torch.load(self._folder / f"{number}.pt", map_location=self._device)
            self._loaded[number] = ExpectedOutputs(outputs, self._precision)
        return self._loaded[number]

    @contextmanager
    def _votes(self) -> Iterator[Json]:
        """Yields the votes under a lock, and saves them if the block changed them."""
        file = self._folder / "votes.json"
        with locked(self._folder / "lock", create=True):
            before = file.read_text() if file.exists() else json.dumps({"groups": [], "abstained": {}})
            votes = json.loads(before)
            yield votes
            if (after := json.dumps(votes)) != before:
                file.with_suffix(".new").write_text(after)
                file.with_suffix(".new").replace(file)


def _empty_group(number: int) -> Json:
    return {"number": number, "members": [], "poisoned": [], "unfinished": [], "needs_reset": True, "uncheckable": None}


def _largest(votes: Json) -> Json:
    return max(votes["groups"], key=lambda group: len(group["members"]), default=_empty_group(0))
