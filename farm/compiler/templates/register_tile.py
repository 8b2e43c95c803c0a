"""Writes the innermost loop of a product, whose sums stay in registers. Call these functions within an IRBuilder."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from tvm.script.ir_builder import tirx as T

from farm.compiler.graph.scalars import Expr


def temporary(*shape: int) -> Any:
    """Allocates float32 values that last until the end of the enclosing loop's body."""
    return T.alloc_buffer(shape, "float32", layout=None)


@contextmanager
def when(condition: Expr) -> Iterator[None]:
    with T.If(condition), T.Then():
        yield


class RegisterTile(NamedTuple):
    """Describes sums of `rows` rows by `vectors` vector registers of `lanes` columns each."""

    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @contextmanager
    def columns(self) -> Iterator[Expr]:
        """Opens unrolled and vectorised loops over the tile's width, and yields the column."""
        with T.unroll(self.vectors) as vector, T.vectorized(self.lanes) as lane:
            yield vector * self.lanes + lane

    def multiply(
        self,
        left: Callable[[int, Expr], Expr],
        right: Callable[[Expr, Expr], Expr],
        steps: Expr,
        *,
        unroll: int = 1,
        streams: bool = False,
        before_step: Callable[[Expr], None] | None = None,
    ) -> list[Any]:
        """Sums `left(row, k) * right(k, column)` over `steps * unroll` values of k, and returns each row's sums.

        With `streams`, the unrolled steps lie far apart, so that the hardware prefetches along each on its own.
        """
        sums = [temporary(self.width) for _ in range(self.rows)]  # TVM would put one large buffer on the heap
        with self.columns() as column:
            for row in sums:
                T.buffer_store(row, T.float32(0), [column])
        with T.serial(steps) as step:
            if before_step:
                before_step(step)
            with T.unroll(unroll) as within:
                k = within * steps + step if streams else step * unroll + within
                for number, row in enumerate(sums):
                    with self.columns() as column:
                        T.buffer_store(row, row[column] + left(number, k) * right(k, column), [column])
        return sums
