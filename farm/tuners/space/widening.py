"""Derives a wider space from the configs that a kernel's author listed."""

from collections.abc import Iterable

from farm.tuners.space.config import Config, Value, distinct, values_by_name

_NEVER_WIDENED = {"num_ctas", "maxnreg"}  # launch options whose other values need the kernel's cooperation
_MAX_WARPS = 32
_SMALLEST_LONE_SIZE = 16  # in a kernel's only config, a power of two from this up is taken for a size


def widen(configs: Iterable[Config]) -> dict[str, list[Value]]:
    """Returns the values of each knob: those in `configs`, and their neighbours.

    Sizes and `num_warps` gain the powers of two from half their smallest value to twice their largest; `num_stages`
    gains one below and two above. Flags and enumerations keep their values. So does a size that is the same in
    several configs: its author chose not to tune it, and the code around the kernel may rely on it.
    """
    configs = distinct(configs)
    knobs = values_by_name(configs)
    for name, values in knobs.items():
        numbers = [value for value in values if type(value) is int]
        if numbers and name not in _NEVER_WIDENED:
            wider = {*numbers, *_neighbours(name, numbers, lone_config=len(configs) == 1)}
            knobs[name] = [*sorted(wider), *(value for value in values if type(value) is not int)]
    return knobs


def _neighbours(name: str, numbers: list[int], *, lone_config: bool) -> Iterable[int]:
    """Returns the values to try beside a knob's `numbers`, or none if the knob does not look like a size."""
    low, high = min(numbers), max(numbers)
    powers = [1 << bits for bits in range(high.bit_length() + 1) if low <= 2 << bits and 1 << bits <= 2 * high]
    if name == "num_stages":
        return range(max(low - 1, 1), high + 3)
    if name == "num_warps":
        return [power for power in powers if power <= _MAX_WARPS]
    if len(numbers) == 1:
        return powers if lone_config and low >= _SMALLEST_LONE_SIZE and low.bit_count() == 1 else []
    # 0, 1, 2, 3 are modes, and so may 1, 2 be; 1, 2, 4 and 64, 96, 128 are sizes.
    is_size = low > 0 and high >= 4 and all(number.bit_count() == 1 or number % 8 == 0 for number in numbers)
    return powers if is_size else []
