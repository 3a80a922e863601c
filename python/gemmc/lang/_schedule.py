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

    One that has no effect is a warning. Give a schedule to `kernel`, to `work` or in a call.
    """

    warpgroups: int | None = None
    """Consumer warpgroups."""
    cluster: tuple[int, ...] | None = None
    """CTAs of a cluster along each axis of the work loop."""
    split_k: int | None = None
    """CTAs that share one reduction loop and sum their parts."""
    swap: bool | None = None
    """Put a dot's second operand on wgmma's 64-row side."""
    stages: int | None = None
    """Slots in the ring of each innermost loop."""
    piece: int | None = None
    """Width of a scaled dot's partial sum along wgmma's N side."""
    in_flight: int | None = None
    """Partial sums in flight."""
    unroll: int | None = None
    """Iterations of each innermost MMA loop in one pass of its code."""
    band: int | None = None
    """Clusters along the work loop's second-last axis that advance together along its last."""
    overlap_epilogue: bool | None = None
    """Store each tile under the next tile's first MMAs."""
    staging: int | None = None
    """Bytes of shared memory through which each warp stores."""
    ctas_per_sm: int | None = None
    """CTAs that must fit on one SM."""
    dependent_launch: bool | None = None
    """Start before the previous kernel ends, and wait for it inside."""
    prefetch: int | None = None
    """Iterations prefetched into L2 while the previous kernel ends."""
    transfers: _ByArgument = None
    """How each named argument moves. Kept as sorted pairs, so that a schedule can be a key."""
    eviction: _ByArgument = None
    """The L2 hint of each named argument."""
    launch_after_wait: bool | None = None
    """Let the next kernel start only once the previous one has ended."""
    shift_edges: bool | None = None
    """Move the last tile along each axis of the work loop back inside its tensors."""
    late_scales: bool | None = None
    """Apply scales that do not change along K once, after the loop."""
    reassociate: bool | None = None
    """Let arithmetic on a dot's result round differently where that takes fewer instructions."""
    skip_masks: bool | None = None
    """Skip a mask in the iterations where it keeps every element."""
    balance: bool | None = None
    """Order items of unequal length so that each SM gets the same work."""
    split_rings: bool | None = None
    """Give the operands of each dot in a chain a ring of their own."""
    rotate: bool | None = None
    """Start each iteration's first dot before the previous iteration's second."""
    ping_pong: bool | None = None
    """Have the warpgroups start their MMAs one after another."""
    transpose_in_place: bool | None = None
    """Keep a 16-bit tile and its transpose in one buffer."""
    converter_warps: int | None = None
    """Warps that convert operands between two rings: 1, 2 or 4. With 0 the consumer does that."""
    split_consumers: bool | None = None
    """Leave a chain's first dot to one warpgroup, which hands the result to the others."""
    split_tail: bool | None = None
    """Apply `split_k` only to the items of the last wave."""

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
