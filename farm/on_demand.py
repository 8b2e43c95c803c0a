"""Tunes the kernels that a pulled folder lacks and adds their winners to it, for `scheduler="meta_schedule"`."""

import json
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from farm.api import tune
from farm.compiler.graph.kernel import FusedKernel
from farm.compiler.graph.program import Program
from farm.errors import FarmError
from farm.hardware.classes import HardwareClass
from farm.results.exporting import export_sections
from farm.results.pulling import pull
from farm.runtime.folder import MANIFEST, PulledFolder, PulledSection, replaceable_files, write_folder
from farm.tuners.metaschedule.tuner import TUNER as KERNEL_TUNER


def tune_into(
    folder: Path, program: Program, misses: Sequence[FusedKernel], hardware: HardwareClass, trials: int
) -> None:
    """Tunes the `misses` of a program, with a budget of `trials` for each, and adds their winners to `folder`.

    The records go where `farm tune` would put them, so a kernel that is already in that database costs no trial.
    """
    replaceable_files(folder)  # refuses an unsuitable folder before any time is spent on tuning
    calls = Counter(kernel.key for kernel in program.kernels)
    campaign = {
        "name": "torch-compile",
        "hardware": [hardware.name],
        "budget": {"trials": trials},
        "workloads": [{"fused_kernels": "kernels.json"}],
    }
    with tempfile.TemporaryDirectory(prefix="farm-compile-") as scratch:
        root = Path(scratch)
        kernels = [{"kernel": kernel.describe(), "calls": calls[kernel.key]} for kernel in misses]
        (root / "kernels.json").write_text(json.dumps(kernels))
        (root / "campaign.yaml").write_text(json.dumps(campaign))
        summary = tune(root / "campaign.yaml")
        if summary.failures and not summary.tasks:
            raise FarmError(f"cannot tune for {hardware}: {'; '.join(summary.failures)}")
        _add_kernels(folder, pull(root / "pulled", hardware=hardware.name).folder, hardware)


def _add_kernels(folder: Path, pulled: PulledFolder, hardware: HardwareClass) -> None:
    """Adds the kernel winners of `pulled` to `folder`, whose contents may have come from another database.

    The folder's own winner for a kernel stays. Its kernel winners for this class are dropped only if they are from
    another toolchain, since a section has just one.
    """

    def is_kernel_section(section: PulledSection) -> bool:
        return section.hardware == hardware and section.tuner == KERNEL_TUNER.name

    old = PulledFolder(folder) if (folder / MANIFEST).exists() else None
    old_sections = old.sections() if old else []
    new = next(filter(is_kernel_section, pulled.sections()), None)
    if new is None:
        return
    winners = {winner.workload["key"]: winner for winner in new.winners}
    for section in filter(is_kernel_section, old_sections):
        if section.toolchain == new.toolchain:
            winners |= {winner.workload["key"]: winner for winner in section.winners}
    merged, exported = export_sections([replace(new, winners=list(winners.values()))], formats=[])
    others = [section for section in old_sections if not is_kernel_section(section)]
    files = (old.files if old else {}) | exported
    write_folder(folder, others + merged, accepted=old.accepted if old else [], files=files)
