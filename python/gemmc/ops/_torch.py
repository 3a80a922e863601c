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
from . import _dense, _grouped, _indexer, _layers, _linear, _moe, _quantize, _top_k, _training
from ._indexer import _selecting
from ._op import Op
from ._options import FP8
from ._weight import Weight

_library = torch.library.Library("gemmc", "DEF")
DTYPES = {name: getattr(torch, spelling, None) for name, spelling in LIBRARY_NAMES.items()}
_FP8_DTYPES = [DTYPES[name] for name in FP8]
_SCHEMA_TYPES = {
    Any: "Tensor",
    Weight: "Tensor",
    bool: "bool",
    int: "SymInt",
    float: "float",
    str: "str",
}
# Stands for None in a list of sizes.
_WHOLE = -1
# A schema has no objects. A Weight passes its values as the argument, and these beside it.
_WEIGHT_FIELDS = {
    "scales": "Tensor?",
    "zero_points": "Tensor?",
    "global_scale": "Tensor?",
    "format": "str?",
    "block": "int[]?",
}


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
    weights: Collection[str] = (),
    checked: Callable[[dict[str, Any]], dict[str, Any]] = lambda keywords: keywords,
) -> Callable[..., Any]:
    """Defines a custom op, and returns what calls it with the arguments of `op`.

    A function with `out` also gets a form whose name ends in `_out`.
    `optional` names the tensors that have no default, yet may be None.
    `weights` names those that may be a Weight.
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
    beside = {f"{name}_{field}": kind for name in weights for field, kind in _WEIGHT_FIELDS.items()}
    places = {name: list(signature.parameters).index(name) for name in weights}

    def swap_weights(
        arguments: Sequence[Any], keywords: dict[str, Any], swap: Callable[[str, Any], Any]
    ) -> list[Any]:
        """Passes each argument that may be a Weight through `swap`, wherever it is given."""
        given = list(arguments)
        for name, place in places.items():
            if place < len(given):
                given[place] = swap(name, given[place])
            elif name in keywords:
                keywords[name] = swap(name, keywords[name])
        return given

    def as_given(
        arguments: Sequence[Any], spelled: Mapping[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """The arguments of `op`, from those of the schema."""
        keywords = from_schema(spelled)

        def join(name: str, values: Any) -> Any:
            fields = {field: keywords.pop(f"{name}_{field}", None) for field in _WEIGHT_FIELDS}
            return values if fields["format"] is None else Weight(values, **fields)

        return swap_weights(arguments, keywords, join), keywords

    def to_schema(name: str, value: Any) -> Any:
        if callable(value) and name == "activation":
            raise ArgumentError("a custom op cannot take a function; give `activation` by name")
        if name.endswith("dtype"):
            return None if value is defaults[name] else _torch_dtype(value, name)
        if isinstance(value, (tuple, list)):
            return [_WHOLE if size is None else size for size in value]
        return value

    def from_schema(keywords: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: tuple(None if size == _WHOLE else size for size in value)
            if (kinds | beside)[name] == "int[]?"
            else value
            for name, value in keywords.items()
            if value is not None
        }

    def real(*arguments: Any, **keywords: Any) -> Any:
        given, named = as_given(arguments, keywords)
        return function(*given, **checked(named))

    def fake(*arguments: Any, **keywords: Any) -> Any:
        given, named = as_given(arguments, keywords)
        bound = signature.bind(*given, **checked(named))
        bound.apply_defaults()
        return op.results(*(bound.arguments[name] for name in needed))

    def real_out(out: Any, *arguments: Any, **keywords: Any) -> None:
        given, named = as_given(arguments, keywords)
        function(*given, **checked(named | {"out": out if results == 1 else tuple(out)}))
        mark_written(torch, out)

    name, fields = name or function.__name__, _schema(signature.parameters, kinds)
    fields += "".join(f", {kind} {field}=None" for field, kind in beside.items())
    returned, written = ", ".join(["Tensor"] * results), "Tensor(a!)" + "[]" * (results > 1)
    pure = define(_library, name, f"({fields}) -> ({returned})", real, fake)
    if "out" not in signature.parameters:
        return pure  # type: ignore[no-any-return]
    mutating = define(
        _library, f"{name}_out", f"({written} out, {fields}) -> ()", real_out, lambda *_, **__: None
    )

    def call(*arguments: Any, out: Any = None, **keywords: Any) -> Any:
        def split(name: str, value: Any) -> Any:
            if not isinstance(value, Weight):
                return value
            keywords.update({f"{name}_{field}": getattr(value, field) for field in _WEIGHT_FIELDS})
            return value.values

        given = swap_weights(arguments, keywords, split)
        spelled = {name: to_schema(name, value) for name, value in keywords.items()}
        if out is None:
            return pure(*given, **spelled)
        mutating(out if results == 1 else list(out), *given, **spelled)
        return out

    return call


def _register_product(
    op: Op[Any], optional: Collection[str] = (), weights: Collection[str] = ()
) -> Callable[..., Any]:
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
        return _register(
            op, results=1 + is_fp8, name=own, optional=optional, weights=weights, checked=checked
        )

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
    "grouped_scaled_mm": _register_product(
        _grouped.OP, optional=("a_scale", "b_scale"), weights=("b",)
    ),
    "linear": _register(_linear.OP, weights=("weight",)),
    "moe": _register(_moe.OP, weights=("w13", "w2")),
    "add_norm_quantize": _register(_layers.NORM, results=3, optional=("residual",)),
    "gated_mlp": _register(_layers.MLP),
    "top_k": _register(_top_k.OP),
    "indexer_logits": _register(_indexer.LOGITS),
    "indexer_top_k": _register(_selecting.OP),
    "paged_indexer_logits": _register(_indexer.PAGED),
    "paged_indexer_shares": _register(_indexer.SHARES),
}
