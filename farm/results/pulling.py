"""Writes the winners that a machine needs as a folder, for `farm pull-database` and `farm.pull`."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from farm.canonical import digest
from farm.database.connection import NoDatabaseError
from farm.database.queries import KEYS_PER_QUERY, batched
from farm.database.store import Store
from farm.database.task_results import Selection, TaskResult
from farm.driver.trials import TOO_DISTURBED
from farm.errors import FarmError, InputError, require_path
from farm.hardware.classes import INTERPRETER, SELECTORS, HardwareClass, parse_class, parse_selector
from farm.hardware.cpu import cpu_class, usable_cores
from farm.hardware.gpus import visible_gpus
from farm.learning.pulling import heuristic_files
from farm.records.labels import describe_task
from farm.records.types import TaskId, Workload, is_template, slowdown_of
from farm.results.artifacts import compiled_artifacts, parse_command
from farm.results.exporting import export_sections
from farm.results.revoked_parts import without_revoked_parts
from farm.results.sources import open_as_store
from farm.results.toolchains import WantedToolchain
from farm.runtime.folder import (
    PulledFolder,
    PulledSection,
    PulledWinner,
    describe_toolchain,
    replaceable_files,
    write_folder,
)
from farm.runtime.heuristics.subjects import AUTOHEURISTIC
from farm.tuners.registry import tuners

Names = str | Sequence[str]


@dataclass(frozen=True)
class PullResult:
    """Holds the folder that a pull wrote, and its notes for the user."""

    folder: PulledFolder
    notes: list[str] = field(default_factory=list)  # what was left out or is in doubt, and why


def pull(
    out: str | os.PathLike[str],
    *,
    source: str | os.PathLike[str] | None = None,
    hardware: Names = (),
    toolchain: Names | Mapping[str, str] = (),
    accept_class: Names = (),
    stock_only: Names = (),
    formats: Names = (),
    artifacts_from: str | Sequence[str] | None = None,
) -> PullResult:
    """Writes or updates the folder `out`. The arguments are the options of `farm pull-database`.

    Raises InputError for bad arguments and FarmError if there is nothing to pull; either way `out` stays as it was.
    A folder whose last winners have been withdrawn is emptied instead, so that it does not go on serving them.
    """
    require_path(out, "`out`")
    path = Path(out).expanduser()
    replaceable_files(path)  # refuses an unsuitable folder before any other work
    command = None if artifacts_from is None else parse_command(artifacts_from)
    selectors = [parse_selector(selector) for selector in _as_list(hardware)]
    accepted = _accepted_classes(_as_list(accept_class), selectors)
    wanted = (
        WantedToolchain(toolchain) if isinstance(toolchain, Mapping) else WantedToolchain.parse(_as_list(toolchain))
    )
    formats, stock_only = _as_list(formats), _as_list(stock_only)
    _check_names("format", formats, [name for tuner in tuners().values() for name in tuner.formats])
    _check_names("tuner", stock_only, list(tuners()))
    requested = selectors + [each.name for each in accepted]
    classes = (selectors or [each.name for each in _machine_classes()]) + [each.name for each in accepted]
    location = os.fspath(source) if source else os.environ.get("FARM_DATABASE")
    notes: list[str] = []
    try:
        with open_as_store(location, notes) as store:
            found = store.winners(Selection(hardware=classes))
            sections = _choose_sections(store, found, wanted, stock_only, notes)
            heuristics = heuristic_files(store, sections, classes, stock_only, notes)
            if not sections and not heuristics:
                if not (withdrawn := _withdrawn_count(path, store, found, classes)):
                    raise FarmError(_explain_empty_pull(store, requested, notes))
                notes.append(f"no winner is left: {withdrawn} that the folder held have been revoked or found wrong")
                return PullResult(write_folder(path, []), notes)
    except NoDatabaseError as error:
        raise (error if location else FarmError(f"nothing to pull: {error}")) from None
    if unknown := [name for name in wanted.versions if not any(name in each.toolchain for each in found)]:
        names = sorted({name for each in found for name in each.toolchain})
        raise InputError(f"no toolchain here has a part called {unknown[0]!r}; they have {', '.join(names)}")
    pulled = {section.hardware for section in sections}
    for selector in requested:
        if not any(each.matches(selector) for each in pulled) and (sections or not heuristics):
            notes.append(f"nothing was pulled for {selector}")
    sections, files = export_sections(sections, formats)
    files |= heuristics
    if command:
        files |= compiled_artifacts(command, sections)
    folder = write_folder(path, sections, accepted=[each for each in accepted if each in pulled], files=files)
    return PullResult(folder, notes)


def _machine_classes() -> list[HardwareClass]:
    """Returns the classes of this machine: its GPUs, its CPU at every thread count, and Triton's interpreter if on."""
    cpus = [cpu_class(threads) for threads in range(1, len(usable_cores()) + 1)]
    interpreter = [INTERPRETER] if os.environ.get("TRITON_INTERPRET") == "1" else []
    return [*dict.fromkeys(gpu.hardware for gpu in visible_gpus()), *cpus, *interpreter]


def pulled_winner(result: TaskResult, workload: Workload, stock_only: bool = False) -> PulledWinner | None:
    """Converts a task's winner to what a pulled folder stores.

    With `stock_only` it takes the fastest stock finalist instead, and returns None if there is none.
    """
    assert result.winner
    final, ranking = result.winner.final, result.winner.ranking
    best_stock = next((finalist for finalist in ranking if finalist["stock"]), None)
    if (served := best_stock if stock_only else ranking[0]) is None:
        return None
    named = workload.copy()
    named.update({"name": final["name"], "shape": final["shape"]})
    baseline = final["baseline"]
    others = (x for x in ranking if not is_template(x["candidate"]) and (x["stock"] or not stock_only))
    exported = next(others, None) if is_template(served["candidate"]) else None
    return PulledWinner(
        workload=named,
        candidate=served["candidate"],
        microseconds=served["microseconds"],
        baseline=(baseline["name"], baseline["microseconds"]) if baseline else None,
        check=final["check"],
        stock=served["stock"],
        best_stock=best_stock["candidate"] if best_stock else None,
        samples=served["samples"],
        final=final["id"],
        exported=(exported["candidate"], exported["microseconds"]) if exported else None,
    )


def _accepted_classes(names: list[str], selectors: list[str]) -> list[HardwareClass]:
    """Parses --accept-class. Each must run on a class that --hardware names exactly or, with none, on this machine."""
    accepted = []
    for name in dict.fromkeys(map(parse_selector, names)):
        if name in SELECTORS:
            raise InputError(f"--accept-class takes the exact class of a real device, not {name!r}")
        hosts = [parse_class(selector) for selector in selectors if selector not in SELECTORS] or _machine_classes()
        if not any(host.can_run(parse_class(name)) for host in hosts):
            described = ", ".join(dict.fromkeys(host.with_threads(hosts[-1].threads).name for host in hosts))
            raise InputError(f"cannot accept {name}: its code needs instructions that {described} lacks")
        accepted.append(parse_class(name))
    return accepted


def _choose_sections(
    store: Store, found: list[TaskResult], wanted: WantedToolchain, stock_only: list[str], notes: list[str]
) -> list[PulledSection]:
    """Groups the winners into a section for each class and tuner, each from one toolchain.

    Whatever is left out is explained in `notes`.
    """
    groups = defaultdict(list)
    for result in found:
        if result.winner:
            groups[result.record["hardware"], result.record["tuner"]].append(result)
    if provisional := sum(not each.winner and each.record["tuner"] != AUTOHEURISTIC for each in found):
        notes.append(f"left out {provisional} provisional: `farm tune` holds the finals that they lack")
    sections = []
    for (name, tuner), won in sorted(groups.items()):
        hardware = parse_class(name)
        if tuner not in tuners():
            notes.append(f"left out {name}/{tuner}: this version of farm has no such tuner")
            continue
        installed = tuners()[tuner].toolchain(hardware)
        chosen = wanted.choose(won, installed)
        keys = {result.record["workload"] for result in chosen}
        missed = Counter(describe_toolchain(each.toolchain) for each in won if each.record["workload"] not in keys)
        why = wanted.explain(won, chosen, installed)
        for other, count in missed.items():
            notes.append(f"left out {count} of {name}/{tuner}, tuned with {other}; {why}")
        chosen = without_revoked_parts(store, tuners()[tuner], chosen, notes)
        if winners := list(_pulled_winners(chosen, store.workloads(keys), tuner in stock_only, notes)):
            sections.append(PulledSection(hardware, tuner, chosen[0].toolchain, winners))
    return sections


def _pulled_winners(
    chosen: list[TaskResult], workloads: dict[str, Workload], stock_only: bool, notes: list[str]
) -> Iterable[PulledWinner]:
    """Yields the winners to store, and adds to `notes` those that are left out or were timed on a busy device."""
    for result in chosen:
        workload = workloads.get(result.record["workload"])
        if workload and (winner := pulled_winner(result, workload, stock_only)):
            if slowdown_of(result.record) >= TOO_DISTURBED:
                notes.append(f"{describe_task(result.record)} won on a busy device: `farm tune` repeats its final")
            yield winner
        else:
            cause = "no stock candidate passed its final" if workload else "the database lacks its definition"
            notes.append(f"left out {describe_task(result.record)}: {cause}")


def _withdrawn_count(path: Path, store: Store, found: list[TaskResult], classes: list[str]) -> int:
    """Counts the winners of these classes that the folder has from this database, and that it no longer names."""
    try:
        sections = PulledFolder(path).sections()
    except InputError:  # it is absent or damaged, and so serves nothing
        return 0
    standing = {each.task for each in found if each.winner}
    finals = [
        winner.final
        for section in sections
        for winner in section.winners
        if any(map(section.hardware.matches, classes))
        and TaskId(winner.workload["key"], section.hardware.name, digest(section.toolchain)) not in standing
    ]
    return sum(len(store.known_ids(batch, ["final"])) for batch in batched(finals, KEYS_PER_QUERY))


def _explain_empty_pull(store: Store, selectors: list[str], notes: list[str]) -> str:
    """Returns the error message for a pull that found nothing, which lists what the database does hold."""
    machine = [*(gpu.hardware.name for gpu in visible_gpus()), f"{cpu_class(len(usable_cores()))} or fewer threads"]
    counts: dict[str, Counter[bool]] = defaultdict(Counter)
    for each in store.winners():
        where = f"{each.record['hardware']}/{each.record['tuner']} ({describe_toolchain(each.toolchain)})"
        counts[where][each.winner is not None] += 1
    contents = [f"{where}: {count[True]} won, {count[False]} provisional" for where, count in sorted(counts.items())]
    lines = [f"nothing to pull for {', '.join(selectors or machine)}", *(f"  {note}" for note in notes)]
    if not contents:
        return "\n".join([*lines, f"{store.name} holds no winners."])
    advice = "Choose among them with --hardware, --toolchain or --accept-class."
    return "\n".join([*lines, f"{store.name} holds:", *(f"  {line}" for line in contents), advice])


def _check_names(what: str, names: list[str], known: list[str]) -> None:
    for name in names:
        if name not in known:
            raise InputError(f"unknown {what} {name!r}: choose from {', '.join(sorted(known))}")


def _as_list(names: Names) -> list[str]:
    return list(dict.fromkeys([names] if isinstance(names, str) else names))
