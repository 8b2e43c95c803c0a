"""Lets Inductor's AutoHeuristic consult a pulled heuristic."""

import warnings
from typing import Any

from torch._inductor.autoheuristic.learned_heuristic_controller import LearnedHeuristicController
from torch._inductor.autoheuristic.learnedheuristic_interface import LearnedHeuristic

from farm.canonical import Json
from farm.errors import MissWarning
from farm.runtime.heuristics import autoheuristic_names
from farm.runtime.heuristics.pulled import Heuristic, argument_names, current_class, installed_toolchain
from farm.runtime.heuristics.subjects import AUTOHEURISTIC


class FarmHeuristic(LearnedHeuristic):
    """Adapts a pulled heuristic to Inductor's LearnedHeuristic interface."""

    def __init__(self, heuristic: Heuristic) -> None:
        self.heuristic = heuristic
        regions = heuristic.model.regions
        self._categories = {(name, str(value)): value for each in regions for name, value in each["when"].items()}

    def get_name(self) -> str:
        return self.heuristic.subject.name

    def check_precondition(self, metadata: Any, context: Any) -> bool:
        """Says whether it applies here and is sure of this shape. If not, PyTorch's own heuristics answer."""
        heuristic = self.heuristic
        capability = heuristic.hardware.capability
        shared_memory = heuristic.metadata.get("shared_memory", autoheuristic_names.SHARED_MEMORY.get(capability, 0))
        if (metadata.shared_memory, tuple(metadata.device_capa)) != (shared_memory, capability):
            return False
        if heuristic.subject.tuner != AUTOHEURISTIC:
            here = current_class()
            if heuristic.why_inapplicable(here, installed_toolchain(heuristic.subject.tuner, here)):
                return False
        return any(choice in metadata.choices for choice in self._ranked(context))

    def get_decision(self, context: Any, choices: list[str]) -> str | None:
        return next((choice for choice in self.get_decisions_ranked(context) or () if choice in choices), None)

    def get_decisions_ranked(self, context: Any) -> list[str] | None:
        if not (ranked := self._ranked(context)):
            return None
        message = f"farm: AutoHeuristic's choices for {self.get_name()} are predicted, not checked"
        warnings.warn(message, MissWarning, stacklevel=1)
        return ranked

    def _ranked(self, context: Any) -> list[str]:
        """Returns AutoHeuristic's names of the predicted choices, best first, or none if the model is unsure."""
        subject, model = self.heuristic.subject, self.heuristic.model
        configs = model.predict(self._context(context.context_dict), len(model.configs)).configs
        names = (
            autoheuristic_names.choice_name(subject, each) for each in configs if each not in self.heuristic.oversized
        )
        return list(dict.fromkeys(filter(None, names)))

    def _context(self, features: Json) -> Json:
        """Translates AutoHeuristic's features into the names and values that the model was trained on."""
        if self.heuristic.subject == autoheuristic_names.MM:
            return autoheuristic_names.mm_context(features) if "using_tf32" in features else {}
        given = {name: features[name] for name in argument_names(self.heuristic.model) if name in features}
        return {name: self._categories.get((name, str(value)), _plain(value)) for name, value in given.items()}


def register(heuristic: Heuristic) -> FarmHeuristic:
    """Puts a heuristic first among those that Inductor consults under its name, in place of an earlier copy."""
    registered = LearnedHeuristicController.existing_heuristics[heuristic.subject.name]
    others = [each for each in registered if not isinstance(each, FarmHeuristic) or each.heuristic != heuristic]
    registered[:] = [FarmHeuristic(heuristic), *others]
    return registered[0]


def _plain(value: Any) -> Any:
    """Turns SymPy's integers, which Inductor's sizes may be, into Python's."""
    return int(value) if getattr(value, "is_Integer", False) else value
