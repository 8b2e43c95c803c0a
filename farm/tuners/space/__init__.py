"""Spaces of flat configs and their search, for any tuner. Importing this loads only the standard library."""

from farm.tuners.space.config import Config, Group
from farm.tuners.space.constraint import Constraint, Expression
from farm.tuners.space.search import Search
from farm.tuners.space.space import Space
from farm.tuners.space.widening import widen

__all__ = ["Config", "Constraint", "Expression", "Group", "Search", "Space", "widen"]
