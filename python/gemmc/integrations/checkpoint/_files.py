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
from ...nn import QuantizedLinear, WeightLinear
from ..torch._weights import weight_of
from ._format import one_block, read_format, read_json
from ._schemes import Scheme, find_four_bit

_SCALE_NAMES = ("weight_scale_inv", "weight_scale", "scale")
# Files older than safetensors' E8M0 hold it as bytes.
_SCALE_DTYPES = ("F32", "BF16", "F16", "F8_E8M0", "U8")
_E8M0_DTYPES = ("F8_E8M0", "U8")
# What a checkpoint calls the weights of all experts, where it keeps them in two 3-D tensors.
STACKS = ("gate_up_proj", "down_proj")
_INDEX = "model.safetensors.index.json"


class _Entry(NamedTuple):
    dtype: str
    """safetensors' name for it, or the format of a 4-bit weight in capitals."""
    shape: list[int]

    @property
    def kind(self) -> str | None:
        """What a quantised weight is; None for any other tensor."""
        if self.dtype in ("MXFP4", "NVFP4", "INT4"):
            return self.dtype
        return "FP8" if self.dtype.startswith("F8_") and self.dtype not in _SCALE_DTYPES else None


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


def _coarse_unit(weight: _Entry, scale: _Entry) -> str | None:
    """What has one scale, if that does not change along K."""
    *stack, rows, _ = weight.shape
    own = scale.shape[len(stack) :]
    return "tensor" if math.prod(own) == 1 else "channel" if own in ([rows], [rows, 1]) else None


class Checkpoint:
    """A folder of safetensors, sharded or not, or one such file. Tensors are read on demand.

    `block` is for a checkpoint with no block size in a `config.json` beside it.

    Block FP8 becomes a `QuantizedLinear`. Its tensors are:

    - `LAYER.weight`, E4M3 or E5M2 of `[N, K]` with no padding.
    - `LAYER.weight_scale_inv`, `weight_scale` or `scale`, which multiplies the weight whatever its
      name. It is FP32, BF16, FP16, or E8M0 as itself or as bytes, and its shape rounds up. The
      block is `weight_block_size` or `block_structure` in `config.json`, or else `block`.

    The other formats become a `WeightLinear`. They are known by these tensors:

    - FP8 by channel or tensor: as above, with one scale for each row or for all, and no block size.
    - INT4: `weight_packed` in int32, `weight_scale`, `weight_shape`, and perhaps a packed
      `weight_zero_point`.
    - DeepSeek-V4's MXFP4: `weight` in bytes, and a scale in E8M0.
    - gpt-oss's MXFP4: the stacks of experts `gate_up_proj` and `down_proj`, each with `_blocks`,
      `_scales` and `_bias`.
    - compressed-tensors' MXFP4 and NVFP4: `weight_packed` in bytes, `weight_scale`, and for NVFP4
      `weight_global_scale`, which divides.

    An FP8 stack of experts, `gate_up_proj` or `down_proj`, has `_scale_inv` or `_scale` after its
    name for its scales.

    Refused are zero points for FP8, packed integers of another width, `weight_g_idx`, and quantised
    tensors that are neither a linear layer's weight nor a stack of experts.
    """

    def __init__(self, path: str | os.PathLike[str], *, block: Sequence[int] | None = None) -> None:
        self._path = Path(path).expanduser()
        self._entries: dict[str, _Entry] = {}
        self._files: dict[str, Any] = {}
        for shard in _shards(self._path):
            try:
                file = safetensors.safe_open(os.fspath(shard), framework="pt")
            except (OSError, safetensors.SafetensorError) as cause:
                raise ArgumentError(f"cannot read {shard}: {cause}") from None
            for name in file.keys():  # noqa: SIM118 (It is not a mapping.)
                if name in self._entries:
                    raise ArgumentError(f"`{name}` is in both {shard.name} and an earlier file")
                view = file.get_slice(name)
                self._entries[name] = _Entry(view.get_dtype(), list(view.get_shape()))
                self._files[name] = file
        self._sorted = sorted(self._entries)
        self._schemes = dict(find_four_bit({name: x.dtype for name, x in self._entries.items()}))
        """The weights that a `gemmc.Weight` describes. In `_entries`, each stands for its parts."""
        for name, scheme in self._schemes.items():
            if name in self._entries and name != scheme.names["values"]:
                raise ArgumentError(
                    f"{self._path} has both `{name}` and `{scheme.names['values']}`"
                )
            entry = _Entry(scheme.format.upper(), scheme.measure(self._mapped))
            for part in scheme.names.values():
                del self._entries[part]
            self._entries[name] = entry
        self.layers: tuple[str, ...] = tuple(
            name.removesuffix(".weight")
            for name, entry in sorted(self._entries.items())
            if name.endswith(".weight") and entry.kind and len(entry.shape) == 2
        )
        """The layers whose weight is a quantised matrix."""
        stacks = [
            name
            for name, entry in sorted(self._entries.items())
            if name.rpartition(".")[2] in STACKS and entry.kind and len(entry.shape) == 3
        ]
        if not self.layers and not stacks:
            for name, entry in self._entries.items():
                if entry.kind:
                    raise ArgumentError(
                        f"`{name}` is {entry.kind}, but is not the weight of a linear layer"
                    )
            raise ArgumentError(
                f"{self._path} has no weights in FP8 or 4 bits, and nothing is quantised unasked"
            )
        self._folder = self._path if self._path.is_dir() else self._path.parent
        config = self._folder / "config.json"
        self._form = form = read_format(config)
        owners: dict[str, tuple[str, str, Sequence[str]]]
        owners = {f"{layer}.weight": (layer, ".", _SCALE_NAMES) for layer in self.layers}
        owners |= {stack: (stack, "_", ("scale_inv", "scale")) for stack in stacks}
        self._scales = {
            name: self._scale_of(*owner)
            for name, owner in owners.items()
            if name not in self._schemes
        }
        """The name of each block-FP8 weight's scale."""
        self.block = one_block([*form.blocks, *([] if block is None else [block])], self._folder)
        """Of the FP8 weights; None if none of them is in blocks."""
        self._check_scales(self.block)
        for name, scale in list(self._scales.items()) if self.block is None else ():
            if _coarse_unit(self._entries[name], self._entries[scale]):
                self._schemes[name] = Scheme(
                    "fp8", owners[name][0], {"values": name, "scales": scale}
                )
                self._schemes[name].measure(self._mapped)
                del self._scales[name], self._entries[scale]
        if form.obstacle:
            raise ArgumentError(f"cannot load {config}: {form.obstacle}")
        if self._scales and self.block is None:
            raise ArgumentError(
                f"{config} gives no `weight_block_size` or `block_structure`; give the size "
                "yourself, with `Checkpoint(path, block=(128, 128))` in place of the path"
            )
        dtypes = {self._entries[name].dtype for name in self._scales.values()}
        self._power_of_two = form.power_of_two or (bool(dtypes) and dtypes <= {*_E8M0_DTYPES})
        """Whether the model expects its activations' scales to be powers of two."""

    def _options(self, scheme: Scheme) -> dict[str, Any]:
        """How a layer with such a weight treats its activations."""
        if scheme.format == "fp8" or (self._form.is_fp8 and scheme.format != "nvfp4"):
            return {"activations": "fp8", "power_of_two": self._power_of_two}
        return {"activations": "bf16", "power_of_two": False}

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
                continue
            *experts, rows, columns = weight.shape
            shape = [*experts, cdiv(rows, block[0]), cdiv(columns, block[1])]
            if scale.shape != shape or scale.dtype not in _SCALE_DTYPES:
                if scale.shape != shape and (unit := _coarse_unit(weight, scale)):
                    raise ArgumentError(
                        f"`{name}` has one scale for each {unit}, but the block size is {block}"
                    )
                raise ArgumentError(
                    f"`{name}` must be FP32, BF16 or E8M0 of shape {shape} for a weight of "
                    f"{weight.shape}, not {scale.dtype} of shape {scale.shape}"
                )

    def _mapped(self, name: str) -> torch.Tensor:
        """A view of the file, which is not aligned for TMA and changes with the file."""
        return self._files[name].get_tensor(name)

    def tensor(self, name: str, device: Any = "cuda") -> torch.Tensor:
        """Any tensor of the checkpoint, as it is stored."""
        if name not in self._files:
            raise ArgumentError(f"{self._path} has no tensor `{name}`")
        return self._mapped(name).to(checked_device(device), copy=True)

    def linear(self, layer: str, device: Any = "cuda") -> QuantizedLinear | WeightLinear:
        """One of `layers`, with its bias if it has one."""
        if (weight := f"{layer}.weight") in self._schemes:
            used = {f"{layer}.bias", *self._schemes[weight].names.values()}
        elif weight in self._scales:
            used = {f"{layer}.bias", weight, self._scales[weight]}
        else:
            raise ArgumentError(f"{self._path} has no FP8 layer `{layer}`, nor a 4-bit one")
        # The names that begin with the layer's are neighbours, and "/" is the character after ".".
        first, last = (bisect.bisect_left(self._sorted, layer + mark) for mark in "./")
        warn_of_unused(self._path, [name for name in self._sorted[first:last] if name not in used])
        return self._linear(layer, device)

    def _linear(self, layer: str, device: Any) -> QuantizedLinear | WeightLinear:
        bias = self.tensor(f"{layer}.bias", device) if f"{layer}.bias" in self._entries else None
        if scheme := self._schemes.get(f"{layer}.weight"):
            tensors = {
                role: scheme.laid_out(role, self.tensor(name, device))
                for role, name in scheme.names.items()
            }
            module = WeightLinear(weight_of(scheme.format, tensors), bias, **self._options(scheme))
            # Its state is then the checkpoint's own.
            module._hold(tensors, scheme.suffixes)
            return module
        assert self.block is not None
        scale = self.tensor(self._scales[f"{layer}.weight"], device)
        weight = self.tensor(f"{layer}.weight", device)
        return QuantizedLinear(
            weight, scale, bias, block=self.block, power_of_two=self._power_of_two
        )
