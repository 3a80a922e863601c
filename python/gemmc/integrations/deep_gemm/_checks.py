"""Reads DeepGEMM's arguments, and refuses what is not offered."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

from ..._errors import ArgumentError, Error
from ..._types import PLAN_NAMES, any_dtype_name
from ...lang._dtypes import BY_NAME
from ...lang._schedule import count_in
from ...ops._dense._recipe import BLOCK
from ...runtime import Argument, bind

FP4 = "Hopper's tensor cores have no FP4"
BLACKWELL = "DeepGEMM has it only on Blackwell"

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _NotOfferedError(Error, NotImplementedError):
    pass


def refuse(what: str, why: str) -> NoReturn:
    raise _NotOfferedError(f"gemmc.deep_gemm does not offer {what}: {why}")


def not_offered(name: str, why: str) -> Callable[..., NoReturn]:
    """A function that can be imported, as engines do at start-up, but not called."""

    def function(*_: Any, **__: Any) -> NoReturn:
        refuse(f"`{name}`", why)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Not offered: {why}."
    return function


def formerly(**names: str) -> Callable[[_Function], _Function]:
    """Also takes keywords by their names in earlier DeepGEMMs, given as `former="present"`."""

    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def renaming(*arguments: Any, **keywords: Any) -> Any:
            for former, present in names.items():
                if (value := keywords.pop(former, None)) is None:
                    continue
                if keywords.get(present) is not None:
                    raise ArgumentError(f"`{former}` is another name for `{present}`; give one")
                keywords[present] = value
            return function(*arguments, **keywords)

        return cast(_Function, renaming)

    return decorate


class Described(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


def is_torch(value: Any) -> bool:
    return hasattr(value, "new_empty")


def tensor(value: Any, name: str, *ranks: int) -> Described:
    """Reads no address, so that it also takes meta tensors and those of a tracer."""
    if not is_torch(value):
        numpy = sys.modules.get("numpy")
        if numpy is None or not isinstance(value, numpy.ndarray):
            found = "None" if value is None else f"a {type(value).__name__}"
            if hasattr(value, "__dlpack__"):
                raise ArgumentError(
                    f"`{name}` must come from PyTorch or NumPy, but is {found}; "
                    "gemmc.ops takes other frameworks' arrays"
                )
            raise ArgumentError(f"`{name}` must be a tensor, but is {found}")
    shape, dtype = tuple(value.shape), str(value.dtype).split(".")[-1]
    if ranks and len(shape) not in ranks:
        wanted = " or ".join(map(str, ranks))
        raise ArgumentError(f"`{name}` must have {wanted} dimensions, not shape {list(shape)}")
    return Described(shape, PLAN_NAMES.get(dtype, dtype))


def expect(value: Any, name: str, shape: Sequence[int], *dtypes: str) -> None:
    described = tensor(value, name)
    if described.shape != tuple(shape):
        raise ArgumentError(f"`{name}` must have shape {list(shape)}, not {list(described.shape)}")
    if described.dtype not in dtypes:
        raise ArgumentError(
            f"`{name}` must have dtype {' or '.join(dtypes)}, not {described.dtype}"
        )


def pair(value: Any, name: str) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ArgumentError(f"`{name}` must be a pair of values and scales")
    return value[0], value[1]


def operand(value: Any, name: str) -> tuple[Any, Any]:
    """The values and scales of an FP8 operand."""
    values, scales = pair(value, name)
    try:
        _check_formats(values.dtype, scales.dtype, name)
    except AttributeError:
        raise ArgumentError(f"`{name}` must be a pair of tensors") from None
    return values, scales


@functools.lru_cache(maxsize=64)
def _check_formats(values: Any, scales: Any, name: str) -> None:
    if any_dtype_name(values) in ("i8", "u8"):
        refuse(f"packed FP4 in `{name}`", FP4)
    if any_dtype_name(scales) == "i32":
        refuse(f"packed UE8M0 scales in `{name}`", BLACKWELL)
    if any_dtype_name(values) not in ("e4m3", "e5m2"):
        raise ArgumentError(f"`{name}[0]` must be FP8, not {any_dtype_name(values)}")


def transposed(value: Any, name: str, rank: int = 2) -> Any:
    """A view of a tensor, or of both of a pair, with the last two dimensions swapped."""
    if isinstance(value, tuple | list):
        return tuple(transposed(part, f"{name}[{i}]", rank) for i, part in enumerate(value))
    tensor(value, name, rank)
    return value.swapaxes(-1, -2)


def block_of(recipe: Any, recipe_a: Any = None, recipe_b: Any = None) -> tuple[int, int]:
    """The part of `b` that shares a scale."""
    if recipe is None and recipe_a is None and recipe_b is None:
        return BLOCK
    try:
        if recipe_a is None and recipe_b is None:
            rows, columns, depth = recipe
            a_depth = depth
        elif recipe is None:
            (rows, a_depth), (columns, depth) = recipe_a, recipe_b
        else:
            raise ValueError
    except (TypeError, ValueError):
        raise ArgumentError(
            "give either `recipe` as (m, n, k), or `recipe_a` as (m, k) and `recipe_b` as (n, k)"
        ) from None
    if rows != 1 or a_depth != depth:
        refuse("this recipe", "each row of `a` needs its own scales, as deep as those of `b`")
    return BLOCK if (columns, depth) == BLOCK else (columns, depth)


def require_usual_block(block: tuple[int, int]) -> None:
    if block != BLOCK:
        refuse(
            "this recipe here", "the call takes only (1, 128, 128), as DeepGEMM's does on Hopper"
        )


def bounds_of(ks_cpu: Any, grouped_layout: Any, use_psum_layout: bool) -> list[int]:
    """Where each group starts along K, and then the end."""
    if use_psum_layout:
        refuse("`use_psum_layout` along K", BLACKWELL)
    if not isinstance(ks_cpu, Sequence):
        raise ArgumentError(f"`ks_cpu` must be a list of each group's K, not {ks_cpu!r}")
    expect(grouped_layout, "grouped_layout", [len(ks_cpu)], "i32")
    sizes = (count_in("ks_cpu", k, 0, 2**31 - 1) for k in ks_cpu)
    return list(itertools.accumulate(sizes, initial=0))


def with_addend(product: Callable[[bool], Any], c: Any, d: Any) -> None:
    """Leaves `c + product` in `d`. `product(accumulate)` writes `d`, or adds to it."""
    if c is None or c is d:
        product(c is d)
        return
    expect(c, "c", *tensor(d, "d"))
    addend, result = bind(c, d).arguments
    for name, found in (("c", addend), ("d", result)):
        if found.kind != "tensor":
            raise ArgumentError(f"`{name}` must be a tensor, but is {found.dtype}")
    if addend.device != result.device:
        raise ArgumentError("`c` and `d` must be on one device")
    if (addend.address, addend.strides) == (result.address, result.strides):
        product(True)
        return
    c = apart_from(d, c)
    product(False)
    # Added last, so that a refused call leaves `d` as it was.
    d += c


def apart_from(written: Any, value: Any) -> Any:
    """`value`, or a copy if writing `written` might change it.

    Each launch refuses an overlap among its own arguments, but cannot see what a later step reads.
    """
    (start, end), (other_start, other_end) = map(_byte_range, bind(written, value).arguments)
    if end <= other_start or other_end <= start:
        return value
    return value.clone() if is_torch(value) else value.copy()


def _byte_range(found: Argument) -> tuple[int, int]:
    if found.kind != "tensor" or found.dtype not in BY_NAME or 0 in found.shape:
        return 0, 0
    size = BY_NAME[found.dtype].itemsize
    steps = [(n - 1) * stride * size for n, stride in zip(found.shape, found.strides, strict=True)]
    low, high = sum(min(step, 0) for step in steps), sum(max(step, 0) for step in steps)
    return found.address + low, found.address + high + size
