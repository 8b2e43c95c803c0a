"""x"""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def largest_divisor(n: int, limit: int) -> int:
    return next(d for d in range(max(1, min(n, limit)), 0, -1) if n % d == 0)
