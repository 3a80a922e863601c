"""Block-FP8 safetensors checkpoints, read as they are published. Nothing is requantised."""

from __future__ import annotations

import json
import os
import re
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch

from . import _compiler
from ._arrays import torch_dtype
from ._errors import ArgumentError
from .lang._sizes import cdiv
from .nn import QuantizedLinear, _checked_block

__all__ = ["Checkpoint", "from_pretrained", "swap_linears"]

_SCALE_NAMES = ("weight_scale_inv", "weight_scale", "scale")
# Files older than safetensors' E8M0 hold it as bytes.
_SCALE_DTYPES = ("F32", "BF16", "F16", "F8_E8M0", "U8")
_INDEX = "model.safetensors.index.json"


class _Entry(NamedTuple):
    file: Any
    dtype: str
    shape: list[int]


def _read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError) as cause:
        raise ArgumentError(f"cannot read {path}: {cause}") from None
    if not isinstance(document, dict):
        raise ArgumentError(f"{path} must hold a JSON object")
    return document


def _shards(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise ArgumentError(f"there is no checkpoint at {path}; give a local folder or file")
    if not (path / _INDEX).exists():
        if not (files := sorted(path.glob("*.safetensors"))):
            raise ArgumentError(f"{path} has no .safetensors file")
        return files
    places = _read_json(path / _INDEX).get("weight_map")
    if not isinstance(places, dict):
        raise ArgumentError(f"{path / _INDEX} has no `weight_map`")
    for name in places.values():
        if not isinstance(name, str) or os.path.isabs(name) or ".." in name.split("/"):
            raise ArgumentError(f"{path / _INDEX} names {name!r}, which is not in its folder")
    return [path / name for name in sorted(set(places.values()))]


def _blocks_in(config: Any) -> Iterator[Any]:
    """Each block size of weights, however deeply its writer nests it."""
    for key, value in config.items() if isinstance(config, dict) else ():
        if key in ("weight_block_size", "block_structure") and value is not None:
            yield value
        elif key not in ("input_activations", "output_activations", "kv_cache_scheme"):
            yield from _blocks_in(value)


def _block_of(folder: Path, given: Sequence[int] | None) -> Any:
    config = folder / "config.json"
    found = list(_blocks_in(_read_json(config))) if config.exists() else []
    found += [] if given is None else [given]
    # Some configs spell it "128x128".
    found = [[*map(int, re.findall(r"\d+", x))] if isinstance(x, str) else x for x in found]
    try:
        blocks = sorted(set(map(_checked_block, found)))
    except ArgumentError as cause:
        raise ArgumentError(f"cannot use the block size of {folder}: {cause}") from None
    if not blocks:
        raise ArgumentError(
            f"{config} gives no `weight_block_size` or `block_structure`; if the weights have "
            "block scales, pass their size, as in `block=(128, 128)`"
        )
    if len(blocks) > 1:
        raise ArgumentError(f"{folder} is given more than one block size: {blocks}")
    return blocks[0]


class Checkpoint:
    """A folder of safetensors, sharded or not, or one such file. Tensors are read on demand.

    `block` is for a checkpoint with no block size in a `config.json` beside it.
    """

    def __init__(self, path: str | os.PathLike[str], *, block: Sequence[int] | None = None) -> None:
        self._path = Path(path)
        self._entries: dict[str, _Entry] = {}
        for shard in _shards(self._path):
            try:
                file = safetensors.safe_open(os.fspath(shard), framework="pt")
            except (OSError, safetensors.SafetensorError) as cause:
                raise ArgumentError(f"cannot read {shard}: {cause}") from None
            for name in file.keys():  # noqa: SIM118 (It is not a mapping.)
                if name in self._entries:
                    raise ArgumentError(f"`{name}` is in both {shard.name} and an earlier file")
                view = file.get_slice(name)
                self._entries[name] = _Entry(file, view.get_dtype(), list(view.get_shape()))
        self.layers: tuple[str, ...] = tuple(
            name.removesuffix(".weight")
            for name, entry in sorted(self._entries.items())
            if name.endswith(".weight") and entry.dtype.startswith("F8_") and len(entry.shape) == 2
        )
        """The layers whose weight is an FP8 matrix."""
        if not self.layers:
            raise ArgumentError(
                f"{self._path} has no FP8 weights, and nothing is quantised unasked"
            )
        folder = self._path if self._path.is_dir() else self._path.parent
        self.block: tuple[int, int] = _block_of(folder, block)
        self._scales = {layer: self._scale_of(layer) for layer in self.layers}

    def _scale_of(self, layer: str) -> str:
        names = [name for kind in _SCALE_NAMES if (name := f"{layer}.{kind}") in self._entries]
        if len(names) != 1:
            raise ArgumentError(
                f"`{layer}` must have one of {', '.join(_SCALE_NAMES)}, but has {len(names)}"
            )
        weight, scale = self._entries[f"{layer}.weight"], self._entries[names[0]]
        shape = [cdiv(size, step) for size, step in zip(weight.shape, self.block, strict=True)]
        if scale.shape != shape or scale.dtype not in _SCALE_DTYPES:
            raise ArgumentError(
                f"`{names[0]}` must be FP32, BF16 or E8M0 of shape {shape} for a weight of "
                f"{weight.shape}, not {scale.dtype} of shape {scale.shape}"
            )
        return names[0]

    def tensor(self, name: str, device: Any = "cuda") -> torch.Tensor:
        """Any tensor of the checkpoint, as it is stored."""
        if name not in self._entries:
            raise ArgumentError(f"{self._path} has no tensor `{name}`")
        # A copy, as a file's mapping is not aligned for TMA and changes with the file.
        return self._entries[name].file.get_tensor(name).to(device, copy=True)

    def linear(self, layer: str, device: Any = "cuda") -> QuantizedLinear:
        """One of `layers`, with its bias if it has one."""
        if layer not in self._scales:
            raise ArgumentError(f"{self._path} has no FP8 layer `{layer}`")
        scale = self.tensor(self._scales[layer], device)
        if scale.dtype == torch.uint8:
            scale = scale.view(torch_dtype("e8m0"))
        elif scale.dtype == torch.float16:
            scale = scale.float()
        bias = self.tensor(f"{layer}.bias", device) if f"{layer}.bias" in self._entries else None
        weight = self.tensor(f"{layer}.weight", device)
        return QuantizedLinear(weight, scale, bias, block=self.block)


def swap_linears(
    model: torch.nn.Module, checkpoint: Checkpoint | str | os.PathLike[str], *, device: Any = None
) -> list[str]:
    """Replaces each linear layer that has an FP8 weight in the checkpoint, and returns their names.

    A new layer is on `device`, or else where the old one was. A mismatch changes nothing.
    """
    if not isinstance(checkpoint, Checkpoint):
        checkpoint = Checkpoint(checkpoint)
    known = dict(model.named_modules(remove_duplicate=False))
    # Hugging Face's models with no head drop this from their names.
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    found, absent = {}, []
    for layer in checkpoint.layers:
        name = layer if layer in known else layer.removeprefix(prefix)
        if name not in known:
            absent.append(layer)
            continue
        old, shape = known[name], checkpoint._entries[f"{layer}.weight"].shape
        if [getattr(old, size, None) for size in ("out_features", "in_features")] != shape:
            raise ArgumentError(f"`{layer}` has a weight of {shape}, but in the model is {old}")
        if (old.bias is not None) != (f"{layer}.bias" in checkpoint._entries):
            raise ArgumentError(f"`{layer}` has a bias in only one of the model and the checkpoint")
        if device is None and old.weight.is_meta:
            raise ArgumentError(f"`{name}` is on the meta device, so pass `device`")
        found[name] = layer, old.weight.device if device is None else device
    del known
    if absent:
        message = f"the model lacks {len(absent)} of the checkpoint's FP8 layers, as `{absent[0]}`"
        if not found:
            raise ArgumentError(message)
        _compiler._warn(message)
    for name, (layer, place) in found.items():
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, checkpoint.linear(layer, place))
    return list(found)


def _skeleton(config: Any, dtype: torch.dtype) -> Any:
    """A model with no memory for its parameters. Buffers that it computes itself are real."""
    from transformers import AutoModelForCausalLM

    thread = threading.get_ident()

    def hollow(module: Any, name: str, parameter: Any) -> Any:
        if threading.get_ident() != thread or parameter.is_meta:
            return None
        return torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with torch.nn.modules.module.register_module_parameter_registration_hook(hollow):
        return AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)


def from_pretrained(
    path: str | os.PathLike[str], *, device: Any = "cuda", dtype: torch.dtype = torch.bfloat16
) -> Any:
    """A Hugging Face causal language model from a local folder, with its FP8 layers swapped.

    The weights never exist in a wider type. The other parameters have `dtype`.
    """
    from transformers import AutoConfig, GenerationConfig

    checkpoint = Checkpoint(path)
    config = AutoConfig.from_pretrained(path, trust_remote_code=False)
    vars(config).pop("quantization_config", None)
    model = _skeleton(config, dtype)
    swapped = set(swap_linears(model, checkpoint, device=device))
    state = {}
    for name, empty in model.state_dict().items():
        if name in checkpoint._entries and name.rpartition(".")[0] not in swapped:
            if checkpoint._entries[name].dtype.startswith("F8_"):
                raise ArgumentError(f"`{name}` is FP8, but is not the weight of a linear layer")
            state[name] = checkpoint.tensor(name, device).to(empty.dtype)
    model.load_state_dict(state, strict=False, assign=True)
    model.tie_weights()
    if missing := [name for name, parameter in model.named_parameters() if parameter.is_meta]:
        raise ArgumentError(
            f"{path} lacks {len(missing)} of the model's parameters, as `{missing[0]}`"
        )
    if Path(path, "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(path)
    return model.to(device).eval()
