"""Choices that change a kernel's speed and not its meaning."""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any

from .._errors import ArgumentError
from ._trace import quote

_MAX_CLUSTER = 8
_COUNTS = {
    "warpgroups": (1, 4),
    "split_k": (1, _MAX_CLUSTER),
    "stages": (1, 32),
    "piece": (8, 256),
    "in_flight": (1, 2),
    "unroll": (1, 16),
    "band": (1, 1024),
    "staging": (0, 65536),
    "ctas_per_sm": (1, 16),
    "prefetch": (0, 1024),
    "converter_warps": (0, 4),
}
_SWITCHES = (
    "swap",
    "overlap_epilogue",
    "dependent_launch",
    "launch_after_wait",
    "shift_edges",
    "late_scales",
    "reassociate",
    "skip_masks",
    "balance",
    "split_rings",
    "rotate",
    "ping_pong",
    "transpose_in_place",
    "split_consumers",
    "split_tail",
)
_PER_ARGUMENT = {
    "transfers": ("tma", "multicast", "dsm", "cp_async", "staged", "direct"),
    "eviction": ("normal", "first", "last"),
}

_ByArgument = Mapping[str, str] | tuple[tuple[str, str], ...] | None


def count_in(name: str, value: Any, low: int, high: int) -> int:
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if is_integer and low <= value <= high:
        return int(value)
    raise ArgumentError(f"`{name}` must be an integer from {low} to {high}, not {value!r}")


def _by_argument(name: str, value: Any) -> tuple[tuple[str, str], ...]:
    try:
        choices = dict(value)
    except (TypeError, ValueError):
        raise ArgumentError(f"`{name}` must map argument names to choices, not {value!r}") from None
    for argument, choice in choices.items():
        if not isinstance(argument, str) or choice not in _PER_ARGUMENT[name]:
            allowed = ", ".join(_PER_ARGUMENT[name])
            raise ArgumentError(
                f"`{name}` of {argument!r} must be one of {allowed}, not {choice!r}"
            )
    return tuple(sorted(choices.items()))


@dataclass(frozen=True, kw_only=True, repr=False)
class Schedule:
    """The compiler chooses what is left as None. A request that it cannot meet is an error.

    One that has no effect is a warning. Give a schedule to `kernel`, to `work` or in a call. It
    changes a kernel's speed and, through the order of sums, its rounding.
    """

    warpgroups: int | None = None
    """Consumer warpgroups, which run the MMAs and the arithmetic: 1 to 4."""
    cluster: tuple[int, ...] | None = None
    """For each axis of the work loop, the CTAs that run together and may share loads."""
    split_k: int | None = None
    """CTAs that share one reduction loop and combine their parts: 1 to 8.

    With `cluster`, there may be at most 8 CTAs in all.

    The loop must stand directly in the work loop, and store nothing. Each of its variables is a
    tile of f32 or i32 that only gathers a sum (`+=`, `-=`, `fma` or a dot), a `maximum` or a
    `minimum`, perhaps under `when` or in an inner loop. Nothing else in the loop may read it.

    Or its variables are those of a *running softmax*: a maximum, `new = maximum(top, ...)`, with
    any number of sums of the form `total * exp(top - new) + term`. Each term is `exp(x - new)`,
    which may then be scaled, masked, converted, summed or put through a dot. `exp2` serves too. The
    CTAs agree on the maximum, and rescale their sums to it.

    Of several loops, those that only add dots, or are a softmax with dots, are split if there are
    any, and otherwise all that can be. A loop that needs the result of a split one is not. The cost
    model splits those two kinds by itself, and the only loop of a kernel with no dots. Any other is
    split only if this field asks.
    """
    swap: bool | None = None
    """Put a dot's second operand on wgmma's 64-row side."""
    stages: int | None = None
    """Slots in the ring of each innermost loop, that is, its pipeline stages: 1 to 32."""
    piece: int | None = None
    """Width of a scaled dot's partial sum along wgmma's N side: 8 to 256."""
    in_flight: int | None = None
    """Partial sums in flight: 1 or 2."""
    unroll: int | None = None
    """Iterations of each innermost MMA loop in one pass of its code: 1 to 16.

    A known remainder makes one more pass.
    """
    band: int | None = None
    """Clusters along the work loop's second-last axis that advance together along its last.

    It is from 1 to 1024, and is followed approximately.
    """
    overlap_epilogue: bool | None = None
    """Store each tile under the next tile's first MMAs."""
    staging: int | None = None
    """Bytes of shared memory through which each warp stores: 0 to 65536."""
    ctas_per_sm: int | None = None
    """CTAs that must fit on one SM: 1 to 16."""
    dependent_launch: bool | None = None
    """Start before the previous kernel ends, and wait for it inside."""
    prefetch: int | None = None
    """Iterations prefetched into L2 while the previous kernel ends: 0 to 1024.

    A kernel that loads only into registers prefetches its first tiles, unless this is 0.
    """
    transfers: _ByArgument = None
    """How each named tensor moves, as in `{"out": "direct"}`.

    A load takes "tma", "multicast", "dsm", "cp_async", "staged" or "direct". A store takes "tma",
    "staged" or "direct". It is kept as sorted pairs, so that a schedule can be a key.
    """
    eviction: _ByArgument = None
    """The L2 hint of each named tensor: "normal", "first" or "last"."""
    launch_after_wait: bool | None = None
    """Let the next kernel start only once the previous one has ended.

    The next may then declare `constant` whatever this one does not write.
    """
    shift_edges: bool | None = None
    """Move the last tile along each axis of the work loop back inside its tensors.

    TMA is slow on rows outside them. This applies only where no result can tell.
    """
    late_scales: bool | None = None
    """Apply scales that do not change along K once, after the loop."""
    reassociate: bool | None = None
    """Let arithmetic on a dot's result round differently where that takes fewer instructions.

    It is on by default where that result goes into an exponential or a sum of products, or is
    divided by a row or column. Each rewrite changes the last bit or two of an f32:

    - `exp2(s * scale - top)` becomes one FMA and one `ex2` for each element, with the scale applied
      to the row's maximum.
    - A dot's result that is divided by a row or a column, and then rounded to 16 bits, is
      multiplied by the reciprocal.
    - A running sum of exponentials stays in four parts, one in each lane of a row, until the loop
      ends.
    - In a dot's loop, a product of its result and the sum that takes it make one FMA, as in
      `acc += g.dot(x, y) * scale`.
    - There a ReLU of an E4M3 dot that is then weighted becomes `(x + |x|) / 2`, as an addition
      issues at twice the rate of a maximum. The weights are halved, so a subnormal one is rounded.
    """
    skip_masks: bool | None = None
    """Skip a mask in the iterations where it keeps every element.

    It is on by default where a loop masks a dot by coordinates.
    """
    balance: bool | None = None
    """Order items of unequal length so that each CTA gets both long and short ones.

    It is on by default where a loop's length grows or shrinks along an axis of the work, or is
    loaded, and `band` is not set.

    In the first case, the work loop crosses that axis forwards and backwards in turn, in bands of
    the other axes that last four rounds of the grid, and ends on the shortest items.

    Where a loop's stop comes from `lengths[b]` or `offsets[b + 1]`, and `b` is a coordinate of the
    work, each CTA first sorts that axis, longest first. It sorts the first 512 coordinates, in 1 KB
    of shared memory, and takes any others before them. A single round is not sorted.
    """
    split_rings: bool | None = None
    """Give the operands of each dot a ring of their own. On by default where a loop chains dots."""
    rotate: bool | None = None
    """Start each iteration's first dot beside the previous iteration's second.

    It is on by default where both results leave 32 more registers to spare than usual, and the
    rings fit in shared memory.

    A loop is not rotated if it stores, holds another loop, loads or multiplies under a branch, or
    overlaps its MMAs by hand. Nor is it if its first dot needs the previous iteration's last. The
    explanation says which.
    """
    ping_pong: bool | None = None
    """Have the warpgroups start their MMAs one after another.

    It is on by default where a chain of dots has no barrier among its warpgroups, and is rotated or
    has two of them. It is also on where two convert operands for 16-bit MMAs of 64 columns or more.
    """
    transpose_in_place: bool | None = None
    """Keep a 16-bit tile and its transpose in one buffer.

    It is on by default where a dot takes the transpose of a tile that is computed, or that another
    dot takes.
    """
    converter_warps: int | None = None
    """Warps that convert operands between two rings: 1, 2 or 4. With 0 the consumer does that.

    By default there is a converter where a loop makes an operand of over 4 KB from loads, for wgmma
    to read from shared memory. A transpose gets two warps, beside the producers. Arithmetic gets
    four, in a warpgroup that takes 16 to 24 of each consumer thread's registers.

    A converter can do any arithmetic on each element of loads, gathered or not, with transposes,
    slices and 4-bit unpacking along K. It can do no reduction, and use no scalar that comes from a
    tile or from a tensor that the kernel writes.

    Both rings need two stages, and the CTA an SM to itself. Otherwise the consumer makes the
    operand, with a warning.
    """
    split_consumers: bool | None = None
    """Leave a chain's first dot to one warpgroup, which hands the result to the others.

    It is on by default where both dots have 64 rows, and there are several warpgroups. The first
    dot may have up to 128 columns. If the warpgroups meet at a barrier elsewhere, as for an
    exchange in the epilogue, each runs the first dot for itself, and the explanation says so.
    """
    split_tail: bool | None = None
    """Apply `split_k` only to the items of the last wave.

    Each CTA takes whole items for as many waves as are full, and only the remaining items are
    split. Which those are depends on the number of SMs, and so do the last bits of the result.
    """

    def __post_init__(self) -> None:
        for name, value in self._given().items():
            if name in _COUNTS:
                value = count_in(name, value, *_COUNTS[name])
            elif name in _PER_ARGUMENT:
                value = _by_argument(name, value) or None
            elif name in _SWITCHES:
                if not isinstance(value, bool):
                    raise ArgumentError(f"`{name}` must be True, False or None, not {value!r}")
            elif isinstance(value, tuple | list) and value:
                value = tuple(count_in(name, ctas, 1, _MAX_CLUSTER) for ctas in value)
            else:
                raise ArgumentError(f"`{name}` must have a count for each axis, not {value!r}")
            object.__setattr__(self, name, value)
        ctas = math.prod(self.cluster or ()) * (self.split_k or 1)
        if ctas > _MAX_CLUSTER:
            raise ArgumentError(
                f"`cluster` and `split_k` make {ctas} CTAs, but the most is {_MAX_CLUSTER}"
            )

    def _given(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if value is not None}

    def __repr__(self) -> str:
        given = {n: dict(v) if n in _PER_ARGUMENT else v for n, v in self._given().items()}
        return f"Schedule({', '.join(f'{name}={value!r}' for name, value in given.items())})"

    def _mlir(self, tensors: Collection[str], absent: Collection[str]) -> str:
        """The attribute, or "" if nothing is fixed. Choices for `absent` tensors are left out."""
        parts = []
        for name, value in self._given().items():
            text = str(list(value) if name == "cluster" else value).lower()
            if name in _PER_ARGUMENT:
                for argument, _ in value:
                    if argument not in tensors:
                        raise ArgumentError(
                            f"the schedule's `{name}` names `{argument}`, but the kernel's "
                            f"tensors are {', '.join(tensors)}"
                        )
                pairs = [f'{quote(key)} = "{choice}"' for key, choice in value if key not in absent]
                text = f"{{{', '.join(pairs)}}}"
            parts.append(f"{name} = {text}")
        return f"#tile.schedule<{', '.join(parts)}>" if parts else ""
