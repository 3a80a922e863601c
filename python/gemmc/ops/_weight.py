"""Weights as checkpoints hold them, and how a kernel reads each format."""

# A kernel's annotations are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc"

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import gemmc as g

from .. import runtime
from .._errors import ArgumentError
from .._types import Argument, any_dtype_name
from . import _rebased
from ._options import FP8, REAL, Block

# For each format, the dtypes of its values and of its scales. Scales of u8 are E8M0.
_BYTES = ("u8", "i8")
_DTYPES = {
    "mxfp4": (_BYTES, ("e8m0", "u8")),
    "nvfp4": (_BYTES, ("e4m3",)),
    "int4": (_BYTES, REAL),
    "fp8": (FP8, (*REAL, "e8m0", "u8")),
    "bf16": (("bf16",), ()),
    "f16": (("f16",), ()),
}
_CODES = {"mxfp4": g.e2m1, "nvfp4": g.e2m1, "int4": g.u4}
_FIXED_BLOCKS = {"mxfp4": (1, 32), "nvfp4": (1, 16)}
_INT4_GROUPS = (32, 64, 128)
# Divided by this, NVFP4's scales are below 4. Unpacking to BF16 then takes one multiplication less.
_SHRINKING = 128.0


class Format(NamedTuple):
    """What a kernel must know of a weight, besides its tensors' types."""

    name: str = "fp8"
    block: Block = (128, 128)


class Tensors(NamedTuple):
    """A weight as kernels take it. All have the rank of `values`."""

    values: Any
    scales: Any
    """Those that change along K."""
    zeros: Any = None
    late: Any = None
    """Scales for whole rows, `[..., P, 1]`, which wait until the sum is complete."""


class Weight:
    """A matrix `[N, K]`, or a stack of them `[E, N, K]`, as it lies in a checkpoint.

    It keeps views of the tensors, and copies nothing. In 4 bits, the low half of a byte is first. K
    needs to be only a multiple of the block. For a stack, every tensor has one more dimension in
    front.

    | `format` | `values` | `scales` |
    |---|---|---|
    | "mxfp4" | E2M1 in bytes, `[N, K / 2]` or `[N, K / 32, 16]` | E8M0 or bytes, `[N, K / 32]` |
    | "nvfp4" | E2M1 in bytes, `[N, K / 2]` | E4M3, `[N, K / 16]` |
    | "int4" | The value plus 8, in bytes or int32 `[N, K / 8]` | For each 32, 64 or 128 of K |
    | "fp8" | E4M3 or E5M2 | For each `block`, each row, or the whole matrix |
    | "bf16", "f16" | Themselves | None |

    The scales of "int4" are BF16, FP16 or FP32, and those of "fp8" may also be E8M0. A wrong shape
    or dtype raises `gemmc.ArgumentError`, which names the tensor. Each argument is also a field,
    and so is `shape`.

    Args:
        block: The rows and columns that share a scale. It follows from the shapes, but for FP8 in
            blocks other than 128 x 128, such as `(1, 32)`. None is a whole dimension.
        zero_points: For "int4": int32 of `[ceil(N / 8), groups]`, each with the zero points plus 8
            of eight rows, as compressed-tensors packs them.
        global_scale: For "nvfp4": multiplies the matrix. With P values for a matrix, each
            multiplies the next N / P rows, as after layers are fused.
    """

    __module__ = "gemmc"

    def __init__(
        self,
        values: Any,
        scales: Any = None,
        *,
        format: str,
        block: Sequence[int | None] | None = None,
        zero_points: Any = None,
        global_scale: Any = None,
    ) -> None:
        if not isinstance(format, str) or format not in _DTYPES:
            names = ", ".join(map(repr, _DTYPES))
            raise ArgumentError(f"`format` must be one of {names}, not {format!r}")
        self.format = format
        value_dtypes, scale_dtypes = _DTYPES[format]
        self.scales = self._checked(scales, "scales", scale_dtypes, is_needed=True)
        self.zero_points = self._checked(zero_points, "zero_points", ("i32",) * (format == "int4"))
        self.global_scale = self._checked(global_scale, "global_scale", REAL * (format == "nvfp4"))
        values = _as_bytes(values, self.scales) if format in _CODES else values
        self.values = self._checked(values, "values", value_dtypes, is_needed=True)
        if len(self.values.shape) not in (2, 3):
            raise ArgumentError(
                f"`values` must be a matrix or a stack of them, not {list(self.values.shape)}"
            )
        *stack, n, width = self.values.shape
        self.shape: tuple[int, ...] = (*stack, n, 2 * width if format in _CODES else width)
        """In elements, not in bytes."""
        self.block = self._find_block(block)
        self._format = Format(format, self.block)
        self._tensors = self._arrange()

    def __repr__(self) -> str:
        return f"<gemmc.Weight {self.format} {list(self.shape)}>"

    def _checked(self, x: Any, name: str, dtypes: Sequence[str], is_needed: bool = False) -> Any:
        if x is None and not (is_needed and dtypes):
            return None
        if not dtypes:
            raise ArgumentError(f"a weight in {self.format} has no `{name}`")
        x = _readable(x)
        if not hasattr(x, "shape") or not hasattr(x, "dtype"):
            raise ArgumentError(
                f"`{name}` of a weight in {self.format} must be a tensor, not {x!r}"
            )
        if any_dtype_name(x.dtype) not in dtypes:
            raise ArgumentError(
                f"`{name}` of a weight in {self.format} must have dtype {' or '.join(dtypes)}, "
                f"not {any_dtype_name(x.dtype)}"
            )
        return x

    def _find_block(self, given: Any) -> Block:
        """Checks the block that is given, or else finds the one that the scales' shape implies."""
        *stack, n, k = self.shape
        if given is not None and (not isinstance(given, tuple | list) or len(given) != 2):
            raise ArgumentError(f"`block` must be a pair, not {given!r}")
        blocks: list[Block] = [(None, None)]
        if self.format in _FIXED_BLOCKS:
            blocks = [_FIXED_BLOCKS[self.format]]
        elif self.format == "int4":
            blocks = [(1, group) for group in _INT4_GROUPS]
        elif self.format == "fp8" and given is None:
            blocks = [(None, None), (1, None), (128, 128)]
        elif self.format == "fp8":
            rows, depth = given
            if not (rows is None or (type(rows) is int and rows > 0)) or depth not in (
                32,
                64,
                128,
                None,
            ):
                raise ArgumentError(
                    f"`block` must be a count of rows and then 32, 64 or 128, either of which may "
                    f"be None, not {given!r}"
                )
            blocks = [(rows, depth)]
        if given is not None and tuple(given) not in blocks:
            raise ArgumentError(
                f"a weight in {self.format} has a `block` in {blocks}, not {given!r}"
            )
        if self.scales is None:
            return blocks[0]
        blocks = [block for block in blocks if given is None or block == tuple(given)]
        shapes = [[*stack, _count(n, rows), _count(k, depth)] for rows, depth in blocks]
        found = list(self.scales.shape)
        for block, shape in zip(blocks, shapes, strict=True):
            # Scales for whole rows are also stored with fewer dimensions.
            if found == shape or (block[1] is None and _squeezed(found) == _squeezed(shape)):
                return block
        choices = " or ".join(
            f"{s} for a `block` of {b}" for b, s in zip(blocks, shapes, strict=True)
        )
        raise ArgumentError(
            f"`scales` of a {list(self.shape)} weight in {self.format} must have shape {choices}, "
            f"not {found}"
        )

    def _arrange(self) -> Tensors:
        *stack, n, _ = self.shape
        if self.zero_points is not None:
            shape = [*stack, _count(n, 8), self.scales.shape[-1]]
            if list(self.zero_points.shape) != shape:
                raise ArgumentError(
                    f"`zero_points` must have shape {shape}, not {list(self.zero_points.shape)}"
                )
        if self.global_scale is not None:
            found = list(self.global_scale.shape)
            parts = math.prod(found[len(stack) :])
            if (
                found[: len(stack)] != stack
                or len(_squeezed(found[len(stack) :])) > 1
                or not parts
                or n % parts
            ):
                raise ArgumentError(
                    f"`global_scale` must have shape {stack}, or {[*stack, 'P']} where P divides "
                    f"{n}, not {found}"
                )
            return Tensors(
                self.values, self.scales, late=_shaped(self.global_scale, (*stack, parts, 1))
            )
        if self.scales is not None and self.block[1] is None:
            late = _shaped(self.scales, (*stack, _count(n, self.block[0]), 1))
            return Tensors(self.values, None, late=late)
        return Tensors(self.values, self.scales, self.zero_points)

    def _stand_in(self, values: Argument) -> Argument:
        """The bound `values` as an FP8 tensor of the weight's shape, for an op's checks."""
        return values._replace(dtype="e4m3", shape=self.shape)

    def _check_rows(self, dtype: str, name: str) -> None:
        """Refuses activations that the tensor cores cannot multiply this weight by exactly."""
        if self.format in ("bf16", "f16") and dtype != self.format:
            raise ArgumentError(f"a weight in {self.format} needs {name} in it too, not in {dtype}")
        if self.format == "nvfp4" and dtype in FP8:
            raise ArgumentError(
                f"a weight in nvfp4 needs {name} of 16 bits: it has a scale for each 16 of K, and "
                "the tensor cores sum FP8 32 at a time"
            )

    def _check_invariance(self, batch_invariant: bool, dtype: str) -> None:
        """How the sums of a converted operand are grouped depends on the height of the tiles."""
        if batch_invariant and (self.format in _CODES or (self.format == "fp8") != (dtype in FP8)):
            raise ArgumentError(
                "`batch_invariant` needs weights and activations that are both FP8 or both "
                f"16-bit, not {self.format} and {dtype}"
            )


def _count(size: int, block: int | None) -> int:
    return 1 if block is None else (size + block - 1) // block


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _readable(x: Any) -> Any:
    """A DLPack array as a view, which has a shape and a dtype."""
    return x if hasattr(x, "reshape") or not hasattr(x, "__dlpack__") else runtime.view_of(x)


def _shaped(x: Any, shape: Sequence[int]) -> Any:
    if tuple(x.shape) == tuple(shape):
        return x
    if not hasattr(x, "reshape"):
        raise ArgumentError(f"give a DLPack array of {list(x.shape)} the shape {list(shape)}")
    return x.reshape(shape)


def _as_bytes(values: Any, scales: Any) -> Any:
    """4-bit values as rows of bytes, from the words or the blocks that some checkpoints have."""
    if not hasattr(values, "view") or not hasattr(values, "reshape"):
        return values
    if any_dtype_name(values.dtype) in ("i32", "float4_e2m1fn_x2"):
        try:
            values = values.view(
                runtime.torch_dtype("u8") if hasattr(values, "new_empty") else "u1"
            )
        except (RuntimeError, ValueError):
            raise ArgumentError("`values` in int32 must be contiguous along K") from None
    shape = tuple(values.shape)
    if len(shape) > 2 and shape[:-1] == tuple(scales.shape):
        return values.reshape(*shape[:-2], shape[-2] * shape[-1])
    return values


def checked_activations(activations: Any) -> str:
    if not isinstance(activations, str) or activations not in ("bf16", "fp8"):
        raise ArgumentError(f"`activations` must be 'bf16' or 'fp8', not {activations!r}")
    return activations


# What follows is for kernels.


def annotate(name: str, *stack: g.Size) -> Tensors:
    """For the tensors of a weight, whose shapes its op has checked."""
    values, *others = (
        g.any_dtype[(*stack, g.Size(f"rows of {name}.{part}"), g.Size(f"columns of {name}.{part}"))]
        for part in Tensors._fields
    )
    return Tensors(values, *(other | None for other in others))


@dataclass(frozen=True)
class Matrix:
    """A weight as an operand. Its tiles go to `dot`, and their sum then through `rescaled`."""

    weight: Tensors
    form: Format
    offset: Any = None
    order: g.DType | None = None
    """The dtype for which the other operand has been through `g.interleave`, if it has."""
    bases: g.View | None = None
    """An E8M0 for each row, under which MXFP4 is read as FP8: see _rebased.py."""
    meets: g.DType | None = None
    """The other operand's dtype, if the caller takes its blocks of K from `steps`."""

    @property
    def _is_shrunk(self) -> bool:
        return self.form.name == "nvfp4" and self.meets is g.bf16

    def steps(self, depth: Any, size: Any = g.auto) -> Iterator[g.Block]:
        for k in g.steps(depth, size):
            # `dot` would mask a computed tile past the end of K, not knowing that it holds zeros.
            yield k if self.bases is None and not self._is_shrunk else g.span(k.start, k.size)

    def __getitem__(self, index: tuple[Any, ...]) -> Any:
        (values, scales, zeros, _), (name, block) = self.weight, self.form
        if self.bases is not None and name == "mxfp4":
            tile = _rebased.values(values, scales, self.bases, *index)
        elif self._is_shrunk:
            small = scales[(*index[:-1], index[-1] // 16)] * (1 / _SHRINKING)
            tile = g.scaled(g.packed(values, g.e2m1)[index], small, block).to(g.bf16)
        else:
            values = g.packed(values, _CODES[name]) if name in _CODES else values
            if scales is not None:
                usual = 8 if name == "int4" else None
                zeros = usual if zeros is None else g.packed(zeros, g.u4, axis=-2)
                values = g.scaled(values, scales, block, offset=self.offset, zeros=zeros)
            tile = values[index]
        return interleaved(tile, self.order)

    def rescaled(self, acc: Any, *index: Any) -> Any:
        """`acc` times the late scales of the rows at `index`, which ends with a block."""
        values, *_, late = self.weight
        if self.bases is not None:
            return acc * self.bases[index].bitcast(g.e8m0)
        acc = acc * _SHRINKING if self._is_shrunk else acc
        if late is None:
            return acc
        *stack, n = index
        parts = late.shape[-2]
        rows = values.shape[-2] // parts if self.form.name == "nvfp4" else self.form.block[0]
        scales = late[(*stack, 0 if parts == 1 else n if rows == 1 else n.indices // rows, 0)]
        return acc * (scales.bitcast(g.e8m0) if scales.dtype is g.u8 else scales)


def interleaved(tile: Any, order: g.DType | None) -> Any:
    return tile if order is None else g.interleave(tile, order)


def best_order(form: Format, depth: Any, dtype: g.DType) -> g.DType | None:
    """The `order` in which to store rows of `dtype` that are to meet this weight."""
    return dtype if form.name in _CODES and int(depth) % 32 == 0 else None
