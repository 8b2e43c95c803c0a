"""Puts a comparison into plain words."""

from farm.comparison.report import Comparison
from farm.comparison.significance import Change

_WIDE_INTERVAL = 1.1  # if the gain may be this large, the noise is to blame for finding none


def verdict(comparison: Comparison, is_search_over: bool = True) -> str:
    """Returns a few sentences that say whether the winners are worth deploying, and whether to tune for longer."""
    if comparison.flaw:
        return f"No verdict: {comparison.flaw}."
    if not comparison.entries:
        return "Nothing to gain here: the program launched no Triton kernel and ran no graph of torch.compile."
    if not comparison.is_conclusive:
        return "Nothing gained: the folder has no winner for what this program runs on this machine."
    warning = "The results differ with the winners, so check them before you deploy."
    first = [warning] if comparison.agreement.status == "differ" else []
    last = [] if is_search_over else ["The search had not finished: repeat the command to go on with it."]
    return " ".join([*first, _main_finding(comparison, is_search_over), *_other_findings(comparison), *last])


def format_seconds(seconds: float) -> str:
    if seconds < 0.1:
        return f"{1000 * seconds:.3g} ms"
    return f"{seconds:,.{0 if seconds >= 100 else 1 if seconds >= 10 else 2}f} s"


def format_interval(change: Change) -> str:
    return f"{change.low:.2f}x to {change.high:.2f}x" if change.low >= 0.01 else "unbounded"


def _main_finding(comparison: Comparison, is_search_over: bool) -> str:
    change, what = comparison.headline, "the steady work" if comparison.steady else "the whole run"
    if change.is_gain:
        return f"The winners make {what} {change.speedup:.2f}x as fast ({format_interval(change)})."
    if change.is_loss:
        return f"The winners make {what} slower: {change.speedup:.2f}x as fast ({format_interval(change)})."
    if change.high >= _WIDE_INTERVAL:
        return (
            f"No gain was shown: the runs are too noisy to tell (the interval for {what} is "
            f"{format_interval(change)}). "
            "Use a quiet machine, a longer program or more --rounds."
        )
    gains_elsewhere = (comparison.start_up and comparison.start_up.is_gain) or comparison.starts_sooner
    no_gain = "Nothing to gain here" if is_search_over else "No gain so far"
    opening = "The gain is in start-up alone" if gains_elsewhere else no_gain
    return f"{opening}: {what} is as fast as before, within the noise ({format_interval(change)})."


def _other_findings(comparison: Comparison) -> list[str]:
    findings, start_up, whole = [], comparison.start_up, comparison.whole
    if start_up and (start_up.is_gain or start_up.is_loss):
        findings.append(f"Start-up takes {format_seconds(start_up.farm)} in place of {format_seconds(start_up.stock)}.")
    if start_up and (whole.is_gain or whole.is_loss):
        findings.append(f"The whole run is {whole.speedup:.2f}x as fast.")
    elif start_up and comparison.headline.is_gain:
        findings.append("In the whole run, with its start-up, that is within the noise.")
    if comparison.starts_sooner:
        stock, farm = map(format_seconds, comparison.first_runs)
        findings.append(f"With empty caches, one run took {farm} in place of {stock}.")
    return findings
