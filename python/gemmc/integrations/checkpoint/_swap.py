"""Puts a checkpoint's quantised layers into a model."""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from ... import compiler
from ..._errors import ArgumentError
from ...nn import QuantizedLinear
from ._files import Checkpoint, checked_device, warn_of_unused
from ._fusing import Experts, is_fused_expert
from ._names import Names, Place, is_pretrained
from ._replacing import inherit, is_plain_linear


class Matches(NamedTuple):
    """Where a model keeps a checkpoint's tensors."""

    single: dict[str, Place]
    """By the tensor's name in the checkpoint."""
    fused: dict[str, dict[tuple[str, ...], str]]
    """By module, what `Experts` takes."""


def match(names: Names, checkpoint: Checkpoint) -> Matches:
    matches, scales = Matches({}, {}), set(checkpoint._scales.values())
    for tensor in sorted(checkpoint._entries.keys() - scales):
        place = names.place_of(tensor)
        if is_fused_expert(
            place, names.modules[place.module], bool(checkpoint._entries[tensor].kind)
        ):
            matches.fused.setdefault(place.module, {})[place.rest] = tensor
        else:
            matches.single[tensor] = place
    return matches


def _is_left_out(place: Place, module: torch.nn.Module) -> bool:
    """Whether the model lacks a whole part, such as a draft layer, and so never needs it."""
    if len(place.rest) == 1:
        return False
    if not place.module and getattr(module, "base_model", None) is module:
        # It has no head.
        return True
    if next(itertools.chain(module.parameters(), module.buffers()), None) is None:
        # It is a placeholder, as for a layer in another stage of a pipeline.
        return True
    is_in_a_layer = any(part.isdigit() for part in place.module.split("."))
    return len(place.rest) > 2 and not is_in_a_layer


def _check_linear(checkpoint: Checkpoint, tensor: str, place: Place, old: Any) -> None:
    layer, entry = tensor.removesuffix(".weight"), checkpoint._entries[tensor]
    shape, kind = entry.shape, entry.kind
    if not tensor.endswith(".weight") or len(shape) != 2:
        raise ArgumentError(f"`{tensor}` is {kind}, but is not the weight of a linear layer")
    if place.rest != ("weight",) or not place.module:
        raise ArgumentError(
            f"`{layer}` is {kind}, but {f'`{place.module}`' if place.module else 'the model'}, "
            f"a {type(old).__name__}, has no linear layer for it"
        )
    if place.is_converted:
        raise ArgumentError(f"`{layer}` is {kind}, but transformers rearranges it for this model")
    if [getattr(old, size, None) for size in ("out_features", "in_features")] != shape:
        raise ArgumentError(f"`{layer}` has a weight of {shape}, but in the model is {old}")
    if (old.bias is not None) != (f"{layer}.bias" in checkpoint._entries):
        raise ArgumentError(f"`{layer}` has a bias in only one of the model and the checkpoint")
    if not is_plain_linear(old):
        raise ArgumentError(
            f"`{place.module}`, a {type(old).__name__}, has a `forward` of its own that a "
            "QuantizedLinear would drop; make it a torch.nn.Linear with forward hooks, which are "
            "kept, or call `Checkpoint.linear` and place the layer yourself"
        )


def _is_unused(names: Names, tensor: str, place: Place, swapped: Collection[str]) -> bool:
    """Whether the model has no place for a plain tensor, once the layers are swapped."""
    ignored = getattr(names.root, "_keys_to_ignore_on_load_unexpected", None) or ()
    # Old checkpoints hold this buffer, which models compute.
    if place.is_converted or any(re.search(p, tensor) for p in [*ignored, r"\.inv_freq$"]):
        return False
    if place.module in swapped:
        return place.rest != ("bias",) or not hasattr(names.modules[place.module], "bias")
    return len(place.rest) > 1 or not hasattr(names.modules[place.module], place.rest[0])


def _describe_format(names: Names, checkpoint: Checkpoint, swapped: Collection[str]) -> None:
    """Tells `save_pretrained` the form of the model's state, which is not always the source's."""
    if checkpoint._schemes or checkpoint.block is None:
        # These layers keep the names and the forms that the source's settings describe.
        names.root.config.quantization_config = checkpoint._form.settings or {}
        return
    linears = {
        name
        for name, module in names.modules.items()
        if isinstance(module, torch.nn.Linear) and not isinstance(module, QuantizedLinear)
    }
    form = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": list(checkpoint.block),
        # A model with no head shares its config with the one that has it.
        "modules_to_not_convert": sorted({*linears, "lm_head"} - {*swapped}),
    }
    if checkpoint._power_of_two:
        form["scale_fmt"] = "ue8m0"
    names.root.config.quantization_config = form


def swap(
    names: Names, checkpoint: Checkpoint, matches: Matches, device: Any, is_whole: bool
) -> list[str]:
    """Checks everything, and only then changes the model. `names` then has the new modules.

    `is_whole` says that the model should have a use for every part of the checkpoint.
    """
    plans: dict[str, tuple[Callable[[Any], torch.nn.Module], torch.device]] = {}

    def plan(name: str, build: Callable[[Any], torch.nn.Module]) -> None:
        old = names.modules[name]
        weight = next(itertools.chain(old.parameters(), old.buffers()))
        if device is None and weight.is_meta:
            raise ArgumentError(f"`{name}` is on the meta device, so pass `device`")
        plans[name] = build, weight.device if device is None else device

    absent, unused = [], []
    for tensor, place in matches.single.items():
        if checkpoint._entries[tensor].kind:
            layer, old = tensor.removesuffix(".weight"), names.modules[place.module]
            if _is_left_out(place, old):
                absent.append(layer)
                continue
            _check_linear(checkpoint, tensor, place, old)
            plan(place.module, functools.partial(checkpoint._linear, layer))
    for name, tensors in matches.fused.items():
        if any(checkpoint._entries[tensor].kind for tensor in tensors.values()):
            old = names.modules[name]
            experts = Experts(checkpoint, name, old, tensors)
            plan(name, experts.layer)
            unused += experts.unused
    if absent:
        kind = (
            checkpoint._entries[f"{absent[0]}.weight"].kind
            if absent[0] in checkpoint.layers
            else "quantised"
        )
        message = (
            f"the model lacks {len(absent)} of the checkpoint's {kind} layers, as `{absent[0]}`"
        )
        if not plans:
            raise ArgumentError(message)
        compiler._warn(message)
    for tensor, place in matches.single.items():
        # The warning above is enough for the parts that the model lacks.
        is_excused = (absent or not is_whole) and _is_left_out(place, names.modules[place.module])
        if not (is_excused or checkpoint._entries[tensor].kind) and _is_unused(
            names, tensor, place, plans
        ):
            unused.append(tensor)
    warn_of_unused(checkpoint._path, unused)
    for name, (build, where) in plans.items():
        parent, _, child = name.rpartition(".")
        # This drops the old layer too, so the two sets of weights never both exist.
        names.modules[name] = inherit(build(where), names.modules[name])
        setattr(names.modules[parent], child, names.modules[name])
    if is_pretrained(names.root):
        _describe_format(names, checkpoint, plans)
    return list(plans)


def swap_linears(
    model: torch.nn.Module, checkpoint: Checkpoint | str | os.PathLike[str], *, device: Any = None
) -> list[str]:
    """Replaces each linear layer or fused set of experts that is quantised in the checkpoint.

    Returns their names. A new layer is on `device`, or else where the old one was, and has the old
    one's forward and backward hooks.

    Layers are found under the names that transformers gives them, as for Qwen3.5 and Qwen2.5-VL,
    with or without the model's head, and inside the results of `torch.compile`. A quantised layer
    in a part that the model lacks is left out with a warning. That part may be a draft layer, a
    vision tower, a head, or another stage of a pipeline.

    These are errors, which leave the model as it was:

    - A layer that the model builds otherwise: fused with others, rearranged on loading, or with
      another shape or bias.
    - A layer whose `forward` computes anything but `x @ weight.T + bias`, as a run on meta tensors
      shows.
    """
    if not isinstance(checkpoint, Checkpoint):
        checkpoint = Checkpoint(checkpoint)
    names, place = Names(model), None if device is None else checked_device(device)
    return swap(names, checkpoint, match(names, checkpoint), place, is_whole=False)
