"""Finds a checkpoint's 4-bit weights, and describes any weight that a `gemmc.Weight` will hold."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch

from ..._errors import ArgumentError
from ..torch._weights import weight_of

# compressed-tensors' names for the other tensors of a layer whose values are `weight_packed`.
_PACKED_PARTS = {
    "scales": "weight_scale",
    "zero_points": "weight_zero_point",
    "divisor": "weight_global_scale",
    "shape": "weight_shape",
}


class Scheme(NamedTuple):
    """How one weight is stored. Each of its tensors is named `owner`, a separator, and a suffix."""

    format: str
    owner: str
    names: dict[str, str]
    """By role: those that `weight_of` takes, and "shape" and "bias"."""

    @property
    def suffixes(self) -> dict[str, str]:
        return {role: name[len(self.owner) + 1 :] for role, name in self.names.items()}

    def laid_out(self, role: str, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor`, with room between rows of scales where TMA needs it, as for gpt-oss's 90."""
        unit = 16 // tensor.element_size()
        if role != "scales" or self.format == "fp8" or tensor.shape[-1] % unit == 0:
            return tensor
        *rows, count = tensor.shape
        return tensor.new_empty(*rows, count + -count % unit)[..., :count].copy_(tensor)

    def measure(self, read: Callable[[str], torch.Tensor]) -> list[int]:
        """Checks the tensors against one another, and gives the weight's shape."""
        tensors = {role: read(name) for role, name in self.names.items()}
        try:
            shape = list(weight_of(self.format, tensors).shape)
        except ArgumentError as cause:
            raise ArgumentError(f"cannot read `{self.owner}`: {cause}") from None
        if "shape" in tensors and tensors["shape"].tolist() != shape:
            raise ArgumentError(
                f"`{self.names['shape']}` is {tensors['shape'].tolist()}, but 4-bit values would "
                f"make it {shape}; no other width is read"
            )
        return shape


def find_four_bit(dtypes: Mapping[str, str]) -> Iterator[tuple[str, Scheme]]:
    """Each 4-bit weight, with the name that it would have in 16 bits. `dtypes` has every tensor."""

    def present(owner: str, joint: str, suffixes: Mapping[str, str]) -> dict[str, str]:
        return {r: name for r, s in suffixes.items() if (name := owner + joint + s) in dtypes}

    for name, dtype in sorted(dtypes.items()):
        layer, _, last = name.rpartition(".")
        if last == "weight_packed":
            names = {"values": name, **present(layer, ".", _PACKED_PARTS)}
            if f"{layer}.weight_g_idx" in dtypes:
                raise ArgumentError(f"`{layer}.weight_g_idx` reorders K, which is not applied")
            is_nv = dtypes.get(names.get("scales", "")) == "F8_E4M3"
            form = "int4" if dtype == "I32" else "nvfp4" if is_nv else "mxfp4"
            yield f"{layer}.weight", Scheme(form, layer, names)
        elif last in ("gate_up_proj_blocks", "down_proj_blocks"):
            # gpt-oss.
            stack = name.removesuffix("_blocks")
            names = present(stack, "_", {"values": "blocks", "scales": "scales", "bias": "bias"})
            yield stack, Scheme("mxfp4", stack, names)
        elif last == "weight" and dtype in ("I8", "U8"):
            # DeepSeek-V4. Bytes whose scales are not E8M0 are some other format.
            for kind in ("scale", "weight_scale_inv", "weight_scale"):
                if dtypes.get(scales := f"{layer}.{kind}") in ("F8_E8M0", "U8"):
                    yield name, Scheme("mxfp4", layer, {"values": name, "scales": scales})
