"""Puts a new capture into a campaign that the user has edited.

It compares three versions: the user's, the last capture's and the new one's. Whatever the user added, changed or
deleted stays so, and whatever they left alone follows the new capture.
"""

from typing import Any

from farm.campaign.document import read_value
from farm.campaign.text_edits import REMOVED, edit_text
from farm.canonical import Json
from farm.runtime.capture.campaign import CapturedCampaign, item_lines, subject_of

_FOLLOWED = ("weight", "share", "hardware")  # the keys of an entry that follow the capture until the user changes them


def keep_edits(
    text: str, last: CapturedCampaign | None, new: CapturedCampaign, is_whole: bool
) -> tuple[str, CapturedCampaign] | None:
    """Returns the campaign's text with the new capture in it, and the `last` for the next call.

    Returns None if the text is no campaign, or cannot be changed.
    `last` is None for a campaign that was written by hand, or whose data folder has no copy of its capture.
    """
    try:
        theirs = read_value(text)
        if not isinstance(theirs, dict) or not isinstance(theirs["workloads"] or [], list):
            return None
        wanted = _merged(theirs, last, new) if last else _merged_without_last(theirs, new, is_whole)
        edited = _with_notes(edit_text(text, wanted, item_lines), last.notes if last else [], new.notes)
        return edited, new.extended(_deleted(theirs, last), weighs=False) if last else new
    except (KeyError, ValueError):
        return None


def _merged(theirs: Json, last: CapturedCampaign, new: CapturedCampaign) -> Json:
    old_top, new_top = last.value(), new.value()
    successors = [_counterpart(entry, new.entries) for entry in last.entries]
    entries: list[Any] = []
    for entry in theirs["workloads"] or []:
        if (old := _counterpart(entry, last.entries)) is None:
            successors.append(successor := _counterpart(entry, new.entries))
            entries.append(_refreshed(entry, successor, is_whole=False) if successor else entry)
        elif successor := _counterpart(old, new.entries):
            entries.append(_merged_entry(entry, old, successor))
        else:
            entries.append(REMOVED if entry in old_top["workloads"] else entry)
    top = _follow(theirs, old_top, new_top, "hardware")
    # Hardware that the user chose for the whole campaign holds for the new entries too.
    is_chosen = "hardware" in old_top and theirs.get("hardware") != old_top["hardware"]
    added = [entry for entry in new.entries if entry not in successors]
    return top | {"workloads": entries + [_placed(entry, top, is_chosen) for entry in added]}


def _deleted(theirs: Json, last: CapturedCampaign) -> CapturedCampaign:
    """Returns the entries and launches that the user has deleted, to be remembered even while no capture finds them."""
    pairs = [(entry, _counterpart(entry, last.entries)) for entry in theirs["workloads"] or []]
    entries = []
    for old in last.entries:
        if "launches" not in old:
            entries += [old] * all(origin is not old for _, origin in pairs)
            continue
        shapes = [launch.get("shape") for entry, origin in pairs if origin is old for launch in entry["launches"]]
        if launches := [launch for launch in old["launches"] if launch["shape"] not in shapes]:
            entries.append(old | {"launches": launches})
    return CapturedCampaign(last.name, entries, [])


def _merged_without_last(theirs: Json, new: CapturedCampaign, is_whole: bool) -> Json:
    """Refreshes the entries that the campaign has for the captured kernels, and adds the others. It removes none."""
    pairs = [(entry, _counterpart(entry, new.entries)) for entry in theirs["workloads"] or []]
    entries = [_refreshed(entry, successor, is_whole) if successor else entry for entry, successor in pairs]
    added = [entry for entry in new.entries if all(entry is not successor for _, successor in pairs)]
    return theirs | {"workloads": entries + [_placed(entry, theirs, is_chosen=False) for entry in added]}


def _counterpart(entry: Any, captured: list[Json]) -> Json | None:
    """Returns the captured entry with one of this entry's launches, or else with its subject, best on its hardware."""
    files = [launch.get("file") for launch in _launches(entry)]
    if not isinstance(entry, dict) or ("triton" in entry and not files):
        return None

    def likeness(other: Json) -> tuple[bool, bool, bool]:
        is_same_kernel = subject_of(other) == subject_of(entry)
        shares_launch = any(launch["file"] in files for launch in _launches(other))
        return (
            shares_launch or is_same_kernel,
            is_same_kernel and other["hardware"] == entry.get("hardware"),
            shares_launch,
        )

    best = max(captured, key=likeness, default=None)
    return best if best and any(likeness(best)) else None


def _launches(entry: Any) -> list[Json]:
    """Returns an entry's launches, or none if it has no proper list of them."""
    launches = entry.get("launches") if isinstance(entry, dict) else None
    return launches if isinstance(launches, list) and all(isinstance(each, dict) for each in launches) else []


def _refreshed(entry: Json, new: Json, is_whole: bool) -> Json:
    """Merges an entry whose earlier capture is not known. Its launches count as unedited if they sum to its weight."""
    if "launches" not in new:
        return entry
    counts = [launch.get("count") for launch in entry["launches"]]
    is_unedited = all(isinstance(count, int) for count in counts) and entry.get("weight") == sum(counts)
    if is_unedited and is_whole:
        return _merged_entry(entry, {"weight": entry["weight"], "launches": entry["launches"]}, new)
    return _merged_entry(entry, {"launches": []}, new)


def _merged_entry(entry: Json, old: Json, new: Json) -> Json:
    """Returns the user's entry with the new launches and weight, except for the shapes and values that they changed."""
    if "launches" not in new:
        # A listed shape has to lie within the ranges, so those two follow only together.
        sizes = ("ranges", "shapes") if all(entry.get(key) == old.get(key) for key in ("ranges", "shapes")) else ()
        return _follow(entry, old, new, *_FOLLOWED, *sizes)
    theirs = entry["launches"]
    their_shapes = [launch.get("shape") for launch in theirs]
    edited_shapes = [launch.get("shape") for launch in theirs if launch not in old["launches"]]
    deleted_shapes = [launch.get("shape") for launch in old["launches"] if launch.get("shape") not in their_shapes]
    deleted = [launch for launch in old["launches"] if launch not in theirs]
    fresh = [each for each in new["launches"] if each["shape"] not in edited_shapes + deleted_shapes]
    fresh = [each for each in fresh if each not in deleted]
    launches: list[Any] = []
    for launch in theirs:
        if launch not in old["launches"]:
            launches.append(launch)
        elif successor := next((each for each in fresh if each["shape"] == launch.get("shape")), None):
            launches.append(launch | successor)
            fresh.remove(successor)
        else:
            launches.append(launch if launch.get("shape") in edited_shapes else REMOVED)
    if not fresh and all(launch is REMOVED for launch in launches):
        return entry
    return _follow(entry, old, new, *_FOLLOWED) | {"launches": launches + fresh}


def _follow(theirs: Json, old: Json, new: Json, *keys: str) -> Json:
    """Returns `theirs` with the new capture's value for each key for which it still has the last capture's."""
    return theirs | {key: new[key] for key in keys if key in old and key in new and theirs.get(key) == old[key]}


def _placed(entry: Json, campaign: Json, is_chosen: bool) -> Json:
    """Returns a new entry without its `hardware` where the campaign's should apply."""
    inherits = is_chosen or campaign.get("hardware") == entry["hardware"]
    return {key: value for key, value in entry.items() if key != "hardware" or not inherits}


def _with_notes(text: str, old: list[str], new: list[str]) -> str:
    """Replaces the last capture's notes, which are comments, with the new one's."""
    body, newline = text.removeprefix("\ufeff"), "\r\n" if "\r\n" in text else "\n"
    obsolete = {f"# {note}" for note in old if note not in new}
    kept = "".join(line for line in body.splitlines(keepends=True) if line.rstrip() not in obsolete)
    added = "".join(f"# {note}{newline}" for note in new if note not in old and note not in text)
    return text[: len(text) - len(body)] + added + kept
