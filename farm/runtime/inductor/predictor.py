"""Predicts how to run a matrix product that Inductor lowers and that has no winner."""

from collections.abc import Mapping

from farm.hardware.classes import HardwareClass
from farm.records.types import Candidate
from farm.runtime.heuristics.pulled import Heuristic, Heuristics
from farm.runtime.heuristics.subjects import gemm_context, gemm_subject
from farm.runtime.inductor.gemms import OPERATORS, Gemm, check_choice
from farm.runtime.inductor.toolchain import toolchain


def heuristics_by_operator(heuristics: Heuristics, hardware: HardwareClass) -> dict[str, Heuristic]:
    """Returns the heuristics that apply here. Raises ValueError for a choice that this version cannot apply."""
    found = {op: heuristics.find(gemm_subject(op), hardware, toolchain(hardware))[0] for op in OPERATORS}
    usable = {op: heuristic for op, heuristic in found.items() if heuristic}
    for heuristic in usable.values():
        for choice in heuristic.model.configs:
            check_choice(choice)
    return usable


def predicted_choices(heuristics: Mapping[str, Heuristic], gemm: Gemm) -> list[Candidate]:
    """Returns a GEMM's choices, best first, or none where the model is unsure.

    It leaves out those that were too large for the device at any shape, since Inductor would find that out too late.
    """
    if gemm.op not in heuristics:
        return []
    heuristic = heuristics[gemm.op]
    ranked = heuristic.model.predict(gemm_context(gemm.to_json()), len(heuristic.model.configs)).configs
    return [each for each in ranked if each not in heuristic.oversized and gemm.k % each.get("k_split", 1) == 0]
