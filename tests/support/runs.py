"""Makes the runs of a comparison without running a program."""

from farm.comparison.turns import Run, Turns
from farm.runtime.timing.log import EntryTiming, RunTiming


def run(steady=1.0, start_up=3.0, output="", calls=100, lookups=(), elements=None):
    """Returns a run with one kernel, which takes all of the steady time."""
    outputs = [{"y": {"elements": each, "tolerance": 0.01}} for each in elements or ()]
    entry = EntryTiming("scale N=8", True, calls, calls - 1, steady, set(lookups), outputs, is_kernel=True)
    return Run(steady + start_up, RunTiming(steady, {"key": entry} if calls else {}), output)


def turns(stock=None, farm=None, noise=0.002):
    """Returns a first run and six rounds of each side, given the arguments of `run`. Farm's side has a hit."""
    sides = [], []
    for number in range(7):
        for side, given, sign in ((sides[0], stock or {}, 1), (sides[1], {"lookups": [True]} | (farm or {}), -1)):
            factor = 1 + sign * noise * (number % 3 - 1)
            side.append(run(**given | {"steady": given.get("steady", 1.0) * factor}))
    return Turns(*sides)
