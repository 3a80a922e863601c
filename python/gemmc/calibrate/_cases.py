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
    case("b", dense, (3072, 6144, 2560), (128, 256), cluster=(2, 1)),
    case("b", dense, (768, 4608, 4608), (128, 144), cluster=(2, 1)),
    case("a", dense, (2560, 3584, 3584), (128, 128), cluster=(1, 2)),
    case("a", dense, (1280, 5376, 3072), (256, 96), cluster=(1, 2)),
    case("b", dense, (256, 3584, 5120), (64, 112), cluster=(2, 1)),
    case("a", dense, (32, 7168, 2560), (32, 64), cluster=(1, 4)),
    case("b", product, (2560, 2560, 2048), (128, 160), "bf16", cluster=(4, 1)),
    case("a", product, (1280, 1792, 2560), (64, 128), "bf16", cluster=(1, 2)),
    case("a", product, (2560, 5120, 2048), (128, 256), "e4m3", cluster=(2, 2)),
    # Tiles of one CTA.
    case("b", dense, (1280, 4608, 3584), (128, 192)),
    case("a", dense, (2, 3584, 6144), (8, 64), split_k=4, ctas_per_sm=2),
    case("b", dense, (24, 14336, 2048), (24, 128)),
    case("a", product, (128, 4608, 2560), (64, 80), "bf16"),
    # Scales.
    case("a_scale", dense, (2560, 3584, 2560), (128, 224)),
    case("a_scale", dense, (128, 7168, 3584), (128, 64)),
    case("a_scale", dense, (1280, 4608, 4608), (128, 192), scales_by_row=True),
    case("a_scale", dense, (24, 7168, 3584), (24, 64), scales_by_row=True),
    case("b_scale", dense, (384, 5120, 3584), (64, 256)),
    case("b_scale", dense, (2560, 3584, 1664), (128, 128)),
    # Loads of the epilogue.
    case("bias", dense, (2560, 7168, 640), (128, 256), bias=True),
    case("bias", dense, (2560, 3584, 5120), (128, 256), bias=True, cluster=(2, 1)),
    case("bias", dense, (16, 14336, 1536), (16, 64), bias=True, ctas_per_sm=2),
    case("bias", dense, (192, 3584, 2560), (64, 96), bias=True),
    case("row_scale", product, (2560, 3584, 896), (128, 192), "e4m3", row_scale=True),
    case(
        "row_scale", product, (2560, 2560, 1280), (64, 256), "bf16", row_scale=True, gathered=True
    ),
    case("residual", product, (2560, 3584, 896), (128, 128), "bf16", residual=True),
    case("residual", product, (2560, 4608, 3584), (128, 192), "e4m3", residual=True),
    case("residual", product, (128, 3584, 2560), (64, 64), "e4m3", residual=True),
    # Rows that are not aligned to 16 bytes.
    case("a", dense, (640, 4608, 2048), (128, 192), align_a=4),
    case("a", dense, (192, 3584, 2560), (64, 112), align_a=8),
    case("a", dense, (384, 3584, 1280), (128, 112), align_a=1),
    case("b", dense, (24, 7168, 1280), (24, 64), align_b=4),
    case("a", product, (1280, 2560, 1280), (128, 160), "bf16", align_a=8),
    case("a", product, (384, 2560, 896), (64, 128), "bf16", align_a=2),
    # Gathered rows.
    case("a", product, (2560, 1792, 2560), (128, 256), "e4m3", gathered=True),
    case("a", product, (640, 3072, 2048), (64, 192), "bf16", gathered=True),
    case("a", product, (24, 7168, 3584), (24, 64), "e4m3", gathered=True),
    # The paged indexer: sequences, tokens, context and page.
    case("k", paged, 396, 1, 2560, 128, ctas_per_sm=3),
    case("k", paged, 264, 2, 2560, 256, ctas_per_sm=2),
    case("k", paged, 264, 2, 2560, 16, ctas_per_sm=2),
    case("k", paged, 264, 1, 1280, 4, ctas_per_sm=2),
    case("k_scale", paged, 264, 4, 1280, 64, ctas_per_sm=2),
    case("k_scale", paged, 396, 1, 2560, 32, ctas_per_sm=3),
    case("k_scale", paged, 264, 2, 1280, 8, ctas_per_sm=2),
    case("q", paged, 528, 2, 1792, 128, ctas_per_sm=2),
    # No MMAs.
    case("x", row_norms, (6336, 5120), (8, 512)),
    case("x", row_norms, (16896, 3584), (32, 256)),
    case("x", row_norms, (16896, 1280), (16, 128)),
]
