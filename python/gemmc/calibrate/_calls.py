"""A kernel's call, described without its data."""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .._types import Argument
from ..jit._kernel import Kernel
from ..lang._dtypes import Annotation, f32
from ..lang._signature import stand_in
from ..lang._sizes import cdiv

Tensor = Annotation | Argument | int | None
Contents = Callable[[Mapping[str, Any], random.Random], Mapping[str, Sequence[int]]]


class Call(NamedTuple):
    kernel: Kernel
    arguments: Sequence[Tensor]
    constants: Mapping[str, Any] = {}
    contents: Contents | None = None
    """The first elements of each tensor of indices, given the constants that the compiler chose."""

    def described(self) -> list[Argument | int | None]:
        return [stand_in(x, "") if isinstance(x, Annotation) else x for x in self.arguments]


def by_columns(rows: int, columns: int) -> Argument:
    """Scales as `quantize` lays them out."""
    return stand_in(f32[rows, columns], "")._replace(strides=(1, cdiv(rows, 4) * 4))
