"""Writes the loops that turn a product's sums into its results: at once, or while AMX computes the next item."""

from functools import partial
from typing import Any, NamedTuple

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from farm.compiler.graph.scalars import Expr
from farm.compiler.templates.matrices import Matrices
from farm.compiler.templates.packing import CACHE_LINE
from farm.compiler.templates.register_tile import (
    addressed_temporary,
    in_sized_vectors,
    named,
    prefetch,
    temporary,
    when,
)
from farm.compiler.templates.values import TemplateValues


class Item(NamedTuple):
    """Says which part of the product a thread computes in one turn, and where its sums are."""

    matrix: Expr
    first: Expr  # row
    count: Expr  # of rows
    panel: Expr
    sums_row: Expr = 0  # of its first row
    # A last tile that would pass the operand's end is moved back. The sums of the rows from `moved` on lie further on.
    moved: Expr = 0
    moved_by: Expr = 0


class Epilogue:
    """Holds a thread's sums, and stores each item's results as soon as it is computed. Make it within an IRBuilder."""

    _items_held = 1

    def __init__(self, matrices: Matrices, values: TemplateValues, shape: tuple[int, int], dtype: str) -> None:
        """Takes the rows and columns of an item's sums."""
        self._matrices, self._values, (self._rows, self._width) = matrices, values, shape
        self.sums: Any = addressed_temporary(self._items_held * self._rows, self._width, dtype=dtype)

    def with_sums(self, item: Item) -> Item:
        """Gives the next item room for its sums."""
        return item

    def pace(self, steps: Expr) -> Expr:
        """Returns how many rows `go_on` must store in each of an item's steps."""
        return 0

    def go_on(self, rows: Expr) -> None:
        """Stores some rows of the previous item, if that has any left."""

    def finish_previous(self) -> None:
        """Stores all of those."""

    def take(self, item: Item) -> None:
        """Takes an item whose sums are complete."""
        self._store(item, 0, item.count)

    def _store(self, item: Item, start: Expr, count: Expr) -> None:
        """Applies the bias and the kernel's other nodes to some rows' sums, and stores the results."""
        matrices, values, width = self._matrices, self._values, self._width

        def store(row: Expr, place: list[Expr], column: Expr, lanes: int) -> None:
            index, in_bias = matrices.result_index(item.matrix, place, item.panel * width + column)
            total = self.sums[row, column]
            total = total + values.read(matrices.bias)(in_bias) if matrices.bias else total
            values.write(matrices.node, total, index, lanes)

        whole, rest = divmod(matrices.columns, width)
        for columns, condition in ((width if whole else 0, item.panel < whole), (rest, item.panel >= whole)):
            if columns:
                with when(condition if whole and rest else True), T.serial(count) as number:
                    row = start + number
                    in_sums = named(item.sums_row + row + tirx.Select(row >= item.moved, item.moved_by, 0))
                    with matrices.result_row(named(item.first + row)) as place:
                        in_sized_vectors(columns, values.lanes, partial(store, in_sums, place))
                        self._after_row(item, place)

    def _after_row(self, item: Item, place: list[Expr]) -> None:
        """Does whatever follows the store of the row that has this `place`."""


class OverlappedEpilogue(Epilogue):
    """Stores an item's results between the next one's tile products, which leave the vector units idle."""

    _items_held = 2

    def __init__(self, matrices: Matrices, values: TemplateValues, shape: tuple[int, int], dtype: str) -> None:
        super().__init__(matrices, values, shape, dtype)
        self._previous = Item(*(temporary(1, dtype="int32") for _ in Item._fields))
        self._stored = temporary(1, dtype="int32")  # of its rows
        self.take(Item(0, 0, 0, 0))

    def with_sums(self, item: Item) -> Item:
        return item._replace(sums_row=named(self._rows - self._previous.sums_row[0]))

    def pace(self, steps: Expr) -> Expr:
        return named(tirx.truncdiv(self._previous.count[0] + steps - 1, tirx.max(steps, 1)))

    def go_on(self, rows: Expr) -> None:
        previous, start = Item(*(named(field[0]) for field in self._previous)), named(self._stored[0])
        count = named(tirx.min(rows, previous.count - start))
        self._store(previous, start, count)
        T.buffer_store(self._stored, start + count, [0])

    def _after_row(self, item: Item, place: list[Expr]) -> None:
        """Prefetches what the row needs in the next panel. The rows lie too far apart for the hardware to do that."""
        matrices, width = self._matrices, self._width
        for column in range(0, width, CACHE_LINE // self._values.output.dtype.itemsize):
            index, _ = matrices.result_index(item.matrix, place, (item.panel + 1) * width + column)
            for element in self._values.streamed_at(index):
                prefetch(element)

    def finish_previous(self) -> None:
        self.go_on(self._rows)

    def take(self, item: Item) -> None:
        for field, value in zip(self._previous, item, strict=True):
            T.buffer_store(field, tirx.convert(value), [0])
        T.buffer_store(self._stored, 0, [0])
