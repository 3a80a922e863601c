"""The options that change what a product computes, and their checks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._errors import ArgumentError
from ...lang._dtypes import BY_NAME
from ...lang._schedule import count_in
from ...lang._sizes import cdiv
from ...runtime import Argument
from .._options import FP8, Block, pair_among, switch
from .matmul import ACTIVATIONS

BLOCK, NO_OFFSET = (128, 128), (0, 0)
# Each wgmma sums over this much of K, so scales cannot change more often.
_DEPTH_BYTES = 32


class Recipe(NamedTuple):
    """The options that change what a product computes."""

    block: Block = BLOCK
    offset: tuple[int, int] = NO_OFFSET
    activation: str | None = None
    accumulate: bool = False
    fast_accum: bool = False

    @classmethod
    def checked(
        cls, block: Any, offset: Any, activation: Any, accumulate: Any, fast_accum: Any = False
    ) -> Recipe:
        rows, depth = pair_among(block, (1, 32, 64, 128, None), (32, 64, 128, None), "block")
        if (depth is None and rows not in (1, None)) or (rows is None and depth is not None):
            raise ArgumentError(
                f"a `block` with None must be (1, None) or (None, None), not {block!r}"
            )
        if not isinstance(offset, tuple | list) or len(offset) != 2:
            raise ArgumentError(f"`scale_offset` must be a pair of integers, not {offset!r}")
        along_n = count_in("scale_offset[0]", offset[0], 0, (rows or 1) - 1)
        along_k = count_in("scale_offset[1]", offset[1], 0, (depth or 1) - 1)
        if not isinstance(activation, str | None) or activation not in ACTIVATIONS:
            names = ", ".join(map(repr, ACTIVATIONS))
            raise ArgumentError(f"`activation` must be one of {names}, not {activation!r}")
        adds, is_fast = switch(accumulate, "accumulate"), switch(fast_accum, "fast_accum")
        if is_fast and depth is not None:
            raise ArgumentError(
                "`fast_accum` needs scales that do not change along K, so a `block` of (1, None) "
                f"or (None, None), not {block!r}"
            )
        return cls((rows, depth), (along_n, along_k), activation, adds, is_fast)

    def scale_shapes(self, m: int, n: int, k: int) -> tuple[tuple[int, int], tuple[int, int]]:
        def count(size: int, block: int | None) -> int:
            return 1 if block is None else cdiv(size, block)

        rows, depth = self.block
        weights = count(n + self.offset[0], rows), count(k + self.offset[1], depth)
        return (m, count(k, depth)), weights

    def check_dtypes(self, a: Argument, out: Argument, out_scale: Argument) -> None:
        unit = _DEPTH_BYTES // BY_NAME[a.dtype].itemsize
        if self.offset[1] % unit:
            raise ArgumentError(
                f"`scale_offset[1]` must be a multiple of {unit}, as the tensor cores sum that "
                f"many elements of {a.dtype} at a time, not {self.offset[1]}"
            )
        if (out.dtype in FP8) != (out_scale.kind == "tensor"):
            raise ArgumentError("`out` must be a tuple of values and scales if, and only if, FP8")
        if self.accumulate and out.dtype in FP8:
            raise ArgumentError("`accumulate` cannot add to an FP8 `out`")

    def check_shape(self, name: str, scales: Argument, shape: tuple[int, ...]) -> None:
        if scales.shape != shape:
            shift = f" and `scale_offset` {self.offset}" if any(self.offset) else ""
            raise ArgumentError(
                f"`{name}` must have shape {list(shape)} for `block` {self.block}{shift}, "
                f"not {list(scales.shape)}"
            )

    def check_operands(self, operands: Sequence[Argument], shapes: Sequence[Sequence[int]]) -> None:
        """`operands` are `a`, `a_scale`, `b` and `b_scale`, and `shapes` those of the scales."""
        a, a_scale, b, b_scale = operands
        is_fp8 = a.dtype in FP8
        if b.dtype not in (FP8 if is_fp8 else (a.dtype,)):
            raise ArgumentError(
                f"`a` is {a.dtype} and `b` is {b.dtype}, but both must be FP8, or both have "
                "the same 16-bit dtype"
            )
        for name, scales, shape in zip(
            ("a_scale", "b_scale"), (a_scale, b_scale), shapes, strict=True
        ):
            if scales.kind == "none" and is_fp8:
                raise ArgumentError(f"`{name}` must be a tensor, but is None")
            if scales.kind != "none":
                self.check_shape(name, scales, tuple(shape))

    def constants(self, arguments: Sequence[Argument]) -> dict[str, Any]:
        """Checks what the kernel's annotations cannot say, and gives its constants."""
        a, a_scale, b, _, _, out, out_scale = arguments
        self.check_dtypes(a, out, out_scale)
        *batch, m, k = a.shape
        is_per_tensor = self.block[1] is None and a_scale.shape == (*batch, 1, 1)
        shapes = self.scale_shapes(1 if is_per_tensor else m, b.shape[-2], k)
        self.check_operands(arguments[:4], [(*batch, *shape) for shape in shapes])
        return {
            "BLOCK": self.block,
            "A_ROWS": None if is_per_tensor and (m != 1 or self.block[0] is None) else 1,
            "OFFSET": self.offset,
            "ACTIVATION": self.activation,
            "ACCUMULATE": self.accumulate,
            "FAST_ACCUM": self.fast_accum,
        }
