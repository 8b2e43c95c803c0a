"""Describes spaces of flat configs and searches them, for any tuner.

`Space` says which configs exist, and `Search` says which to measure next, by Bayesian optimisation where there are too
many to measure all. Importing this package loads only the standard library: the numerical modules load when a search
first needs them.
"""

from farm.tuners.space.config import Config, Group
from farm.tuners.space.constraint import Constraint, Expression
from farm.tuners.space.search import Search
from farm.tuners.space.space import Space
from farm.tuners.space.widening import widen

__all__ = ["Config", "Constraint", "Expression", "Group", "Search", "Space", "widen"]
