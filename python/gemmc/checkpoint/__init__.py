"""Block-FP8 safetensors checkpoints, read as they are published. Nothing is requantised."""

try:
    from ._files import Checkpoint
except ModuleNotFoundError as cause:
    if cause.name not in ("safetensors", "torch"):
        raise
    raise ModuleNotFoundError(
        f"gemmc.checkpoint needs {cause.name}: pip install {cause.name}", name=cause.name
    ) from None
from ._pretrained import from_pretrained
from ._swap import swap_linears

__all__ = ["Checkpoint", "from_pretrained", "swap_linears"]
