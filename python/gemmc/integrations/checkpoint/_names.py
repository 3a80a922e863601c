"""Finds where a model keeps each tensor of a checkpoint."""

from __future__ import annotations

import re
import sys
from typing import Any, NamedTuple

import torch

# Where the result of `torch.compile` keeps the module that it was given.
_COMPILED = "_orig_mod"


class Place(NamedTuple):
    module: str
    """The deepest module that the model has on the way to the tensor."""
    rest: tuple[str, ...]
    """What is left of the tensor's name."""
    is_converted: bool
    """Whether transformers rearranges the tensor as it loads it."""

    @property
    def name(self) -> str:
        return ".".join(filter(None, (self.module, *self.rest)))


def is_pretrained(model: torch.nn.Module) -> bool:
    """Whether it is one of transformers' models, without importing that."""
    base = sys.modules.get("transformers.modeling_utils")
    return base is not None and isinstance(model, base.PreTrainedModel)


def _transforms(model: torch.nn.Module) -> tuple[list[Any], list[Any]]:
    """What transformers 5 does to a checkpoint: its renamings, and its other conversions."""
    if not is_pretrained(model):
        return [], []
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming
    except ModuleNotFoundError:
        return [], []
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    return renamings, [each for each in transforms if not isinstance(each, WeightRenaming)]


class Names:
    """A model's `modules`, under the names that they have without `torch.compile`."""

    def __init__(self, model: torch.nn.Module) -> None:
        # A compiled module comes after its wrapper, and so takes the name.
        self.modules: dict[str, Any] = {
            ".".join(part for part in name.split(".") if part != _COMPILED): module
            for name, module in model.named_modules(remove_duplicate=False)
        }
        self.root = self.modules[""]
        self._renamings, self._conversions = _transforms(self.root)

    def _renamed(self, name: str) -> str:
        if self._renamings:
            for renaming in self._renamings:
                name, _ = renaming.rename_source_key(name)
            return name
        # transformers 4 has only patterns, of which the first to match applies.
        for pattern, new in (
            getattr(self.root, "_checkpoint_conversion_mapping", None) or {}
        ).items():
            if re.search(pattern, name):
                return re.sub(pattern, new, name)
        return name

    def _split(self, name: str) -> tuple[str, tuple[str, ...]]:
        parts = name.split(".")
        depth = next(d for d in reversed(range(len(parts))) if ".".join(parts[:d]) in self.modules)
        return ".".join(parts[:depth]), tuple(parts[depth:])

    def place_of(self, name: str) -> Place:
        renamed = self._renamed(name)
        spellings = [renamed, name]
        results = (each.rename_source_key(renamed) for each in self._conversions)
        converted = next((target for target, pattern in results if pattern), None)
        if converted and (expert := re.search(r"\.\d+\.\w+\.weight$", renamed)):
            # Fusing may rename the module too.
            spellings.append(converted.rpartition(".")[0] + expert[0])
        # A model with no head lacks this prefix, and so does its checkpoint.
        if prefix := getattr(self.root, "base_model_prefix", ""):
            spellings += [
                other
                for each in spellings
                for other in (each.removeprefix(f"{prefix}."), f"{prefix}.{each}")
            ]
        splits = [self._split(each) for each in dict.fromkeys(spellings)]
        # One that stops at the root has found nothing, however little of it is left.
        module, rest = min(splits, key=lambda s: (not s[0] and len(s[1]) > 1, len(s[1])))
        return Place(module, rest, converted is not None)
