"""`scheduler="meta_schedule"`: tunes the kernels that a folder lacks, and adds their winners to it."""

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
from farm.results.pulling import pull
from farm.runtime.folder import MANIFEST, PulledFolder, replaceable_files, write_folder
from farm.tuners.metaschedule.tuner import TUNER as KERNEL_TUNER


def tune_into(
    folder: Path, program: Program, misses: Sequence[FusedKernel], hardware: HardwareClass, trials: int
) -> None:
    """The records go where `farm tune` would put them, so a kernel that is already there costs no trial."""
    replaceable_files(folder)  # or the tuning would be for nothing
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
    """Keeps all else that the folder holds, which may have come from another database."""
    old = PulledFolder(folder) if (folder / MANIFEST).exists() else None
    place, sections = (hardware, KERNEL_TUNER.name), old.sections() if old else []
    new = next((section for section in pulled.sections() if (section.hardware, section.tuner) == place), None)
    if new is None:
        return
    replaced = [section for section in sections if (section.hardware, section.tuner) == place]
    kept = [winner for section in replaced if section.toolchain == new.toolchain for winner in section.winners]
    winners = list({winner.workload["key"]: winner for winner in (*new.winners, *kept)}.values())
    with tempfile.TemporaryDirectory(prefix="farm-export-") as scratch:
        fields = KERNEL_TUNER.export(
            [(x.workload, x.candidate, x.microseconds) for x in winners], hardware, Path(scratch)
        )
        exported = {
            f"{hardware}/{KERNEL_TUNER.name}/{file.name}": file.read_bytes() for file in Path(scratch).iterdir()
        }
    sections = [*(x for x in sections if x not in replaced), replace(new, winners=winners, fields=fields)]
    write_folder(folder, sections, accepted=old.accepted if old else [], files=(old.files if old else {}) | exported)
