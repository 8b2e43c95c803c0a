"""Stores a dense layer's tilings as JSON, and runs the layer with the one that was tuned for the rows of each call."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from farm.canonical import Json
from farm.compiler.graph.kernel import FusedKernel
from farm.compiler.graph.scalars import dtype_name
from farm.compiler.graph.sizes import resolved
from farm.compiler.templates.dense import DenseTiling, dense_product
from farm.compiler.tir.build import BuiltFunction

# The numbers that a tuned tiling sets, and the most that each may be. The rest of a tiling is the default's, so that
# all tilings of a layer read one packed copy of its weight.
TILING_LIMITS = {"rows": 32, "chunk_rows": 512, "depth_block": 4096}


def layer_of(kernel: FusedKernel) -> Json | None:
    """Returns what a dense kernel's tilings are stored under, which is alike for any rows and any epilogue."""
    if not (product := dense_product(kernel)):
        return None
    depth, columns = product.args[1].shape
    return {"depth": depth, "columns": columns, "dtype": dtype_name(product.args[1].dtype)}


def rows_of(kernel: FusedKernel) -> Any:
    """Returns a dense kernel's rows, as an int or a `Size`."""
    product = dense_product(kernel)
    assert product
    return product.shape[0]


def stored_tiling(tiling: DenseTiling) -> Json:
    """Returns the part of a tiling that is tuned."""
    numbers = {name: min(getattr(tiling, name), most) for name, most in TILING_LIMITS.items()}
    return numbers | {"prefetches": tiling.prefetches}


def parse_tiling(stored: Any, default: DenseTiling) -> DenseTiling:
    """Applies a stored tiling to the default one. Raises ValueError unless it is one that the template can take."""
    if not isinstance(stored, dict) or stored.keys() != {*TILING_LIMITS, "prefetches"}:
        raise ValueError(f"a tiling needs {', '.join(TILING_LIMITS)} and prefetches, and this is {stored!r}")
    for name, most in TILING_LIMITS.items():
        if type(stored[name]) is not int or not 1 <= stored[name] <= most:
            raise ValueError(f"a tiling's {name} should be from 1 to {most}, not {stored[name]!r}")
    if type(stored["prefetches"]) is not bool:
        raise ValueError(f"a tiling's prefetches should be true or false, not {stored['prefetches']!r}")
    return replace(default, **stored)


@dataclass(frozen=True, kw_only=True)
class BuiltByRows(BuiltFunction):
    """Holds several builds of one dense kernel, which pack its weight alike. The inherited fields are the first's."""

    rows: Any  # in the kernel's own variables
    variables: Sequence[str]
    cuts: Sequence[int]  # the most rows that each build but the last takes
    builds: Sequence[BuiltFunction]

    @staticmethod
    def join(kernel: FusedKernel, cuts: Sequence[int], builds: Sequence[BuiltFunction]) -> BuiltFunction:
        if len(builds) == 1:
            return builds[0]
        rows, variables = rows_of(kernel.generic), [f"n{n}" for n in range(len(kernel.variables))]
        return BuiltByRows(
            builds[0].module, builds[0].packers, rows=rows, variables=variables, cuts=cuts, builds=builds
        )

    @cached_property
    def main(self) -> Callable[..., None]:
        functions, rows, variables, cuts = [x.main for x in self.builds], self.rows, self.variables, self.cuts

        def run(*arguments: Any) -> None:
            count = resolved(rows, dict(zip(variables, arguments, strict=False)))
            functions[bisect_left(cuts, count)](*arguments)

        return run
