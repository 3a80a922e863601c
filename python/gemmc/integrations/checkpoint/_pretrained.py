"""Builds one of transformers' models around a checkpoint."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ... import compiler
from ..._errors import ArgumentError
from ...ops._options import REAL, dtype_among
from ...runtime._arrays import torch_dtype
from ._files import Checkpoint, checked_device
from ._format import read_json
from ._fusing import Experts
from ._names import Names
from ._swap import Matches, match, swap

_BY_HAND = "build the model yourself, and call `swap_linears`"


def _transformers() -> Any:
    try:
        import transformers
    except ModuleNotFoundError as cause:
        if cause.name != "transformers":
            raise
        raise ModuleNotFoundError(
            "from_pretrained needs transformers: pip install transformers", name=cause.name
        ) from None
    return transformers


def _config_in(folder: Path) -> Any:
    transformers, document = _transformers(), read_json(folder / "config.json")
    if (kind := document.get("model_type")) not in transformers.CONFIG_MAPPING:
        remote = ", and a checkpoint's own code is never run" if "auto_map" in document else ""
        raise ArgumentError(
            f"transformers {transformers.__version__} has no model of type {kind!r}{remote}; "
            f"{_BY_HAND}"
        )
    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _skeleton(config: Any, dtype: Any) -> Any:
    """A model with no memory for its parameters. Buffers that it computes itself are real."""
    transformers, thread = _transformers(), threading.get_ident()
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        factory = transformers.AutoModelForCausalLM
    elif type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        factory = transformers.AutoModelForImageTextToText
    else:
        raise ArgumentError(f"{config.model_type!r} is not a causal language model; {_BY_HAND}")
    # Its name before transformers 4.56.
    option = "dtype" if hasattr(config, "dtype") else "torch_dtype"
    if dtype == "auto":
        dtype = getattr(config, option) or torch.bfloat16
    options = {option: torch_dtype(dtype_among(dtype, REAL, "dtype").name)}

    def hollow(module: Any, name: str, parameter: Any) -> Any:
        if threading.get_ident() != thread or parameter.is_meta:
            return None
        return torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with torch.nn.modules.module.register_module_parameter_registration_hook(hollow):
        return factory.from_config(config, trust_remote_code=False, **options)


def _dtype_for(model: Any, name: str, built: torch.dtype) -> torch.dtype:
    """Models name what must stay in FP32, as rounding a router's bias would change routes."""
    # Those of transformers 4 do not all name that bias.
    patterns = ["e_score_correction_bias"]
    patterns += getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    if built == torch.float16:
        patterns += getattr(model, "_keep_in_fp32_modules", None) or ()
    is_kept = any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)
    return torch.float32 if is_kept and built.is_floating_point else built


def _plain_tensors(
    names: Names, checkpoint: Checkpoint, matches: Matches, wanted: set[str], device: torch.device
) -> Iterator[tuple[str, torch.Tensor]]:
    for tensor, place in matches.single.items():
        if place.name in wanted:
            if place.is_converted:
                raise ArgumentError(
                    f"transformers rearranges `{tensor}` for this model; {_BY_HAND}"
                )
            yield place.name, checkpoint.tensor(tensor, device)
    for name, tensors in matches.fused.items():
        if any(each.startswith(f"{name}.") for each in wanted):
            stacks = Experts(checkpoint, name, names.modules[name], tensors).weights(device)
            yield from zip((f"{name}.gate_up_proj", f"{name}.down_proj"), stacks, strict=True)


def from_pretrained(
    path: str | os.PathLike[str] | Checkpoint,
    *,
    device: Any = "cuda",
    dtype: Any = torch.bfloat16,
) -> Any:
    """A Hugging Face language model from a local folder, with its quantised layers swapped.

    The weights never exist in a wider type. The other parameters have `dtype`, or with "auto" the
    config's, except those that the model keeps in FP32.
    """
    checkpoint = path if isinstance(path, Checkpoint) else Checkpoint(path)
    folder, device = checkpoint._folder, checked_device(device)
    model = _skeleton(_config_in(folder), dtype)
    names = Names(model)
    empties, matches = model.state_dict(), match(names, checkpoint)
    swapped = set(swap(names, checkpoint, matches, device, is_whole=True))
    wanted, state = {name for name in empties if name.rpartition(".")[0] not in swapped}, {}
    for name, tensor in _plain_tensors(names, checkpoint, matches, wanted, device):
        if tensor.shape != empties[name].shape:
            raise ArgumentError(
                f"`{name}` has shape {list(tensor.shape)}, but {folder / 'config.json'} makes it "
                f"{list(empties[name].shape)}"
            )
        if empties[name].is_floating_point() and not tensor.is_floating_point():
            raise ArgumentError(
                f"`{name}` is {tensor.dtype}, and is in no quantised format that is read"
            )
        state[name] = tensor.to(_dtype_for(model, name, empties[name].dtype))
    model.load_state_dict(state, strict=False, assign=True)
    model.tie_weights()
    if missing := [name for name, parameter in model.named_parameters() if parameter.is_meta]:
        raise ArgumentError(
            f"{checkpoint._path} lacks {len(missing)} of the model's parameters, as `{missing[0]}`"
        )
    if unset := sorted(name for name in wanted - state.keys() if not empties[name].is_meta):
        compiler._warn(f"{folder} lacks {len(unset)} of the model's buffers, as `{unset[0]}`")
    if (folder / "generation_config.json").exists():
        model.generation_config = _transformers().GenerationConfig.from_pretrained(folder)
    return model.to(device).eval()
