"""Holds the integer arithmetic that sizes tiles."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def largest_divisor(n: int, limit: int) -> int:
    """Returns the largest divisor of `n` that is at most `limit`, or 1."""
    return next(d for d in range(max(1, min(n, limit)), 0, -1) if n % d == 0)
