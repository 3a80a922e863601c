"""Hooks that move SGLang's layers onto gemmc as each one's weights finish loading."""

from . import _sglang_four_bit, _sglang_fp8


def register() -> None:
    _sglang_fp8.register()
    _sglang_four_bit.register()
