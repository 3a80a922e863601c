"""Reads and checks the files of a checkpoint."""

from __future__ import annotations

import bisect
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch

from ... import compiler
from ..._errors import ArgumentError
from ...lang._sizes import cdiv
from ...nn import QuantizedLinear
from ._format import one_block, read_format, read_json

_SCALE_NAMES = ("weight_scale_inv", "weight_scale", "scale")
# Files older than safetensors' E8M0 hold it as bytes.
_SCALE_DTYPES = ("F32", "BF16", "F16", "F8_E8M0", "U8")
_E8M0_DTYPES = ("F8_E8M0", "U8")
# What a checkpoint calls the weights of all experts, where it keeps them in two 3-D tensors.
STACKS = ("gate_up_proj", "down_proj")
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


def warn_of_unused(path: Path, tensors: Sequence[str]) -> None:
    """A tensor that nothing reads may stand for a step of the model that is then left out."""
    if tensors:
        some = ", ".join(f"`{name}`" for name in tensors[:3]) + ", ..." * (len(tensors) > 3)
        compiler._warn(f"{len(tensors)} of the tensors in {path} are left unused: {some}")


def _refuse_coarse(name: str, weight: _Entry, scale: _Entry) -> None:
    if len(weight.shape) > 2:
        return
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
        self._sorted = sorted(self._entries)
        self.layers: tuple[str, ...] = tuple(
            name.removesuffix(".weight")
            for name, entry in sorted(self._entries.items())
            if name.endswith(".weight") and entry.is_fp8 and len(entry.shape) == 2
        )
        """The layers whose weight is an FP8 matrix."""
        stacks = [
            name
            for name, entry in sorted(self._entries.items())
            if name.rpartition(".")[2] in STACKS and entry.is_fp8 and len(entry.shape) == 3
        ]
        if not self.layers and not stacks:
            for name, entry in self._entries.items():
                if entry.is_fp8:
                    raise ArgumentError(f"`{name}` is FP8, but is not the weight of a linear layer")
            raise ArgumentError(
                f"{self._path} has no FP8 weights, and nothing is quantised unasked"
            )
        self._folder = self._path if self._path.is_dir() else self._path.parent
        config = self._folder / "config.json"
        form = read_format(config)
        self._scales = {
            f"{layer}.weight": self._scale_of(layer, ".", _SCALE_NAMES) for layer in self.layers
        } | {stack: self._scale_of(stack, "_", ("scale_inv", "scale")) for stack in stacks}
        """The name of each FP8 weight's scale."""
        size = one_block([*form.blocks, *([] if block is None else [block])], self._folder)
        self._check_scales(size)
        if form.obstacle:
            raise ArgumentError(f"cannot load {config}: {form.obstacle}")
        if size is None:
            raise ArgumentError(
                f"{config} gives no `weight_block_size` or `block_structure`; give the size "
                "yourself, with `Checkpoint(path, block=(128, 128))` in place of the path"
            )
        self.block: tuple[int, int] = size
        self._power_of_two = form.power_of_two or all(
            self._entries[name].dtype in _E8M0_DTYPES for name in self._scales.values()
        )
        """Whether the model expects its activations' scales to be powers of two."""

    def _scale_of(self, owner: str, joint: str, kinds: Sequence[str]) -> str:
        names = [name for kind in kinds if (name := owner + joint + kind) in self._entries]
        if len(names) != 1:
            raise ArgumentError(
                f"`{owner}` must have one of {', '.join(kinds)}, but has {len(names)}"
            )
        return names[0]

    def _check_scales(self, block: tuple[int, int] | None) -> None:
        for tensor, name in self._scales.items():
            weight, scale = self._entries[tensor], self._entries[name]
            if (zero := f"{tensor}_zero_point") in self._entries and self._mapped(
                zero
            ).float().any():
                raise ArgumentError(f"`{zero}` is not zero, and zero points are not applied")
            if block is None:
                _refuse_coarse(name, weight, scale)
                continue
            *experts, rows, columns = weight.shape
            shape = [*experts, cdiv(rows, block[0]), cdiv(columns, block[1])]
            if scale.shape != shape or scale.dtype not in _SCALE_DTYPES:
                if scale.shape != shape:
                    _refuse_coarse(name, weight, scale)
                raise ArgumentError(
                    f"`{name}` must be FP32, BF16 or E8M0 of shape {shape} for a weight of "
                    f"{weight.shape}, not {scale.dtype} of shape {scale.shape}"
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
        if f"{layer}.weight" not in self._scales:
            raise ArgumentError(f"{self._path} has no FP8 layer `{layer}`")
        used = {f"{layer}.weight", f"{layer}.bias", self._scales[f"{layer}.weight"]}
        # The names that begin with the layer's are neighbours, and "/" is the character after ".".
        first, last = (bisect.bisect_left(self._sorted, layer + mark) for mark in "./")
        warn_of_unused(self._path, [name for name in self._sorted[first:last] if name not in used])
        return self._linear(layer, device)

    def _linear(self, layer: str, device: Any) -> QuantizedLinear:
        scale = self.tensor(self._scales[f"{layer}.weight"], device)
        bias = self.tensor(f"{layer}.bias", device) if f"{layer}.bias" in self._entries else None
        weight = self.tensor(f"{layer}.weight", device)
        return QuantizedLinear(
            weight, scale, bias, block=self.block, power_of_two=self._power_of_two
        )
