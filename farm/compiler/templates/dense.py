"""Writes a dense layer, with its epilogue, for any number of rows.

The weight is packed into panels as wide as a register tile. That width depends on the weight and the CPU alone, so
every number of rows reads the same packed copy. The loops are:

    for task:                      in parallel: a matrix of the batch, a chunk of rows and a panel
      for block:                   a part of the depth, whose piece of the panel stays in L1
        for tile:                  the chunk's whole register tiles
          sums += left * panel     while the next block is prefetched
        one shorter tile           with a branch for each height that it can have
      for row:
        epilogue
"""

import math
from dataclasses import dataclass
from typing import Any

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from farm.compiler.graph.kernel import FusedKernel, parameter_shape
from farm.compiler.graph.nodes import Node, View
from farm.compiler.graph.primfunc import KernelValues, written_function
from farm.compiler.graph.scalars import Expr, dtype_name, working_dtype
from farm.compiler.graph.sizes import Size
from farm.compiler.graph.variables import in_tir
from farm.compiler.schedules.arithmetic import ceil_div
from farm.compiler.schedules.cpu.machine import MIN_PARALLEL_WORK, CpuSpec
from farm.compiler.schedules.cpu.tiles import MatmulShape, ranked_tilings
from farm.compiler.templates.register_tile import RegisterTile, temporary, when
from farm.compiler.tir.packing import Scheduled

_CACHE_LINE = 64
_BLOCK_BYTES = 24 * 1024
_CHUNK_ROWS = 192
_STREAMED_DEPTH = 4096


@dataclass(frozen=True)
class DenseTiling:
    """Says how a dense layer is cut up. Only `vectors` decides how the weight is packed."""

    rows: int  # of a whole register tile
    vectors: int
    chunk_rows: int  # the most that one task takes
    depth_block: int
    prefetches: bool = True  # or else the block is read as several streams, which suits a single tile


def dense_product(kernel: FusedKernel, *, batched: bool = False) -> Node | None:
    """Returns the kernel's product if this template can compute it: a matrix times a weight, summed in float32.

    With `batched`, that may also be a stack of fixed size with a weight for each matrix, as in Winograd's convolution.
    """
    for node in kernel.nodes:
        if node.name == "matmul" and working_dtype(node.dtype) == "float32":
            weight, order = node.args[1], tuple(node.args[3])
            is_stack = batched and order == (0, 1, 2) and weight.is_dense and not kernel.variables
            readers = [view for other in kernel.nodes for view in other.operands() if view == weight]
            if weight.is_static and (order == (0, 1) or is_stack) and len(readers) == 1:
                return node
    return None


def default_tiling(kernel: FusedKernel, machine: CpuSpec) -> DenseTiling:
    """Returns the tiling with the register tile that the schedules rank first for a hundred rows or so."""
    product = dense_product(kernel, batched=True)
    assert product
    (*_, depth, columns), item_bytes, lanes = product.args[1].shape, product.args[1].dtype.itemsize, machine.lanes(4)
    problem = MatmulShape(1, 120, columns, depth, 120 * depth * item_bytes, item_bytes, lanes)
    best = ranked_tilings(problem, machine)[0]
    if isinstance(product.shape[-2], int) and product.shape[-2] <= best.rows:  # nothing is read twice
        return DenseTiling(best.rows, best.vectors, best.rows, min(depth, _STREAMED_DEPTH), prefetches=False)
    blocks = ceil_div(depth * best.vectors * lanes * item_bytes, _BLOCK_BYTES)
    return DenseTiling(best.rows, best.vectors, _CHUNK_ROWS, ceil_div(depth, 4 * blocks) * 4)


def dense_functions(kernel: FusedKernel, tiling: DenseTiling, machine: CpuSpec) -> Scheduled:
    """Returns the kernel's function and the one that packs its weight. The kernel must be `generic`."""
    return _DenseWriter(kernel, tiling, machine).functions()


class _DenseWriter:
    """Writes the loops that this module describes."""

    def __init__(self, kernel: FusedKernel, tiling: DenseTiling, machine: CpuSpec) -> None:
        product = dense_product(kernel, batched=True)
        assert product
        self._kernel, self._product, self._tiling, self._cores = kernel, product, tiling, machine.cores
        self._weight: View = product.args[1]
        *self._batch, self._depth, self._columns = self._weight.shape
        self._tile = RegisterTile(tiling.rows, tiling.vectors, machine.lanes(4))
        self._panels = ceil_div(self._columns, self._tile.width)
        self._values = KernelValues(kernel, tirx.decl_buffer, "cpu")
        self._packed = self._packed_buffer()
        self._values.parameters[self._weight] = self._packed

    def functions(self) -> Scheduled:
        with IRBuilder() as builder:
            self._tasks()
        main = written_function(self._values, builder.get())
        index = self._kernel.inputs.index(self._weight)
        return main, {index: self._packing().with_attr("global_symbol", f"pack_{index}")}

    def _packed_buffer(self) -> Any:
        size = math.prod(self._batch) * self._panels * self._depth * self._tile.width
        if size >= 2**31 - 2**20:  # prefetching reaches past the end
            raise OverflowError("it has a weight too large for 32-bit indices")
        return tirx.decl_buffer((size,), dtype_name(self._weight.dtype), "packed")

    def _packing(self) -> tirx.PrimFunc:
        """Returns the function that copies the weight to [matrix, panel, depth, column].

        The last panel is filled up by repeating the last column, and the sums of those columns are dropped.
        """
        weight, packed, width = self._weight, self._packed_buffer(), self._tile.width
        original = tirx.decl_buffer(parameter_shape(weight), dtype_name(weight.dtype), "weight")
        panels = math.prod(self._batch) * self._panels
        with IRBuilder() as builder, T.parallel(panels) as panel, T.grid(self._depth, width) as (k, within):
            column = tirx.min(panel % self._panels * width + within, self._columns - 1)
            index = self._index(panel // self._panels, k, column)
            value = original[tuple(index[axis] for axis in weight.axes or ()) or 0]
            T.buffer_store(packed, value, [(panel * self._depth + k) * width + within])
        return tirx.PrimFunc([original, packed], builder.get()).with_attrs({"tirx.noalias": True, "s_tir": True})

    def _index(self, matrix: Expr, row: Expr, column: Expr) -> list[Expr]:
        return [matrix, row, column] if self._batch else [row, column]

    def _tasks(self) -> None:
        """Writes the loop over tasks. The rows are shared out evenly, in enough chunks to occupy every core."""
        height, rows = self._tile.rows, in_tir(self._product.shape[-2])
        most_tiles = ceil_div(self._tiling.chunk_rows, height)
        tiles = (rows + height - 1) // height
        panels = math.prod(self._batch) * self._panels
        fewest = 1 if panels >= 8 * self._cores or panels % self._cores == 0 else self._cores
        chunks = (tiles + most_tiles * fewest - 1) // (most_tiles * fewest) * fewest
        work = math.inf if isinstance(self._product.size, Size) else self._product.size * self._depth
        in_parallel = self._cores > 1 and work >= MIN_PARALLEL_WORK * self._tile.lanes
        with (T.parallel if in_parallel else T.serial)(chunks * panels) as task:
            chunk, panel = task // self._panels, task % self._panels
            matrix, chunk = (chunk // chunks, chunk % chunks) if self._batch else (0, chunk)
            # The first chunks take a tile more. `chunk * tiles` would overflow beyond a million rows or so.
            share, extra = tirx.truncdiv(tiles, chunks), tirx.truncmod(tiles, chunks)
            first = T.Bind((chunk * share + tirx.min(chunk, extra)) * height)
            end = ((chunk + 1) * share + tirx.min(chunk + 1, extra)) * height
            count = T.Bind(tirx.min(end, rows) - tirx.min(first, rows))
            sums = temporary(most_tiles * height, self._tile.width)
            with T.serial(count) as row, self._tile.columns() as column:
                T.buffer_store(sums, T.float32(0), [row, column])
            with T.serial(ceil_div(self._depth, self._tiling.depth_block)) as block:
                self._block(sums, matrix, first, count, panel, block)
            self._epilogue(sums, matrix, first, count, panel)

    def _block(self, sums: Any, matrix: Expr, first: Expr, count: Expr, panel: Expr, block: Expr) -> None:
        """Adds one block of the depth to the sums of `count` rows, from row `first` on."""
        height, width, rows = self._tile.rows, self._tile.width, self._product.shape[-2]
        left, start = self._values.read(self._product.args[0]), block * self._tiling.depth_block
        unroll = math.gcd(self._depth, self._tiling.depth_block, 4)
        steps = tirx.min(self._tiling.depth_block, self._depth - start) // unroll
        place = ((matrix * self._panels + panel) * self._depth + start) * width
        # Between them, the tiles prefetch the next block at an even pace, so that memory is never idle.
        tiles = tirx.max((count + height - 1) // height, 1)
        pace = T.Bind(tirx.truncdiv(unroll * width + tiles - 1, tiles))
        lines = ceil_div(unroll * width * self._weight.dtype.itemsize, _CACHE_LINE)

        def add_tile(number: Expr, tile: RegisterTile) -> None:
            fetches = max(1, lines // 2) if tile.rows == height else lines

            def prefetch(step: Expr) -> None:
                for part in range(fetches if self._tiling.prefetches else 0):
                    ahead = self._tiling.depth_block * width + (number * steps + step) * pace + part * pace // fetches
                    address = tirx.address_of(self._packed[place + ahead])
                    T.evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", address, 0, 2, 1))

            partial = tile.multiply(
                lambda row, k: left(self._index(matrix, first + number * height + row, start + k)),
                lambda k, column: self._packed[place + k * width + column].astype("float32"),
                steps,
                unroll=unroll,
                streams=not self._tiling.prefetches,
                before_step=prefetch,
            )
            with tile.columns() as column:
                for row, values in enumerate(partial):
                    at = [number * height + row, column]
                    T.buffer_store(sums, sums[tuple(at)] + values[column], at)

        any_rows = isinstance(rows, Size)
        if any_rows or rows >= height:
            with T.serial(count // height) as number:
                add_tile(number, self._tile)
        for remaining in range(1, height) if any_rows else {rows % height} - {0}:
            with when(tirx.EQ(count % height, remaining)):
                add_tile(count // height, self._tile._replace(rows=remaining))

    def _epilogue(self, sums: Any, matrix: Expr, first: Expr, count: Expr, panel: Expr) -> None:
        """Applies the bias and the kernel's other nodes to the sums, and stores the results."""
        values, width, lanes, bias = self._values, self._tile.width, self._tile.lanes, self._product.args[2]

        def store(row: Expr, column: Expr) -> None:
            index = self._index(matrix, first + row, panel * width + column)
            result = sums[row, column] + values.read(bias)(index) if bias else sums[row, column]
            T.add_to_parent(values.store(self._product, result, index))

        def store_columns(columns: int) -> None:
            with T.serial(count) as row:
                with T.serial(columns // lanes) as vector, T.vectorized(lanes) as lane:
                    store(row, vector * lanes + lane)
                if columns % lanes:
                    with T.serial(columns - columns % lanes, columns) as column:
                        store(row, column)

        with when(panel < self._columns // width):
            store_columns(width)
        if self._columns % width:
            with when(panel >= self._columns // width):
                store_columns(self._columns % width)
