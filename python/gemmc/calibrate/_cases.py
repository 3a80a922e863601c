"""The sweep's cases. None is a probe, and the cost model was not fitted to any."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ._check import Case
from ._problems import Problem, dense, paged, product, row_norms


def _spell(value: Any) -> str:
    return "×".join(map(str, value)) if isinstance(value, tuple) else str(value)


def case(operand: str, make: Callable[..., Problem], *sizes: Any, **options: Any) -> Case:
    words = [
        name if value is True else f"{name}={_spell(value)}" for name, value in options.items()
    ]
    title = " ".join([make.__name__, *map(_spell, sizes), *words])
    return Case(operand, title, lambda where: make(where, *sizes, **options))


CASES = [
    # Tiles that the CTAs of a cluster share.
    case("b", dense, (4096, 7168, 2048), (128, 256), cluster=(2, 1)),
    case("b", dense, (1024, 5120, 5120), (128, 160), cluster=(2, 1)),
    case("a", dense, (3072, 3072, 3072), (128, 128), cluster=(1, 2)),
    case("a", dense, (1024, 6144, 4096), (256, 96), cluster=(1, 2)),
    case("b", dense, (384, 2560, 6144), (64, 128), cluster=(2, 1)),
    case("a", dense, (24, 6144, 3072), (24, 64), cluster=(1, 4)),
    case("b", product, (2048, 3072, 1536), (128, 192), "bf16", cluster=(4, 1)),
    case("a", product, (1536, 1536, 3072), (64, 96), "bf16", cluster=(1, 2)),
    case("a", product, (3072, 4096, 2560), (128, 256), "e4m3", cluster=(2, 2)),
    # Tiles of one CTA.
    case("b", dense, (1536, 5120, 2560), (128, 192)),
    case("a", dense, (4, 5120, 5120), (8, 64), split_k=3, ctas_per_sm=2),
    case("b", dense, (32, 12288, 1536), (32, 128)),
    case("a", product, (192, 3072, 3072), (64, 72), "bf16"),
    # Scales.
    case("a_scale", dense, (3072, 3072, 3072), (128, 192)),
    case("a_scale", dense, (96, 6144, 4096), (128, 48)),
    case("a_scale", dense, (1536, 5120, 5120), (128, 160), scales_by_row=True),
    case("a_scale", dense, (8, 8192, 3072), (8, 64), scales_by_row=True),
    case("b_scale", dense, (512, 3072, 4096), (64, 192)),
    case("b_scale", dense, (2048, 4096, 1408), (128, 256)),
    # Loads of the epilogue.
    case("bias", dense, (3072, 6144, 768), (128, 192), bias=True),
    case("bias", dense, (2048, 4096, 6144), (128, 256), bias=True, cluster=(2, 1)),
    case("bias", dense, (8, 8192, 1024), (8, 64), bias=True, ctas_per_sm=2),
    case("bias", dense, (256, 3072, 3072), (64, 96), bias=True),
    case("row_scale", product, (3072, 3072, 768), (128, 128), "e4m3", row_scale=True),
    case(
        "row_scale", product, (2048, 3072, 1536), (64, 192), "bf16", row_scale=True, gathered=True
    ),
    case("residual", product, (3072, 3072, 768), (128, 128), "bf16", residual=True),
    case("residual", product, (2048, 5120, 5120), (128, 160), "e4m3", residual=True),
    case("residual", product, (64, 8192, 2048), (64, 64), "e4m3", residual=True),
    # Rows that are not aligned to 16 bytes.
    case("a", dense, (768, 5120, 2560), (128, 256), align_a=4),
    case("a", dense, (256, 3072, 3072), (64, 96), align_a=8),
    case("a", dense, (512, 3072, 1536), (128, 96), align_a=1),
    case("b", dense, (32, 8192, 1536), (32, 64), align_b=4),
    case("a", product, (1536, 2048, 1536), (128, 192), "bf16", align_a=8),
    case("a", product, (512, 2048, 1024), (64, 128), "bf16", align_a=2),
    # Gathered rows.
    case("a", product, (3072, 1536, 2048), (128, 192), "e4m3", gathered=True),
    case("a", product, (768, 2560, 2560), (64, 256), "bf16", gathered=True),
    case("a", product, (16, 8192, 3072), (16, 64), "e4m3", gathered=True),
    # The paged indexer: sequences, tokens, context and page.
    case("k", paged, 528, 1, 1536, 256, ctas_per_sm=4),
    case("k", paged, 264, 2, 3072, 64, ctas_per_sm=2),
    case("k", paged, 264, 1, 3072, 8, ctas_per_sm=2),
    case("k", paged, 264, 2, 1536, 2, ctas_per_sm=2),
    case("k_scale", paged, 264, 4, 1536, 128, ctas_per_sm=2),
    case("k_scale", paged, 264, 2, 3072, 32, ctas_per_sm=2),
    case("k_scale", paged, 264, 1, 1536, 8, ctas_per_sm=2),
    case("q", paged, 792, 2, 1024, 64, ctas_per_sm=2),
    # No MMAs.
    case("x", row_norms, (4224, 7168), (8, 512)),
    case("x", row_norms, (33792, 1536), (64, 128)),
    case("x", row_norms, (8448, 2560), (16, 128)),
]
