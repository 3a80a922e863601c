"""How every layer describes arguments, their dtypes and devices."""

from typing import Any, Literal, NamedTuple

# The launch plan's dtypes, with the name that PyTorch, NumPy and ml_dtypes share.
LIBRARY_NAMES = {
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "e8m0": "float8_e8m0fnu",
    "bf16": "bfloat16",
    "f16": "float16",
    "f32": "float32",
    "i8": "int8",
    "u8": "uint8",
    "i32": "int32",
    "i64": "int64",
}
PLAN_NAMES = {library: plan for plan, library in LIBRARY_NAMES.items()}

HOST = -1


class Argument(NamedTuple):
    kind: Literal["tensor", "int", "float", "none", "other"]
    dtype: str
    """The plan's name where there is one (i32 and f32 for numbers), else such as "float64".

    For the kind "other", it says what the value is and why it cannot be read."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements."""
    address: int
    device: int
    """A GPU's index, or HOST."""


class Rates(NamedTuple):
    """A GPU's peak rates, from its driver. A MIG instance reports its own part of the card."""

    clock_mhz: int
    memory_gbps: int
    """In 10^9 bytes a second."""
    l2_bytes: int


class Device(NamedTuple):
    """What to compile for."""

    ordinal: int
    name: str
    sms: int
    shared_memory: int
    """The most bytes that a CTA can have."""
    target: str
    """The value of gemm-opt's --target."""
    measurements: bytes | None = None
    """The contents of its --target-file."""
    rates: Rates | None = None
    """None unless this describes a GPU that is present."""

    @property
    def emulated(self) -> bool:
        return self.ordinal == HOST


def any_dtype_name(dtype: Any) -> str:
    """The plan's name for `dtype` if it has one, or else its library's."""
    name = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
    return PLAN_NAMES.get(name, name)


class ScratchTensor(NamedTuple):
    """An argument of a kernel's stages that no caller passes."""

    name: str
    itemsize: int
    shape: tuple[int | None, ...]
    """None for a dynamic size."""
    order: tuple[int, ...]
    """The dimensions, from that whose elements are neighbours. It is padded to 16 bytes."""
