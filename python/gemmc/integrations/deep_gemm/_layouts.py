"""Layouts of scales. The products take any layout, but column-major scales go by TMA."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from ..._errors import ArgumentError
from ...lang._layouts import MAX_ALIGNMENT
from ._casts import _exponents, _size, align, ceil_div
from ._checks import BLACKWELL, bounds_of, expect, formerly, refuse, tensor
from ._libraries import allocated, is_traced, library_of, strides_of


def get_tma_aligned_size(x: int, element_size: int) -> int:
    """`x` elements, rounded up to a multiple of 16 bytes."""
    if element_size not in (1, 2, 4, 8, 16):
        raise ArgumentError(f"`element_size` must divide 16, but is {element_size!r}")
    return align(x, MAX_ALIGNMENT // element_size)  # type: ignore[no-any-return]


def _column_major(x: Any) -> Any:
    described = tensor(x, "sf")
    *batch, rows, columns = described.shape
    pitch = get_tma_aligned_size(rows, 4)
    if strides_of(x) == (*[pitch * columns] * len(batch), 1, pitch):
        return x
    if is_traced(x):
        # Inductor would drop the padding from a copy into a slice.
        columns_first = library_of(x).nn.functional.pad(x.mT, (0, pitch - rows))
        return columns_first.contiguous().mT[..., :rows, :]
    # With the last column's padding too, which a reader of whole columns may touch.
    result = allocated(x, (*batch, columns, pitch), described.dtype).swapaxes(-1, -2)[..., :rows, :]
    result[...] = x
    return result


def _check_scales(sf: Any, *ranks: int) -> None:
    expect(sf, "sf", tensor(sf, "sf", *ranks).shape, "f32")


def get_mn_major_tma_aligned_tensor(sf: Any) -> Any:
    """FP32 `sf` with contiguous, aligned columns. It is `sf` itself if that has them."""
    _check_scales(sf, 2, 3)
    return _column_major(sf)


def get_mn_major_tma_aligned_packed_ue8m0_tensor(sf: Any, psum_layout: Any = None) -> Any:
    """The exponents of `sf`, four of a row to an int32, with contiguous, aligned columns."""
    if psum_layout is not None:
        refuse("`psum_layout` when packing", "only Blackwell's products take packed scales")
    _check_scales(sf, 2, 3)
    return _column_major(_exponents(sf))


def get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(
    sf: Any,
    grouped_layout: Any,
    ks_cpu: Sequence[int],
    gran_k: int = 128,
    k_alignment: int = 128,
    use_psum_layout: bool = False,
) -> Any:
    """The exponents of `sf`, four of a column to an int32. Each group starts a new row."""
    _check_scales(sf, 2)
    bounds = bounds_of(ks_cpu, grouped_layout, use_psum_layout)
    counts = [ceil_div(stop - start, _size(gran_k)) for start, stop in itertools.pairwise(bounds)]
    expect(sf, "sf", (sum(counts), sf.shape[1]), "f32")
    result = allocated(sf, (sum(ceil_div(count, 4) for count in counts), sf.shape[1]), "i32")
    source = target = 0
    for count in filter(None, counts):
        packed = _exponents(sf[source : source + count].T).T
        result[target : target + len(packed)] = packed
        source, target = source + count, target + len(packed)
    return result


@formerly(recipe_ab="recipe")
def transform_sf_into_required_layout(
    sf: Any,
    mn: int,
    k: int,
    recipe: Sequence[int],
    num_groups: int | None = None,
    is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False,
    psum_layout: Any = None,
) -> Any:
    """Checks the scales of an `[mn, k]` operand, and makes those of single rows column-major.

    `recipe` is `(mn, k)`, or `(m, n, k)`, and then `sf` belongs to `b` unless `is_sfa`.

    A recipe of two sizes may also be given as `recipe_ab=`.
    """
    if not isinstance(recipe, tuple | list) or len(recipe) not in (2, 3):
        raise ArgumentError(f"`recipe` must be (m, n, k) or (mn, k), not {recipe!r}")
    if tensor(sf, "sf").dtype == "i32":
        refuse("packed UE8M0 scales in `sf`", BLACKWELL)
    rows, depth = _size(recipe[0 if is_sfa else -2]), _size(recipe[-1])
    groups = () if num_groups is None else (num_groups,)
    expect(sf, "sf", (*groups, ceil_div(mn, rows), ceil_div(k, depth)), "f32")
    return _column_major(sf) if rows == 1 else sf
