"""Estimates the least time that a kernel can take, from its arithmetic and its memory traffic."""

from farm.records.types import Final, Peak, Trial, Work


def estimated_microseconds(work: Work, peak: Peak) -> float:
    return 1e6 * max(work["flops"] / peak["flops"], work["bytes"] / peak["bandwidth"])


def share_of_roofline(record: Final | Trial, microseconds: float) -> float | None:
    """Returns the roofline's time divided by `microseconds`, so that 1 means the peak rates that torch reaches.

    It is None unless the record is a final of a kernel whose work is known.
    """
    if record["kind"] != "final" or "work" not in record or "peak" not in record:
        return None
    try:
        return estimated_microseconds(record["work"], record["peak"]) / microseconds
    except (KeyError, TypeError, ZeroDivisionError):  # a malformed record has no share
        return None
