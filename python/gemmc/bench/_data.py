"""Random operands, quantised as a model's are, and the FP64 results to check against.

sets, rotation = dense_sets(Pool(), m, n, k)
error = relative_error(sets[0].out, dense_reference(sets[0]))
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from ..jit.autotune._timing import Rotation, plan_rotation

BLOCK = 128
_E4M3_MAX = 448
# In elements; enough for TMA and cuBLASLt with every element type.
_ALIGNMENT = 256
# Bounds the FP32 temporaries of quantising.
_CHUNK = 64 << 20


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return cdiv(a, b) * b


class Pool:
    """Hands out operands as slices of buffers that are filled once and grow on demand.

    Each method returns `count` disjoint tensors. A later call of the same method reuses their
    memory, so a pool serves one problem at a time.
    """

    def __init__(self, device: str = "cuda", seed: int = 0, *, filled: bool = True) -> None:
        """Unless it is `filled`, the operands are zeros, which take no time to make."""
        self._device, self._filled = device, filled
        self._random = torch.Generator(device).manual_seed(seed)
        self._buffers: dict[str, torch.Tensor] = {}

    def activations(self, count: int, rows: int, k: int) -> list[torch.Tensor]:
        """E4M3 [rows, k], distributed as normal values scaled by the maximum of each 128."""
        return self._matrices("activations", count, rows, k, lambda n: self._quantised(n, BLOCK))

    def weights(self, count: int, rows: int, k: int) -> list[torch.Tensor]:
        """E4M3 [rows, k], distributed as normal values scaled by the maximum of each 128×128."""
        return self._matrices("weights", count, rows, k, lambda n: self._quantised(n, BLOCK**2))

    def activation_scales(self, count: int, rows: int, k: int) -> list[torch.Tensor]:
        """FP32 [rows, ⌈k/128⌉], column-major with the pitch padded to 4."""
        blocks, pitch = cdiv(k, BLOCK), round_up(rows, 4)
        padded = self._matrices("activation scales", count, blocks, pitch, self._scales)
        return [scales.as_strided((rows, blocks), (1, pitch)) for scales in padded]

    def weight_scales(self, count: int, rows: int, k: int) -> list[torch.Tensor]:
        """FP32 [⌈rows/128⌉, ⌈k/128⌉], row-major."""
        shape = cdiv(rows, BLOCK), cdiv(k, BLOCK)
        return self._matrices("weight scales", count, *shape, self._scales)

    def row_scales(self, count: int, rows: int, operand: str) -> list[torch.Tensor]:
        """FP32 [rows, 1]. Each `operand` has memory of its own."""
        return self._matrices(f"row scales of {operand}", count, rows, 1, self._scales)

    def normal(self, count: int, rows: int, k: int, operand: str) -> list[torch.Tensor]:
        """BF16 [rows, k]. Each `operand` has memory of its own."""

        def draw(size: int) -> torch.Tensor:
            options = {"generator": self._random, "device": self._device}
            return torch.randn(size, dtype=torch.bfloat16, **options)

        return self._matrices(f"normal {operand}", count, rows, k, draw)

    def outputs(self, count: int, rows: int, columns: int) -> list[torch.Tensor]:
        """BF16 [rows, columns], not initialised."""

        def empty(size: int) -> torch.Tensor:
            return torch.empty(size, dtype=torch.bfloat16, device=self._device)

        return self._matrices("outputs", count, rows, columns, empty)

    def _matrices(
        self, name: str, count: int, rows: int, columns: int, make: Callable[[int], torch.Tensor]
    ) -> list[torch.Tensor]:
        step = round_up(rows * columns, _ALIGNMENT)
        if name not in self._buffers or len(self._buffers[name]) < count * step:
            size = count * step
            self._buffers[name] = make(size) if self._filled else make(1).new_zeros(size)
        return list(self._buffers[name].as_strided((count, rows, columns), (step, columns, 1)))

    def _quantised(self, size: int, block: int) -> torch.Tensor:
        values = torch.empty(round_up(size, block), dtype=torch.float8_e4m3fn, device=self._device)
        for chunk in values.split(_CHUNK):
            x = torch.randn(len(chunk) // block, block, generator=self._random, device=self._device)
            x *= _E4M3_MAX / x.abs().amax(1, keepdim=True)
            chunk.copy_(x.view(-1))
        return values

    def _scales(self, size: int) -> torch.Tensor:
        # The largest of a block of normal values lies in about this range.
        scales = torch.empty(size, device=self._device)
        return scales.uniform_(2 / _E4M3_MAX, 4.5 / _E4M3_MAX, generator=self._random)


class DenseSet(NamedTuple):
    a: torch.Tensor
    a_scale: torch.Tensor
    b: torch.Tensor
    b_scale: torch.Tensor
    out: torch.Tensor


def dense_sets(pool: Pool, m: int, n: int, k: int) -> tuple[list[DenseSet], Rotation]:
    """The operand sets to rotate through for an M × N × K product, and how to time it."""
    scale_bytes = 4 * (m + cdiv(n, BLOCK)) * cdiv(k, BLOCK)
    rotation = plan_rotation((m + n) * k + 2 * m * n + scale_bytes, rows=m, products=m * n * k)
    return dense_operands(pool, m, n, k, rotation.sets), rotation


def dense_operands(pool: Pool, m: int, n: int, k: int, count: int) -> list[DenseSet]:
    operands = zip(
        pool.activations(count, m, k),
        pool.activation_scales(count, m, k),
        pool.weights(count, n, k),
        pool.weight_scales(count, n, k),
        pool.outputs(count, m, n),
        strict=True,
    )
    return [DenseSet(*tensors) for tensors in operands]


def dequantised(values: torch.Tensor, scales: torch.Tensor, block_rows: int) -> torch.Tensor:
    """The FP64 matrix that `values` stand for, with a scale per `block_rows` × 128."""
    rows, k = values.shape
    spread = scales.repeat_interleave(block_rows, 0)[:rows].repeat_interleave(BLOCK, 1)[:, :k]
    return values.double().mul_(spread)


def dense_reference(operands: DenseSet) -> torch.Tensor:
    a = dequantised(operands.a, operands.a_scale, 1)
    return a @ dequantised(operands.b, operands.b_scale, BLOCK).T


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """‖actual − expected‖ ÷ ‖expected‖; NaN if any element is, so compare with `<=`."""
    return float((expected - actual).norm() / expected.norm())
