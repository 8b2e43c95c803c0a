"""Holds the micro-kernels that use AMX, whose eight tile registers each hold 16 rows of 64 bytes.

Registers 0 to 3 hold the sums of 32 rows by 32 columns, 4 and 5 the left operand, and 6 and 7 the right.

LLVM's scheduler after register allocation may rename a tile register in one basic block and not in the next, which
loses sums. It runs for AMD's processors, which have no AMX, and for neither a Xeon nor a generic target.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from tvm import tirx
from tvm.script.ir_builder import tirx as T

from farm.compiler.graph.scalars import Expr, constant, is_nan, reinterpret
from farm.compiler.templates.micro_kernels.base import Block, MicroKernel, joined
from farm.compiler.templates.micro_kernels.vector import BYTE_OPERANDS
from farm.compiler.templates.register_tile import RegisterTile, temporary
from farm.hardware.amx import PERMISSION_CALL

_ROWS, _ROW_BYTES = 16, 64
_PRODUCT_CYCLES = 22  # of two tiles, with its share of the loads. Alone it takes 16.
_LEFT, _RIGHT = 4, 6  # the first register of each operand
_SIGN, _SMALLEST_NORMAL, _INFINITY = 0x80000000, 0x00800000, 0x7F800000

# Linux kills a process that uses AMX without having asked. The kernel asks by itself, once, because an executable from
# `farm build` runs where farm does not.
_PERMISSION = """
@farm_asked_for_amx = internal global i8 0

define i32 @farm_ask_for_amx() {{
  %asked = load atomic i8, ptr @farm_asked_for_amx acquire, align 1
  %first = icmp eq i8 %asked, 0
  br i1 %first, label %ask, label %done
ask:
  %status = call i64 asm sideeffect "syscall", "={{rax}},{{rax}},{{rdi}},{{rsi}},~{{rcx}},~{{r11}},~{{memory}}"
    (i64 {}, i64 {}, i64 {})
  store atomic i8 1, ptr @farm_asked_for_amx release, align 1
  br label %done
done:
  ret i32 0
}}
""".format(*PERMISSION_CALL)


def _instruction(name: str, *operands: Any) -> None:
    """Writes an AMX instruction. A Python int among the operands is the number of a tile register."""
    arguments = [tirx.const(x, "uint8") if isinstance(x, int) else x for x in operands]
    T.evaluate(tirx.call_llvm_intrin("void", f"llvm.x86.{name}", *arguments))


def _move(name: str, register: int, element: Expr, row_bytes: Expr) -> None:
    _instruction(name, register, tirx.address_of(element), tirx.convert(row_bytes).astype("int64"))


class _AmxKernel(MicroKernel):
    """Keeps a tile's sums in tile registers during one block of the depth."""

    features = frozenset({"amx"})
    most_unroll = 1
    row_step = _ROWS
    block_bytes = 32 * 1024
    # Each step multiplies these pairs of a left and a right part. Neighbours share an operand, which stays loaded.
    terms: ClassVar[tuple[tuple[int, int], ...]] = ((0, 0),)

    @property
    @abstractmethod
    def _product(self) -> str:
        """Returns the name of the instruction that multiplies two tiles."""

    @property
    def word_dtype(self) -> str:
        return "uint32"

    @property
    def can_read_left_in_place(self) -> bool:
        return self.parts == 1

    @property
    def products_per_cycle(self) -> float:
        return _ROWS * _ROWS * self.depth_step / (_PRODUCT_CYCLES * len(self.terms))

    def tiles(self, rows: int, columns: int, depth: int) -> list[RegisterTile]:
        return [RegisterTile(2 * _ROWS, 2 if columns > _ROWS else 1, _ROWS)]

    def tile(self, rows: int, vectors: int) -> RegisterTile:
        if rows not in (_ROWS, 2 * _ROWS) or vectors > 2:
            raise ValueError(f"{self.name} has no tile of {rows} rows and {vectors} vectors")
        return RegisterTile(rows, vectors, _ROWS)

    @contextmanager
    def on_thread(self) -> Iterator[None]:
        """Configures the tiles in every call, since oneDNN runs on the same threads and configures them its own way."""
        with T.attr(0, "pragma_import_llvm", _PERMISSION):
            T.evaluate(tirx.call_extern("int32", "farm_ask_for_amx"))
        palette, widths, heights = [1, *[0] * 15], [_ROW_BYTES, 0] * 8 + [0] * 16, [_ROWS] * 8 + [0] * 8
        configuration = temporary(64, dtype="uint8")
        for place, value in enumerate([*palette, *widths, *heights]):
            T.buffer_store(configuration, tirx.const(value, "uint8"), [place])
        _instruction("ldtilecfg", tirx.address_of(configuration[0]))
        yield
        _instruction("tilerelease")

    def add_tile(self, tile: RegisterTile, block: Block) -> None:
        pairs = [(row, column) for row in range(tile.rows // _ROWS) for column in range(tile.vectors)]

        def move_sums(name: str) -> None:
            for row, column in pairs:
                corner = block.sums[block.first_row + row * _ROWS, column * _ROWS]
                _move(name, 2 * row + column, corner, 4 * tile.width)

        with T.If(block.is_first):
            with T.Then():
                for row, column in pairs:
                    _instruction("tilezero", 2 * row + column)
            with T.Else():
                move_sums("tileloadd64")
        with T.serial(block.steps) as step:
            self._step(tile, block, step, pairs)
            block.before_step(step)
        move_sums("tilestored64")

    def _step(self, tile: RegisterTile, block: Block, step: Expr, pairs: list[tuple[int, int]]) -> None:
        """Multiplies one register's depth. Each load comes just before its first use, and overlaps earlier products."""
        loaded: dict[int, int] = {}  # the part that each register holds
        load_left = "tileloaddt164" if block.streams else "tileloadd64"  # the hint leaves L1 to the panel
        for left_part, right_part in self.terms:
            for row, column in pairs:
                if loaded.get(_LEFT + row) != left_part:
                    corner = block.left(row * _ROWS, step * self.depth_step, left_part)
                    _move(load_left, _LEFT + row, corner, block.left_row_bytes)
                if loaded.get(_RIGHT + column) != right_part:
                    corner = block.right((step * _ROWS * self.parts + right_part) * tile.width + column * _ROWS)
                    _move("tileloadd64", _RIGHT + column, corner, 4 * self.parts * tile.width)
                loaded |= {_LEFT + row: left_part, _RIGHT + column: right_part}
                _instruction(self._product, 2 * row + column, _LEFT + row, _RIGHT + column)


class AmxInt8(_AmxKernel):
    """Multiplies bytes exactly."""

    name = "amx_int8"
    operands = BYTE_OPERANDS
    sum_dtype = "int32"
    group, depth_step = 4, _ROW_BYTES

    @property
    def _product(self) -> str:
        return "tdpbssd" if self.left == torch.int8 else "tdpbusd"

    @property
    def left_dtype(self) -> str:
        return "int8" if self.left == torch.int8 else "uint8"

    def left_parts(self, value: Expr) -> list[Expr]:
        return [value]

    def word(self, values: list[Expr], part: int) -> Expr:
        return joined(values, 8)


class AmxBfloat16(_AmxKernel):
    """Multiplies bfloat16 and sums in float32. As in oneDNN, a subnormal number counts as zero."""

    name = "amx_bfloat16"
    operands = frozenset({(torch.bfloat16, torch.bfloat16)})
    group, depth_step = 2, _ROW_BYTES // 2

    @property
    def _product(self) -> str:
        return "tdpbf16ps"

    @property
    def left_dtype(self) -> str:
        return "uint16"  # TVM would widen a temporary of bfloat16

    def left_parts(self, value: Expr) -> list[Expr]:
        return [(bits >> 16).astype("uint16") for bits in self._split(value)]

    def word(self, values: list[Expr], part: int) -> Expr:
        return joined([self._split(value)[part] >> 16 for value in values], 16)

    def _split(self, value: Expr) -> list[Expr]:
        """Returns the bits of float32 numbers whose upper halves add up to the value."""
        return [reinterpret("uint32", value)]


class AmxSplitFloat32(AmxBfloat16):
    """Splits each float32 into two bfloat16, and leaves out the product of the low parts. That keeps about 15 bits."""

    name = "amx_split_float32"
    operands = frozenset({(torch.float32, torch.float32)})
    parts = 2
    terms = ((0, 1), (0, 0), (1, 0))

    def _split(self, value: Expr) -> list[Expr]:
        """Gives both parts the value's sign, and makes neither zero unless the value is.

        Then each term of a product with an infinity is that same infinity, and their sum is no NaN.
        """

        def bits(number: int) -> Expr:
            return constant(number, "uint32")

        plain = reinterpret("uint32", tirx.Select(is_nan(value), constant(math.nan, "float32"), value))
        sign, size = plain & bits(_SIGN), plain & bits(_SIGN - 1)
        high = size & bits(0xFFFF0000)
        rest = reinterpret("uint32", reinterpret("float32", size) - reinterpret("float32", high))
        low = tirx.Select(size < bits(_INFINITY), rest + bits(0x8000), bits(0))
        least = tirx.Select(tirx.EQ(size, bits(0)), bits(0), bits(_SMALLEST_NORMAL))
        return [tirx.max(part, least) | sign for part in (high, low)]
