"""Mathematical functions of tiles and scalars."""

from __future__ import annotations

import math
from typing import Any

from . import _trace
from ._arithmetic import absolute, apply, binary, operand
from ._tile import Tile

# Within two units in the last place, and several times quicker than an exact quotient.
_APPROXIMATE = "fastmath<afn>"


def abs(x: Any) -> Tile:
    """The magnitude."""
    return absolute(x)


def exp(x: Any) -> Tile:
    """e to the power of `x`. Approximate."""
    return apply("math.exp", x)


def exp2(x: Any) -> Tile:
    """2 to the power of `x`. Approximate."""
    return apply("math.exp2", x)


def log(x: Any) -> Tile:
    """The natural logarithm. Approximate."""
    return apply("math.log", x)


def log2(x: Any) -> Tile:
    """The logarithm to base 2. Approximate."""
    return apply("math.log2", x)


def sin(x: Any) -> Tile:
    """The sine of `x` radians, within 2e-6 for angles up to 4 million."""
    return apply("math.sin", x)


def cos(x: Any) -> Tile:
    """The cosine of `x` radians, within 2e-6 for angles up to 4 million."""
    return apply("math.cos", x)


def tanh(x: Any) -> Tile:
    """The hyperbolic tangent. Approximate."""
    return apply("math.tanh", x)


def erf(x: Any) -> Tile:
    """The error function. Approximate."""
    return apply("math.erf", x)


def sqrt(x: Any) -> Tile:
    """The square root, correctly rounded."""
    return apply("math.sqrt", x)


def rsqrt(x: Any) -> Tile:
    """1 / sqrt(x). Approximate."""
    return apply("math.rsqrt", x)


def floor(x: Any) -> Tile:
    """Rounds down, to a float."""
    return apply("math.floor", x)


def ceil(x: Any) -> Tile:
    """Rounds up, to a float."""
    return apply("math.ceil", x)


def round(x: Any) -> Tile:
    """Rounds to the nearest whole float, and ties to even."""
    return apply("math.roundeven", x)


def copysign(x: Any, sign: Any) -> Tile:
    """The magnitude of `x` with the sign of `sign`."""
    return apply("math.copysign", x, sign)


def fma(x: Any, y: Any, z: Any) -> Tile:
    """`x * y + z`, rounded once."""
    return apply("math.fma", x, y, z)


def maximum(x: Any, y: Any) -> Tile:
    """The greater of each pair, or NaN if either is."""
    return binary("maximum", x, y)


def minimum(x: Any, y: Any) -> Tile:
    """The lesser of each pair, or NaN if either is."""
    return binary("minimum", x, y)


def clamp(x: Any, low: Any = None, high: Any = None) -> Tile:
    """Limits `x` to a range, either end of which may be left out."""
    raised = operand(x) if low is None else maximum(x, low)
    return raised if high is None else minimum(raised, high)


def relu(x: Any) -> Tile:
    """max(x, 0)."""
    return maximum(x, 0)


def sigmoid(x: Any) -> Tile:
    """1 / (1 + exp(-x)). Approximate."""
    return apply("arith.divf", 1.0, 1.0 + exp(-operand(x)), flags=_APPROXIMATE)


def silu(x: Any) -> Tile:
    """x * sigmoid(x). Approximate."""
    return apply("arith.divf", x, 1.0 + exp(-operand(x)), flags=_APPROXIMATE)


def gelu(x: Any, approximate: str = "none") -> Tile:
    """x times the normal distribution's CDF. Approximate.

    `approximate` is "none" for the formula with `erf`, or "tanh" for the usual one with `tanh`.
    """
    x = operand(x)
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), which takes half as many instructions.
        slope = -2 * math.sqrt(2 / math.pi) * math.log2(math.e)
        power = x * fma(x * x, slope * 0.044715, slope)
        return apply("arith.divf", x, 1.0 + exp2(power), flags=_APPROXIMATE)
    if approximate != "none":
        raise _trace.error(f'`approximate` must be "none" or "tanh", not {approximate!r}')
    half = x * 0.5
    return fma(half, erf(x * math.sqrt(0.5)), half)
