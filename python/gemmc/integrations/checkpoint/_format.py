"""Reads what `config.json` says of a checkpoint's quantisation, and refuses what is not understood.

A setting can change what a layer computes while every tensor keeps its name and shape, as a
Hadamard rotation of the activations does. So only the settings that are listed here are accepted.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..._errors import ArgumentError
from ...nn import _checked_block

_SECTIONS = ("quantization_config", "compression_config")
_NOT_WEIGHTS = ("input_activations", "output_activations", "kv_cache_scheme")

# Settings that may have any value. They say which layers are quantised and how they are stored,
# which the tensors show too; or how they were calibrated; or that other values are rounded too.
_HARMLESS = {
    *("modules_to_not_convert", "modules_to_convert", "ignored_layers", "ignore", "targets"),
    *("exclude", "exclude_modules", "weight_block_size", "fmt", "format", "expert_dtype"),
    *("store_dtype", "is_checkpoint_fp8_serialized", "use_mxfp8", "weight_per_tensor"),
    *("dequantize", "quantization_status", "global_compression_ratio", "version", "producer"),
    *("activation_scheme", "act_per_tensor", "kv_cache_quant_algo", *_NOT_WEIGHTS),
}
_CHOICES = {
    "quant_method": ("fp8", "mxfp8", "mxfp4", "compressed-tensors"),
    "scale_fmt": ("float", "ue8m0"),
}
# The same, for the `weights` of one of compressed-tensors' `config_groups`.
_HARMLESS_FOR_WEIGHTS = {
    *("num_bits", "type", "strategy", "block_structure", "group_size", "scale_dtype", "zp_dtype"),
    *("symmetric", "dynamic", "actorder", "observer", "observer_kwargs"),
}


class Format(NamedTuple):
    blocks: list[object]
    """Each block size that the config gives for weights, as it is written."""
    power_of_two: bool
    """Whether `scale_fmt` is "ue8m0"."""
    obstacle: str | None
    """The first setting that is not understood."""
    settings: object
    """Its `quantization_config`, if it has one."""

    @property
    def is_fp8(self) -> bool:
        """Whether the model's activations are FP8 throughout, even where weights have 4 bits."""
        return any(
            str(name).lower() == "fp8" for _, name in _find(self.settings, ("quant_method",))
        )


def read_json(path: Path) -> dict[str, object]:
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError) as cause:
        raise ArgumentError(f"cannot read {path}: {cause}") from None
    if not isinstance(document, dict):
        raise ArgumentError(f"{path} must hold a JSON object")
    return document


def _find(config: object, names: Collection[str], path: str = "") -> Iterator[tuple[str, object]]:
    """The path and value of each setting with one of these names, however deeply it is nested."""
    for key, value in config.items() if isinstance(config, dict) else ():
        if key in names and value is not None:
            yield path + key, value
        elif key not in _NOT_WEIGHTS:
            yield from _find(value, names, f"{path}{key}.")


def _is_unset(value: object) -> bool:
    """Writers spell out every setting that they know, with the unused ones empty."""
    return all(map(_is_unset, value.values())) if isinstance(value, dict) else not value


def _obstacles(settings: object, path: str, harmless: Collection[str]) -> Iterator[str]:
    if not isinstance(settings, dict):
        yield f"`{path}` must be a JSON object"
        return
    for key, value in settings.items():
        name = f"{path}.{key}"
        if key in harmless or _is_unset(value):
            continue
        elif key in _CHOICES:
            if str(value).lower() not in _CHOICES[key]:
                known = ", ".join(map(json.dumps, _CHOICES[key]))
                yield f"`{name}` is {json.dumps(value)}, and only {known} are understood"
        elif key == "config_groups" and isinstance(value, dict):
            for group, scheme in value.items():
                yield from _obstacles(scheme, f"{name}.{group}", _HARMLESS)
        elif key == "weights":
            yield from _obstacles(value, name, _HARMLESS_FOR_WEIGHTS)
        # Zeros that are stored like any other weight need nothing.
        elif not (key == "sparsity_config" and _is_stored_dense(value)):
            yield (
                f"`{name}` is not understood, and may change what the layers compute; if it does "
                "not, remove it"
            )


def _is_stored_dense(sparsity: object) -> bool:
    return isinstance(sparsity, dict) and sparsity.get("format") == "dense"


def read_format(path: Path) -> Format:
    """What the config at `path` says, which is nothing if there is no such file."""
    config = read_json(path) if path.exists() else {}
    obstacles = [
        f"`{name}` rotates weights or activations, and no rotation is applied"
        for name, value in _find(config, ("transform_config",))
        if not _is_unset(value)
    ]
    for name, section in _find(config, _SECTIONS):
        obstacles += _obstacles(section, name, _HARMLESS)
    return Format(
        [value for _, value in _find(config, ("weight_block_size", "block_structure"))],
        any(str(value).lower() == "ue8m0" for _, value in _find(config, ("scale_fmt",))),
        obstacles[0] if obstacles else None,
        next((section for _, section in _find(config, _SECTIONS)), None),
    )


def one_block(sizes: Sequence[object], folder: Path) -> tuple[int, int] | None:
    """The block size on which all of `sizes` agree, or None if there are none."""
    # Some configs spell it "128x128".
    pairs = [[*map(int, re.findall(r"\d+", x))] if isinstance(x, str) else x for x in sizes]
    try:
        blocks = sorted(set(map(_checked_block, pairs)))
    except ArgumentError as cause:
        raise ArgumentError(f"cannot use the block size of {folder}: {cause}") from None
    if len(blocks) > 1:
        raise ArgumentError(f"{folder} is given more than one block size: {blocks}")
    return blocks[0] if blocks else None
