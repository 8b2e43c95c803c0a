"""Encodes configs and contexts as rows of numbers, between which distances are meaningful."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeGuard

import numpy as np

from farm.tuners.space.config import Value

_ABSENT = "<absent>"


class Encoding:
    """Encodes configs as a matrix, with scales and categories taken from `examples`.

    Numbers become logarithms scaled to [0, 1], since sizes act by ratio. Other values are one-hot encoded. A name that
    has one value in all the examples gets no column. `blocks` gives, for each column, the index of the name that it
    encodes.
    """

    def __init__(self, examples: Sequence[Mapping[str, Value]]) -> None:
        names = sorted(set().union(*examples))
        values = {name: list(dict.fromkeys(example.get(name, _ABSENT) for example in examples)) for name in names}
        self._knobs = {name: _KnobEncoding(options) for name, options in values.items() if len(options) > 1}
        self.blocks = np.repeat(np.arange(len(self._knobs)), [knob.width for knob in self._knobs.values()])

    def __call__(self, configs: Sequence[Mapping[str, Value]]) -> np.ndarray:
        parts = [knob([config.get(name, _ABSENT) for config in configs]) for name, knob in self._knobs.items()]
        return np.hstack(parts) if parts else np.zeros((len(configs), 0))


class _KnobEncoding:
    """Encodes one knob: a one-hot column for each category, and one more column if it has several numbers.

    A category has 0.5 in the numbers' column.
    """

    def __init__(self, options: Sequence[Value]) -> None:
        numbers = [option for option in options if _is_finite_number(option)]
        self._ordered = len(numbers) > 1
        self._labels = [option for option in options if not (self._ordered and _is_finite_number(option))]
        self.width = self._ordered + len(self._labels)
        if self._ordered:
            # asinh is linear near zero and logarithmic far from it. If all values are positive, a small unit puts
            # them all in the logarithmic part.
            self._unit = min(abs(number) for number in numbers if number) / (1 if min(numbers) <= 0 else 16)
            self._low, self._high = (math.asinh(number / self._unit) for number in (min(numbers), max(numbers)))

    def __call__(self, values: list[Value]) -> np.ndarray:
        index = {value: position for position, value in enumerate(dict.fromkeys(values))}
        rows = np.array([self._row(value) for value in index]).reshape(-1, self.width)
        return rows[[index[value] for value in values]]

    def _row(self, value: Value) -> list[float]:
        row = [math.sqrt(0.5) * (value == label) for label in self._labels]  # two labels are at distance 1
        if self._ordered and _is_finite_number(value):
            row.append((math.asinh(value / self._unit) - self._low) / (self._high - self._low))
        elif self._ordered:
            row.append(0.5)
        return row


def _is_finite_number(value: Value) -> TypeGuard[int | float]:
    return isinstance(value, int | float) and math.isfinite(value)
