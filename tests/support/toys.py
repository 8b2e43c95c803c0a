"""Writes campaign entries for the toy tuner, and reads back what they did."""

from collections import namedtuple

Check = namedtuple("Check", "toy n pid cpus start end")


def toy(name, **keys):
    return {"toy": name, "hardware": "cpu", **keys}


def logged_checks(path):
    """Returns the checks that the toy tuner has logged in an entry's `check_log` file."""
    lines = [line.split() for line in path.read_text().splitlines()] if path.exists() else []
    return [Check(name, int(n), int(pid), cpus, float(start), float(end)) for name, n, pid, cpus, start, end in lines]


def outcomes(records, name):
    """Returns the outcome of each trial of a workload, by its candidate's number."""
    return {
        each["candidate"]["n"]: each["outcome"] for each in records if each["kind"] == "trial" and each["name"] == name
    }
