"""Says how long a sum of floats may be before it is accumulated with more bits, whatever its schedule."""

# Any schedule that is fast spreads a row over the lanes of a vector, and PyTorch's products add up long runs in order.
MAX_STRIDED_TERMS, MAX_ROW_TERMS, MAX_PRODUCTS = 256, 4096, 8192
_HALF_PRECISION_SLACK = 16  # a result of half precision hides that many times more of float32's roundings


def is_long(terms: int, limit: int, dtype: str) -> bool:
    """Says whether a sum for a result of that dtype needs more bits. `limit` is one of the constants above."""
    return terms > limit * (_HALF_PRECISION_SLACK if dtype in ("float16", "bfloat16") else 1)
