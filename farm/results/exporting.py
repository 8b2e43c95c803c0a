"""Collects the files that tuners write for a pulled folder: their own, and those in other tools' formats."""

import tempfile
from pathlib import Path

from farm.errors import FarmError
from farm.records.types import is_template
from farm.runtime.folder import PulledSection
from farm.tuners.protocol import Tuner
from farm.tuners.registry import tuners


def export_sections(sections: list[PulledSection], formats: list[str]) -> tuple[list[PulledSection], dict[str, bytes]]:
    """Returns the sections with the `fields` that their tuners give, and the files by their paths in the folder.

    Raises FarmError if an export fails, or if no winner can be written in one of the `formats`.
    """
    with tempfile.TemporaryDirectory(prefix="farm-export-") as scratch:
        root = Path(scratch)
        exported = [_export_section(tuners()[section.tuner], section, formats, root) for section in sections]
        files = {str(file.relative_to(root)): file.read_bytes() for file in root.rglob("*") if file.is_file()}
    if empty := [name for name in formats if not any(file.split("/")[1] == name for file in files)]:
        raise FarmError(f"nothing to pull: no winner can be written in the format {empty[0]}")
    return exported, files


def _export_section(tuner: Tuner, section: PulledSection, formats: list[str], root: Path) -> PulledSection:
    def folder(name: str) -> Path:
        (path := root / section.hardware.name / name).mkdir(parents=True, exist_ok=True)
        return path

    choices = [(x.workload, *(x.exported or (x.candidate, x.microseconds))) for x in section.winners]
    winners = [choice for choice in choices if not is_template(choice[1])]
    try:
        fields = tuner.export(winners, section.hardware, folder(tuner.name))
        for name in formats:
            if name in tuner.formats:
                tuner.export_as(name, winners, section.hardware, section.toolchain, folder(name))
    except FarmError:
        raise
    except Exception as error:  # definitions and candidates are opaque, so a damaged one shows only here
        raise FarmError(f"cannot export {section.hardware}/{tuner.name}: {error!r}") from error
    return PulledSection(section.hardware, section.tuner, section.toolchain, section.winners, fields)
