"""Safetensors checkpoints in FP8 or 4 bits, read as they are published. Nothing is requantised."""

try:
    from ..integrations.checkpoint._files import Checkpoint
except ModuleNotFoundError as cause:
    if cause.name not in ("safetensors", "torch"):
        raise
    raise ModuleNotFoundError(
        f"gemmc.checkpoint needs {cause.name}: pip install {cause.name}", name=cause.name
    ) from None
from ..integrations.checkpoint._pretrained import from_pretrained
from ..integrations.checkpoint._swap import swap_linears

__all__ = ["Checkpoint", "from_pretrained", "swap_linears"]
