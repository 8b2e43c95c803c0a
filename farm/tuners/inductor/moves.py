"""The changes worth trying on a model, ranked by the roofline before any is measured.

A move is part of a candidate: {"settings": {...}, "gemms": {...}}. A space is what discovery saw:

    gemms        {key: its work over all calls}
    variants     [{"settings", "gemms": keys}]: the defaults first, then settings under which other GEMMs appear
    fusions      {kind: the work of each operation that it would join}
    winners      {key: choice} where a template won; templates: {key: the best template}
"""

import math
from collections.abc import Iterator

from farm.canonical import Json, canonical
from farm.database.records import Candidate
from farm.hardware.roofline import estimated_microseconds
from farm.runtime.inductor.gemms import ATEN
from farm.runtime.inductor.recipes import FUSION_KINDS

Move = Json

# The kinds of fusion that a setting acts on; none means any.
_SETTINGS: list[tuple[Json, tuple[str, ...]]] = [
    ({"realize_opcount_threshold": 4}, ()),
    ({"aggressive_fusion": True}, ()),
    ({"loop_ordering_after_fusion": False}, ()),
    ({"fusion_order": "roofline"}, FUSION_KINDS),
    ({"comprehensive_padding": False}, ()),
    ({"realize_opcount_threshold": 120, "realize_reads_threshold": 16}, ()),
    ({"max_fusion_size": 4}, FUSION_KINDS),
    ({"pick_loop_orders": False}, ()),
    ({"fusion_order": "nearest"}, FUSION_KINDS),
    ({"max_fusion_size": 256}, FUSION_KINDS),
]
_CUDA_SETTINGS: list[Json] = [
    {"combo_kernels": True},
    {"triton.persistent_reductions": False},
    {"split_reductions": False},
]
_TEMPLATE_SETTINGS: list[Json] = [
    {"epilogue_fusion_first": True},
    {"prologue_fusion": False},
    {"epilogue_fusion": False},
]
_LIKELY_GAIN_OF_A_GEMM = 0.2  # it is near its roofline already, and gains only its epilogue's traffic


def applied(candidate: Candidate, move: Move) -> Candidate:
    """In one form, so that equal candidates have equal keys."""
    gemms = candidate.get("gemms", {}) | move.get("gemms", {})
    parts = {
        "settings": candidate.get("settings", {}) | move.get("settings", {}),
        "gemms": {key: choice for key, choice in gemms.items() if choice != ATEN},
    }
    return {name: part for name, part in parts.items() if part}


def default_candidates(space: Json) -> list[Candidate]:
    """Inductor's own fusion with the GEMM winners, and with ATen alone. It pads where it finds that faster."""
    variants = [each for each in space["variants"] if set(each["settings"]) <= {"force_shape_pad"}]
    tuned = [applied({}, _with(variant, space.get("winners", {}))) for variant in variants]
    return list({canonical(each): each for each in (*tuned, {})}.values())


def ranked_moves(space: Json) -> list[Move]:
    """Most time at stake first."""
    if space.get("settings") is not None:
        chosen = [{"settings": {name: value}} for name, values in space["settings"].items() for value in values]
        staked = [*((math.inf, move) for move in chosen), *_gemm_moves(space, space["variants"][:1])]
    else:
        staked = [*_gemm_moves(space, space["variants"]), *_setting_moves(space)]
    balance = 2 ** max(0, round(math.log2(space["peak"]["flops"] / space["peak"]["bandwidth"])))
    moves = [move for stake, move in sorted(staked, key=lambda pair: -pair[0]) if stake]
    for move in moves:
        if move["settings"].get("fusion_order") == "roofline":
            move["settings"] = move["settings"] | {"flops_per_byte": balance}
    return moves


def _with(variant: Json, choices: Json) -> Move:
    return {"settings": variant["settings"], "gemms": {key: choices[key] for key in variant["gemms"] if key in choices}}


def _microseconds(space: Json, works: list[list[int]]) -> float:
    peak = space["peak"]
    return sum(estimated_microseconds({"flops": flops, "bytes": size, "dtype": ""}, peak) for flops, size in works)


def _gemm_moves(space: Json, variants: list[Json]) -> Iterator[tuple[float, Move]]:
    times = {key: _microseconds(space, [work]) for key, work in space["gemms"].items()}
    winners, templates = space.get("winners", {}), space.get("templates", {})
    for variant in variants:
        total = sum(times[key] for key in variant["gemms"])
        yield total, _with(variant, winners)
        yield total, _with(variant, templates)
        for key in variant["gemms"]:
            if key in templates:
                other = ATEN if winners.get(key) == templates[key] else templates[key]
                move = {"settings": variant["settings"], "gemms": {key: other}}
                yield _LIKELY_GAIN_OF_A_GEMM * times[key], move


def _setting_moves(space: Json) -> Iterator[tuple[float, Move]]:
    generated = _microseconds(space, space["generated"])
    fused = {kind: _microseconds(space, works) for kind, works in space["fusions"].items()}
    for kind in FUSION_KINDS:
        yield min(generated, fused.get(kind, 0)), {"settings": {f"fuse_{kind}": False}}
    for settings, kinds in _SETTINGS:
        stake = min(generated, sum(fused.get(kind, 0) for kind in kinds)) if kinds else generated
        yield stake, {"settings": settings}
    if space["convolutions"]:
        yield generated, {"settings": {"layout_optimization": False}}
    if space["device"] == "cuda":
        yield from ((generated, {"settings": settings}) for settings in _CUDA_SETTINGS)
    if space.get("templates"):
        yield from ((generated, {"settings": settings}) for settings in _TEMPLATE_SETTINGS)
