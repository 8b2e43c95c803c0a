"""Campaigns of the toy tuner, and reading back what they did."""

from collections import namedtuple

Check = namedtuple("Check", "toy n pid cpus start end")


def toy(name, **keys):
    return {"toy": name, "hardware": "cpu", **keys}


def diary(path):
    lines = [line.split() for line in path.read_text().splitlines()] if path.exists() else []
    return [Check(name, int(n), int(pid), cpus, float(start), float(end)) for name, n, pid, cpus, start, end in lines]


def outcomes(records, name):
    return {
        each["candidate"]["n"]: each["outcome"] for each in records if each["kind"] == "trial" and each["name"] == name
    }
