"""Starts farm's hooks in every Python subprocess of `farm run`, `farm capture` and `farm.apply`.

Python imports this file at start-up, since its folder is on PYTHONPATH.
"""

import importlib.machinery
import importlib.util
import os
import sys


def _execute(spec: "importlib.machinery.ModuleSpec | None") -> None:
    if spec and spec.loader:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _start_farm(package: str) -> None:
    if "farm" not in sys.modules:  # imported by its path, since the program may live in another environment
        _execute(importlib.util.spec_from_file_location("farm", os.path.join(package, "__init__.py")))
    importlib.import_module("farm.runtime.activation").start()


if __name__ == "sitecustomize":
    _here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _here]
    if sys.version_info[:2] >= (3, 11):  # noqa: UP036 - a program may start any interpreter
        _start_farm(os.path.dirname(os.path.dirname(_here)))
    _execute(importlib.machinery.PathFinder.find_spec("sitecustomize"))  # the user's own, which this one hides
