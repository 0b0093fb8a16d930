"""Special functions on vectors."""

from ._jit import inline
from ._simd import Vector, log, log1p


@inline
def log_rising_factorial(rate: Vector, count: Vector) -> tuple[Vector, Vector]:
    """`lgamma(rate + count) - lgamma(rate)` and its derivative in `log(rate)`, free of cancellation.

    Both arguments are shifted up by four, where Stirling's series is exact to float32.
    """
    r0, r1, r2, r3, low = rate, rate + 1, rate + 2, rate + 3, rate + 4
    u0, u1, u2, u3, high = r0 + count, r1 + count, r2 + count, r3 + count, low + count
    a, b = 1 / low, 1 / high
    a2, b2 = a * a, b * b
    log_ratio = log1p(count * a)
    value = (low - 0.5) * log_ratio + count * (log(high) - 1)
    value += b * (1 / 12 - b2 * (1 / 360 - b2 / 1260)) - a * (1 / 12 - a2 * (1 / 360 - a2 / 1260))
    outer, inner = u0 * u3, u1 * u2
    value -= log(outer / (r0 * r3)) + log(inner / (r1 * r2))
    slope = log_ratio + 0.5 * count * a * b
    slope += a2 * (1 / 12 - a2 * (1 / 120 - a2 / 252)) - b2 * (1 / 12 - b2 * (1 / 120 - b2 / 252))
    slope += count * (1 / (r1 * u1) + 1 / (r2 * u2) + 1 / (r3 * u3))
    return value, rate * slope + count / (u0 + 1e-30)
