"""Tests that tables fit the terminal and lose nothing."""

import io

import pytest
from rich.cells import cell_len
from rich.console import Console

from farm.cli.layout import print_table


@pytest.mark.parametrize("count", [2, 301])
@pytest.mark.parametrize("width", [60, 80])
def test_texts_wrap_and_numbers_stay_whole(count, width):
    out = Console(file=io.StringIO(), width=width)
    row = ["\u6838" * 30, "float16+bias+relu", "Z" * 17, "cpu-znver3-avx2-2t", "1,234,567", "12.34x"]
    numbers = ["time", "ratio"]
    print_table(out, ["name", "dtype", "shape", "hardware", *numbers], [row] * count, numbers, ["hardware"])
    text = out.file.getvalue()
    assert max(map(cell_len, text.splitlines())) <= width
    assert [text.count(part) for part in ("\u6838", "Z", "1,234,567", "12.34x")] == [
        30 * count,
        17 * count,
        count,
        count,
    ]
