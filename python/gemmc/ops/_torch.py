"""The library's ops as `torch.ops.gemmc`. To add one, write a line in `OPS`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, get_args, get_origin

import torch
from torch.utils._pytree import tree_leaves

from .._errors import ArgumentError
from .._types import LIBRARY_NAMES
from ..lang._dtypes import e4m3
from ..runtime._arrays import dtype_name
from ..runtime._eager import mark_written
from . import _dense, _grouped, _indexer, _layers, _moe, _quantize, _top_k, _training
from ._indexer import _selecting
from ._op import Op
from ._options import FP8

_library = torch.library.Library("gemmc", "DEF")
DTYPES = {name: getattr(torch, spelling, None) for name, spelling in LIBRARY_NAMES.items()}
_FP8_DTYPES = [DTYPES[name] for name in FP8]
_SCHEMA_TYPES = {Any: "Tensor", bool: "bool", int: "SymInt", float: "float", str: "str"}
# Stands for None in a list of sizes.
_WHOLE = -1


def define(
    library: Any, name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]
) -> Any:
    """An op on every device that, like an eager call, gives no gradient."""

    def checked_fake(*arguments: Any, **keywords: Any) -> Any:
        # One meta tensor sends the whole call here, which would leave a real `out` unwritten.
        leaves = tree_leaves((arguments, keywords))
        places = sorted({str(x.device) for x in leaves if isinstance(x, torch.Tensor)})
        if len(places) > 1:
            raise ArgumentError(f"`{name}` needs one device, but has {' and '.join(places)}")
        return fake(*arguments, **keywords)

    library.define(name + schema)
    library.impl(name, real, "CompositeExplicitAutograd")
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"{library.ns}::{name}", checked_fake, lib=library)
    return getattr(getattr(torch.ops, library.ns), name).default


def _kind(parameter: inspect.Parameter) -> str:
    """The type in the schema. Where None does not mean itself, it means the op's default."""
    if parameter.name.endswith("dtype"):
        return "ScalarType?"
    if get_origin(parameter.annotation) in (Sequence, tuple):
        return "int[]?"
    base, *_ = get_args(parameter.annotation) or [parameter.annotation]
    return _SCHEMA_TYPES[base] + "?" * (parameter.default is None)


def _schema(parameters: Mapping[str, inspect.Parameter], kinds: Mapping[str, str]) -> str:
    fields: list[str] = []
    for name, kind in kinds.items():
        default = parameters[name].default
        if parameters[name].kind is inspect.Parameter.KEYWORD_ONLY and "*" not in fields:
            fields.append("*")
        if default is inspect.Parameter.empty:
            fields.append(f"{kind} {name}")
        else:
            fields.append(f"{kind} {name}={None if kind.endswith('?') else default!r}")
    return ", ".join(fields)


def _torch_dtype(dtype: Any, argument: str) -> Any:
    """For any spelling that an eager call takes."""
    return dtype if isinstance(dtype, torch.dtype) else DTYPES[dtype_name(dtype, argument)]


def _register(
    op: Op[Any],
    *,
    results: int = 1,
    name: str | None = None,
    optional: Collection[str] = (),
    checked: Callable[[dict[str, Any]], dict[str, Any]] = lambda keywords: keywords,
) -> Callable[..., Any]:
    """Defines a custom op, and returns what calls it with the arguments of `op`.

    A function with `out` also gets a form whose name ends in `_out`.
    `optional` names the tensors that have no default, yet may be None.
    `checked` may refuse or complete the keywords of each call.
    """
    function, needed = op.function, inspect.signature(op.results).parameters
    signature = inspect.signature(function, eval_str=True)
    defaults = {name: parameter.default for name, parameter in signature.parameters.items()}
    kinds = {
        name: _kind(parameter) + "?" * (name in optional)
        for name, parameter in signature.parameters.items()
        if name != "out"
    }

    def to_schema(name: str, value: Any) -> Any:
        if name.endswith("dtype"):
            return None if value is defaults[name] else _torch_dtype(value, name)
        if isinstance(value, (tuple, list)):
            return [_WHOLE if size is None else size for size in value]
        return value

    def from_schema(keywords: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: tuple(None if size == _WHOLE else size for size in value)
            if kinds[name] == "int[]?"
            else value
            for name, value in keywords.items()
            if value is not None
        }

    def real(*arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **checked(from_schema(keywords)))

    def fake(*arguments: Any, **keywords: Any) -> Any:
        bound = signature.bind(*arguments, **checked(from_schema(keywords)))
        bound.apply_defaults()
        return op.results(*(bound.arguments[name] for name in needed))

    def real_out(out: Any, *arguments: Any, **keywords: Any) -> None:
        given = from_schema(keywords) | {"out": out if results == 1 else tuple(out)}
        function(*arguments, **checked(given))
        mark_written(torch, out)

    name, fields = name or function.__name__, _schema(signature.parameters, kinds)
    returned, written = ", ".join(["Tensor"] * results), "Tensor(a!)" + "[]" * (results > 1)
    pure = define(_library, name, f"({fields}) -> ({returned})", real, fake)
    if "out" not in signature.parameters:
        return pure  # type: ignore[no-any-return]
    mutating = define(
        _library, f"{name}_out", f"({written} out, {fields}) -> ()", real_out, lambda *_, **__: None
    )

    def call(*arguments: Any, out: Any = None, **keywords: Any) -> Any:
        keywords = {name: to_schema(name, value) for name, value in keywords.items()}
        if out is None:
            return pure(*arguments, **keywords)
        mutating(out if results == 1 else list(out), *arguments, **keywords)
        return out

    return call


def _register_product(op: Op[Any], optional: Collection[str] = ()) -> Callable[..., Any]:
    """A schema has a fixed count of results, and an FP8 result comes with its scales."""
    name = op.function.__name__

    def form(is_fp8: bool) -> Callable[..., Any]:
        def checked(keywords: dict[str, Any]) -> dict[str, Any]:
            dtype = keywords.get("out_dtype")
            if dtype is None:
                allocates_fp8 = is_fp8 and "out" not in keywords
                return keywords | {"out_dtype": e4m3} if allocates_fp8 else keywords
            if (dtype in _FP8_DTYPES) != is_fp8:
                other = name if is_fp8 else f"{name}_fp8"
                raise ArgumentError(
                    f"for an `out_dtype` of {dtype}, call `torch.ops.gemmc.{other}`: only the "
                    "`_fp8` forms give FP8 values and their scales"
                )
            return keywords

        own = f"{name}_fp8" if is_fp8 else name
        return _register(op, results=1 + is_fp8, name=own, optional=optional, checked=checked)

    to_real, to_fp8 = form(False), form(True)

    def call(*arguments: Any, out: Any = None, **keywords: Any) -> Any:
        dtype = _torch_dtype(keywords.get("out_dtype", torch.bfloat16), "out_dtype")
        is_fp8 = isinstance(out, tuple) or dtype in _FP8_DTYPES
        return (to_fp8 if is_fp8 else to_real)(*arguments, out=out, **keywords)

    return call


OPS = {
    "scaled_mm": _register_product(_dense.OP, optional=("a_scale", "b_scale")),
    "quantize": _register(_quantize.OP, results=2),
    "weight_gradient": _register(_training.OP),
    "grouped_scaled_mm": _register_product(_grouped.OP, optional=("a_scale", "b_scale")),
    "moe": _register(_moe.OP),
    "add_norm_quantize": _register(_layers.NORM, results=3, optional=("residual",)),
    "gated_mlp": _register(_layers.MLP),
    "top_k": _register(_top_k.OP),
    "indexer_logits": _register(_indexer.LOGITS),
    "indexer_top_k": _register(_selecting.OP),
    "paged_indexer_logits": _register(_indexer.PAGED),
    "paged_indexer_shares": _register(_indexer.SHARES),
}
