"""Keeps a layer's replacement from dropping what the old layer did besides its product."""

# PyTorch is opaque to the type checker.
# mypy: disable-error-code="misc"

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ...nn import Linear, QuantizedLinear, WeightLinear

_PLAIN = (torch.nn.Linear.forward, Linear.forward, QuantizedLinear.forward, WeightLinear.forward)
_aten = torch.ops.aten


class _Recorder(TorchDispatchMode):
    """Lists the operators that compute something, each with its arguments and its result."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[tuple[object, Sequence[Any], object]] = []

    def __torch_dispatch__(
        self, op: Any, types: object, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> object:
        result = op(*arguments, **keywords or {})
        if not op.is_view and op is not _aten._unsafe_view.default:
            self.steps.append((op, [*arguments, *(keywords or {}).values()], result))
        return result


def _outline(value: object) -> object:
    """A meta tensor has no values, so where it lies in its storage stands in for them."""
    if not isinstance(value, torch.Tensor):
        return value
    return value.untyped_storage()._cdata, value.shape, value.stride(), value.dtype


def _computes_only_its_product(layer: Any) -> bool:
    """Runs `forward` on tensors that have no data, and looks at what it asks PyTorch for."""
    shapes = [
        (3, layer.in_features),
        (layer.out_features, layer.in_features),
        (layer.out_features,),
    ]
    hollow = copy.copy(layer)
    # In inference mode the recorder would see composite operators, and not what they come to.
    with torch.inference_mode(False), torch.no_grad():
        x, weight, bias = (torch.empty(s, dtype=torch.bfloat16, device="meta") for s in shapes)
        # Dropout shows only in training.
        vars(hollow).update(weight=weight, bias=None if layer.bias is None else bias, training=True)
        try:
            with _Recorder() as recorder:
                result = type(layer).forward(hollow, x)
        except Exception:
            # A plain product takes any matrix.
            return False
    if not recorder.steps or not isinstance(result, torch.Tensor):
        return False
    product, factors = recorder.steps[0][2], [x, weight.T]
    forms = [[(_aten.mm.default, factors)]]
    if layer.bias is not None:
        sums = (_aten.add.Tensor, _aten.add_.Tensor)
        forms = [[*forms[0], (add, [product, bias])] for add in sums]
        forms.append([(_aten.addmm.default, [bias, *factors])])
    seen = [(op, [*map(_outline, arguments)]) for op, arguments, _ in recorder.steps]
    return _outline(result) == _outline(recorder.steps[-1][2]) and any(
        seen == [(op, [*map(_outline, arguments)]) for op, arguments in form] for form in forms
    )


def is_patched(module: torch.nn.Module) -> bool:
    """Whether this one object has another `forward`, other than to move inputs for accelerate."""
    return "forward" in vars(module) and not hasattr(module, "_hf_hook")


def is_plain_linear(layer: torch.nn.Module) -> bool:
    """Whether `layer` computes `x @ weight.T + bias`, and nothing else."""
    if is_patched(layer):
        return False
    return type(layer).forward in _PLAIN or _computes_only_its_product(layer)


def inherit(new: torch.nn.Module, old: torch.nn.Module) -> torch.nn.Module:
    """Gives `new` the mode of `old`, and its hooks, whose handles still remove them."""
    for name, value in vars(old).items():
        if name.startswith(("_forward_", "_backward_", "_is_full_backward_hook")):
            setattr(new, name, value)
    return new.train(old.training)
