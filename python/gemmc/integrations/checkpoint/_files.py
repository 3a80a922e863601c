"""Reads and checks the files of a checkpoint."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch

from ..._errors import ArgumentError
from ...lang._sizes import cdiv
from ...nn import QuantizedLinear, _checked_block

_SCALE_NAMES = ("weight_scale_inv", "weight_scale", "scale")
# Files older than safetensors' E8M0 hold it as bytes.
_SCALE_DTYPES = ("F32", "BF16", "F16", "F8_E8M0", "U8")
_INDEX = "model.safetensors.index.json"


class _Entry(NamedTuple):
    file: Any
    dtype: str
    shape: list[int]

    @property
    def is_fp8(self) -> bool:
        return self.dtype.startswith("F8_") and self.dtype not in _SCALE_DTYPES


def checked_device(device: Any) -> torch.device:
    try:
        place = torch.device(device)
    except (RuntimeError, TypeError):
        raise ArgumentError(
            f'`device` must be one device, such as "cuda:0", not {device!r}; to use several, '
            "place the model yourself and call `swap_linears`"
        ) from None
    if place.type == "cuda" and (place.index or 0) >= torch.cuda.device_count():
        raise ArgumentError(
            f'PyTorch has no device "{place}"; for the emulator, pass `device="cpu"`'
        )
    return place


def read_json(path: Path) -> dict[str, Any]:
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
    places = read_json(path / _INDEX).get("weight_map")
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
    """The one block size that the config and the caller give, or None."""
    config = folder / "config.json"
    found = list(_blocks_in(read_json(config))) if config.exists() else []
    found += [] if given is None else [given]
    # Some configs spell it "128x128".
    found = [[*map(int, re.findall(r"\d+", x))] if isinstance(x, str) else x for x in found]
    try:
        blocks = sorted(set(map(_checked_block, found)))
    except ArgumentError as cause:
        raise ArgumentError(f"cannot use the block size of {folder}: {cause}") from None
    if len(blocks) > 1:
        raise ArgumentError(f"{folder} is given more than one block size: {blocks}")
    return blocks[0] if blocks else None


def _refuse_coarse(name: str, weight: _Entry, scale: _Entry) -> None:
    rows, count = weight.shape[0], math.prod(scale.shape)
    if count == 1 and (len(scale.shape) < 2 or max(weight.shape) > 128):
        unit = "tensor"
    elif count > 1 and scale.shape in ([rows], [rows, 1]):
        unit = "channel"
    else:
        return
    raise ArgumentError(
        f"`{name}` has one scale for each {unit}, and only block scales are read; "
        "`gemmc.ops.scaled_mm` takes such weights"
    )


class Checkpoint:
    """A folder of safetensors, sharded or not, or one such file. Tensors are read on demand.

    `block` is for a checkpoint with no block size in a `config.json` beside it.
    """

    def __init__(self, path: str | os.PathLike[str], *, block: Sequence[int] | None = None) -> None:
        self._path = Path(path).expanduser()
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
            if name.endswith(".weight") and entry.is_fp8 and len(entry.shape) == 2
        )
        """The layers whose weight is an FP8 matrix."""
        if not self.layers:
            for name, entry in self._entries.items():
                if entry.is_fp8:
                    raise ArgumentError(f"`{name}` is FP8, but is not the weight of a linear layer")
            raise ArgumentError(
                f"{self._path} has no FP8 weights, and nothing is quantised unasked"
            )
        self._folder = self._path if self._path.is_dir() else self._path.parent
        self.block: tuple[int, int] = _block_of(self._folder, block)
        self._scales = {layer: self._scale_of(layer) for layer in self.layers}
        self._check_scales()

    def _scale_of(self, layer: str) -> str:
        names = [name for kind in _SCALE_NAMES if (name := f"{layer}.{kind}") in self._entries]
        if len(names) != 1:
            raise ArgumentError(
                f"`{layer}` must have one of {', '.join(_SCALE_NAMES)}, but has {len(names)}"
            )
        return names[0]

    def _check_scales(self) -> None:
        for layer, name in self._scales.items():
            weight, scale = self._entries[f"{layer}.weight"], self._entries[name]
            if self.block is None:
                _refuse_coarse(name, weight, scale)
                continue
            shape = [cdiv(size, step) for size, step in zip(weight.shape, self.block, strict=True)]
            if scale.shape != shape or scale.dtype not in _SCALE_DTYPES:
                if scale.shape != shape:
                    _refuse_coarse(name, weight, scale)
                raise ArgumentError(
                    f"`{name}` must be FP32, BF16 or E8M0 of shape {shape} for a weight of "
                    f"{weight.shape}, not {scale.dtype} of shape {scale.shape}"
                )
        if self.block is None:
            raise ArgumentError(
                f"{self._folder / 'config.json'} gives no `weight_block_size` or "
                "`block_structure`; give the size yourself, with "
                "`Checkpoint(path, block=(128, 128))` in place of the path"
            )

    def _mapped(self, name: str) -> torch.Tensor:
        """A view of the file, which is not aligned for TMA and changes with the file."""
        return self._entries[name].file.get_tensor(name)

    def tensor(self, name: str, device: Any = "cuda") -> torch.Tensor:
        """Any tensor of the checkpoint, as it is stored."""
        if name not in self._entries:
            raise ArgumentError(f"{self._path} has no tensor `{name}`")
        return self._mapped(name).to(checked_device(device), copy=True)

    def linear(self, layer: str, device: Any = "cuda") -> QuantizedLinear:
        """One of `layers`, with its bias if it has one."""
        if layer not in self._scales:
            raise ArgumentError(f"{self._path} has no FP8 layer `{layer}`")
        scale = self.tensor(self._scales[layer], device)
        bias = self.tensor(f"{layer}.bias", device) if f"{layer}.bias" in self._entries else None
        weight = self.tensor(f"{layer}.weight", device)
        return QuantizedLinear(weight, scale, bias, block=self.block)
