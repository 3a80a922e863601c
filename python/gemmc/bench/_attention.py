"""The attention kernels of `examples/`, exactly as they stand there, so these need a checkout.

Each result is checked in its last sequence, and for prefill only in that sequence's last head.
"""

from __future__ import annotations

import functools
import importlib
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, cast

from ..jit._kernel import Kernel
from ..jit.autotune._timing import Call, Rotation
from ._work import BenchError, Contender, Shape, Workload

if TYPE_CHECKING:
    from torch import Tensor

    from ._data import Pool

# Every case's operands are larger than L2 or nearly so, and two sets push one another out.
_ROTATION = Rotation(sets=2, calls=4, rest=0.01, evict=False)
# The weights are rounded between the two dots, to BF16 or to E4M3.
_TOLERANCE, _FP8_TOLERANCE = 5e-3, 4e-2
_PAGE, _LATENT, _ROPE = 64, 512, 64


def _example(name: str) -> Kernel:
    folder = Path(__file__).resolve().parents[3] / "examples"
    if not (folder / f"{name}.py").exists():
        raise BenchError(f"this kind times examples/{name}.py, so it runs only in a checkout")
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    return cast(Kernel, getattr(importlib.import_module(name), name))


def _attend(q: Tensor, k: Tensor, v: Tensor, *, causal: bool = False) -> Tensor:
    scores = q.double() @ k.double().T / math.sqrt(q.shape[1])
    if causal:
        scores += scores.new_full(scores.shape, -math.inf).triu_(1)
    return scores.softmax(1) @ v.double()


def _normal(pool: Pool, name: str, *shape: int) -> list[Tensor]:
    sets = pool.normal(_ROTATION.sets, math.prod(shape[:-1]), shape[-1], name)
    return [x.view(shape) for x in sets]


def _outputs(pool: Pool, *shape: int) -> list[Tensor]:
    return [x.view(shape) for x in pool.outputs(_ROTATION.sets, math.prod(shape[:-1]), shape[-1])]


def _calls(kernel: Callable[..., None], *sets: Sequence[Tensor]) -> Mapping[str, Call]:
    return {"default": lambda index: kernel(*(each[index % len(each)] for each in sets))}


def _cudnn(q: list[Tensor], k: list[Tensor], v: list[Tensor], *, causal: bool) -> Contender:
    from torch.nn import attention, functional

    results: dict[int, Tensor] = {}

    def call(index: int) -> None:
        with attention.sdpa_kernel(attention.SDPBackend.CUDNN_ATTENTION):
            operands = (each[index % len(each)] for each in (q, k, v))
            results[index] = functional.scaled_dot_product_attention(*operands, is_causal=causal)

    @functools.cache
    def expected() -> Tensor:
        return _attend(*(each[0][-1, -1] for each in (q, k, v)), causal=causal)

    return Contender({"cuDNN, BF16": call}, expected, _TOLERANCE, lambda: results[0][-1, -1])


def _flash_mla(
    q: list[Tensor],
    cache: list[Tensor],
    expected: Callable[[], Tensor],
    *,
    table: Tensor | None = None,
    lengths: Tensor | None = None,
    chosen: Tensor | None = None,
) -> Contender:
    """FlashMLA plans its splits in its first call, so that is not timed."""
    results: dict[int, Tensor] = {}
    indices = None if chosen is None else chosen[:, None]

    @functools.cache
    def attend() -> Callable[..., tuple[Tensor, Tensor]]:
        import flash_mla

        plan, _ = flash_mla.get_mla_metadata()
        return functools.partial(flash_mla.flash_mla_with_kvcache, tile_scheduler_metadata=plan)

    def call(index: int) -> None:
        queries, pages = q[index % len(q)][:, None], cache[index % len(cache)][:, :, None]
        results[index], _ = attend()(
            queries, pages, table, lengths, _LATENT, is_fp8_kvcache=table is None, indices=indices
        )

    return Contender({"default": call}, expected, _TOLERANCE, lambda: results[0][-1, 0])


def _prefill(shape: Shape, pool: Pool, *, causal: bool) -> tuple[dict[str, Contender], Tensor]:
    (q, k, v), out = (_normal(pool, name, *shape) for name in "qkv"), _outputs(pool, *shape)
    peer = _cudnn(q, k, v, causal=causal)
    calls = _calls(functools.partial(_example("attention"), CAUSAL=causal), q, k, v, out)
    ours = Contender(calls, peer.expected, _TOLERANCE, lambda: out[0][-1, -1])
    return {"gemmc": ours, "torch": peer}, out[0]


def _prefill_fp8(shape: Shape, pool: Pool) -> tuple[dict[str, Contender], Tensor]:
    import torch

    batch, heads, tokens, _ = shape
    wide, out = [_normal(pool, name, *shape) for name in "qkv"], _outputs(pool, *shape)
    q, k, v = ([x.to(torch.float8_e4m3fn) for x in sets] for sets in wide)
    by_token, by_block = (
        [out[0].new_ones((batch, heads, rows, 1), dtype=torch.float32)]
        for rows in (tokens, -(-tokens // 128))
    )

    @functools.cache
    def expected() -> Tensor:
        return _attend(*(each[0][-1, -1] for each in (q, k, v)), causal=True)

    calls = _calls(_example("attention_fp8"), q, by_token, k, by_block, v, by_block, out)
    ours = Contender(calls, expected, _FP8_TOLERANCE, lambda: out[0][-1, -1])
    return {"gemmc": ours, "torch": _cudnn(*wide, causal=True)}, out[0]


def _decode(shape: Shape, pool: Pool) -> tuple[dict[str, Contender], Tensor]:
    import torch

    batch, heads, keys = shape
    pages = -(-keys // _PAGE)
    q = _normal(pool, "q", batch, heads, _LATENT + _ROPE)
    cache = _normal(pool, "k", batch * pages, _PAGE, _LATENT + _ROPE)
    out = _outputs(pool, batch, heads, _LATENT)
    table = torch.randperm(batch * pages, dtype=torch.int32, device=q[0].device).view(batch, pages)
    lengths = table.new_full((batch,), keys)

    def expected() -> Tensor:
        rows = cache[0][table[-1]].flatten(0, 1)[:keys]
        return _attend(q[0][-1], rows, rows[:, :_LATENT])

    calls = _calls(_example("mla_decode"), q, cache, [table], [lengths], out)
    ours = Contender(calls, expected, _TOLERANCE, lambda: out[0][-1])
    peer = _flash_mla(q, cache, expected, table=table, lengths=lengths)
    return {"gemmc": ours, "flashmla": peer}, out[0]


def _sparse(shape: Shape, pool: Pool) -> tuple[dict[str, Contender], Tensor]:
    import torch

    batch, heads, keys = shape
    cached = 2 * batch * -(-keys // _PAGE) * _PAGE
    q, rope = _normal(pool, "q", batch, heads, _LATENT + _ROPE), _normal(pool, "v", cached, _ROPE)
    latent = pool.activations(_ROTATION.sets, cached, _LATENT)
    scales = q[0].new_full((cached, _LATENT // 128), 2**-7, dtype=torch.float32)
    out = _outputs(pool, batch, heads, _LATENT)
    chosen = torch.randperm(cached, dtype=torch.int32, device=q[0].device)
    chosen = chosen[: batch * keys].view(batch, keys)

    def expected() -> Tensor:
        values = latent[0].view(torch.uint8)[chosen[-1]].view(latent[0].dtype).double() * 2**-7
        return _attend(q[0][-1], torch.cat([values, rope[0][chosen[-1]].double()], 1), values)

    calls = _calls(_example("mla_sparse"), q, latent, [scales], rope, [chosen], out)
    ours = Contender(calls, expected, _TOLERANCE, lambda: out[0][-1])
    # FlashMLA keeps each row's values, scales and rotary part side by side.
    rows = [
        torch.cat([part.view(torch.uint8) for part in (values, scales, rotary)], 1)
        for values, rotary in zip(latent, rope, strict=True)
    ]
    pages = [each.view(-1, _PAGE, each.shape[1]) for each in rows]
    return {"gemmc": ours, "flashmla": _flash_mla(q, pages, expected, chosen=chosen)}, out[0]


@dataclass(frozen=True)
class _Kind:
    DIMENSIONS: Sequence[str]
    SUITES: Mapping[str, Sequence[Shape]]
    contenders: Callable[[Shape, Pool], tuple[dict[str, Contender], Tensor]]

    def rows(self, shape: Shape) -> int:
        return shape[2]

    def workload(self, shape: Shape, names: Sequence[str], pool: Pool) -> Workload:
        contenders, output = self.contenders(shape, pool)
        wanted = {name: each for name, each in contenders.items() if name in names}
        return Workload(wanted, output, _ROTATION)


_PREFILL, _DECODE = ("B", "H", "S", "D"), ("B", "H", "KEYS")
_LENGTHS: list[Shape] = [(10, 16, 1536, 128), (4, 16, 4096, 128), (1, 16, 16384, 128)]
_SUITES = {"baseline": [*_LENGTHS, (4, 32, 4096, 64), (4, 8, 4096, 256)]}

FULL = _Kind(_PREFILL, _SUITES, functools.partial(_prefill, causal=False))
CAUSAL = _Kind(_PREFILL, _SUITES, functools.partial(_prefill, causal=True))
FP8 = _Kind(_PREFILL, {"baseline": _LENGTHS[1:2]}, _prefill_fp8)
MLA = _Kind(_DECODE, {"baseline": [(64, 128, 4096), (64, 16, 4096), (4, 128, 32768)]}, _decode)
SPARSE = _Kind(_DECODE, {"baseline": [(64, 128, 2048), (64, 64, 2048), (8, 128, 2048)]}, _sparse)
