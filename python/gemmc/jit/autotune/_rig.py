"""Checks and times candidates on copies of a call's tensors."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

from ... import runtime
from ...lang._dtypes import BY_NAME
from ...runtime import Argument
from . import _timing

Key = TypeVar("Key")

_ALIGNMENT = 256
# In every byte, this is a NaN of each floating type.
_POISON = 0xFF
_HEAT_ROUNDS = 3
# A replay longer than this reaches the power limit, and would slow the next contender.
_HEAVY_MICROSECONDS = 1000
_HEAVY_REST = 0.01
# Schedules sum in different orders, so results may differ by two steps of the output's type...
_RELATIVE = {"e4m3": 2**-2, "e5m2": 2**-1, "e8m0": 1.0, "bf16": 2**-6, "f16": 2**-6, "f32": 2**-6}
# ...and, where terms cancel, by this much of the tensor's root mean square.
_ABSOLUTE = 2**-5


def _reach(tensor: Argument) -> tuple[int, int]:
    """The bytes that a tensor has before its first element, and in all, gaps included."""
    if 0 in tensor.shape:
        return 0, 0
    size = BY_NAME[tensor.dtype].itemsize
    steps = [(n - 1) * s * size for n, s in zip(tensor.shape, tensor.strides, strict=True)]
    return -sum(step for step in steps if step < 0), sum(map(abs, steps)) + size


class Copy:
    """Memory of its own for a tensor, with the same strides and alignment."""

    def __init__(self, value: Any, tensor: Argument) -> None:
        before, length = _reach(tensor)
        dtype = BY_NAME[tensor.dtype]
        if not hasattr(value, "new_empty") and tensor.device == runtime.HOST:
            import numpy

            memory = (ctypes.c_uint8 * length).from_address(tensor.address - before)
            self._original = numpy.ctypeslib.as_array(memory)
            whole = numpy.empty(length + _ALIGNMENT, numpy.uint8)
            start = (tensor.address - before - whole.ctypes.data) % _ALIGNMENT
            strides = [stride * dtype.itemsize for stride in tensor.strides]
            element = runtime.numpy_dtype(dtype.name)
            self.value: Any = numpy.ndarray(tensor.shape, element, whole, start + before, strides)
        else:
            import torch

            value = value.detach() if hasattr(value, "new_empty") else torch.from_dlpack(value)
            self._original = value.as_strided((length // dtype.itemsize,), (1,)).view(torch.uint8)
            whole = value.new_empty(length + _ALIGNMENT, dtype=torch.uint8)
            start = (tensor.address - whole.data_ptr()) % _ALIGNMENT
            elements = whole[start : start + length].view(value.dtype)
            self.value = elements.as_strided(tensor.shape, tensor.strides)
        self._bytes: Any = whole[start : start + length]
        self.restore()

    def restore(self) -> None:
        self._bytes[:] = self._original

    def poison(self) -> None:
        self._bytes[:] = _POISON


def _widened(array: Any, exact: bool) -> Any:
    if hasattr(array, "new_empty"):
        import torch

        return array.to(torch.int64 if exact else torch.float32, copy=True)
    return array.astype("int64" if exact else "float32")


class Expected:
    """What a result of `dtype` must be close to, element by element."""

    def __init__(self, array: Any, dtype: str) -> None:
        self._exact = dtype not in _RELATIVE
        self._values = _widened(array, self._exact)
        if not self._exact:
            sizes = abs(self._values)
            sizes[~(sizes < math.inf)] = 0
            top = float(sizes.max()) if 0 not in sizes.shape else 0
            typical = top and top * math.sqrt(float(((sizes / top) ** 2).mean()))
            self._allowance = sizes * _RELATIVE[dtype] + typical * _ABSOLUTE

    def difference(self, array: Any) -> str | None:
        actual, expected = _widened(array, self._exact), self._values
        wrong = actual != expected
        if not self._exact and wrong.any():
            # Equal infinities are left out, as their difference is not a number.
            actual[~wrong] = 0
            wrong &= ~(abs(actual - expected) <= self._allowance)
            wrong &= (actual == actual) | (expected == expected)
        count = int(wrong.sum())
        return f"{count} of {math.prod(wrong.shape)} elements" if count else None


class Rig:
    """Runs kernels on sets of arguments, which rotate so that operands come from memory."""

    def __init__(
        self,
        sets: Sequence[Sequence[Any]],
        rotation: _timing.Rotation | None,
        num_sms: int | None,
    ) -> None:
        self._calls = [runtime.bind(*values) for values in sets]
        self._rotation = rotation
        self._num_sms = num_sms

    def launch(self, kernel: runtime.Kernel, index: int = 0) -> None:
        kernel.launch(self._calls[index % len(self._calls)], self._num_sms)

    def check(self, kernel: runtime.Kernel, access: Mapping[str, str]) -> str | None:
        """Runs a kernel once, and says what is wrong with its result."""
        raise NotImplementedError

    def race(
        self, kernels: Mapping[Key, runtime.Kernel], *, best: float | None = None
    ) -> dict[Key, float]:
        """Microseconds a call, from a short heat or, given its `best` time, from a full race.

        The emulator has no clock, and gives no times.
        """
        if (plan := self._rotation) is None:
            return {}

        def graph(kernel: runtime.Kernel) -> Any:
            captured = _timing.capture(lambda index: self.launch(kernel, index), plan.calls)
            captured.replay()
            return captured

        graphs = {key: graph(kernel) for key, kernel in kernels.items()}
        if best is None:
            return _timing.race_graphs(graphs, plan.calls, 0, evict=plan.evict, rounds=_HEAT_ROUNDS)
        rest = _HEAVY_REST if best * plan.calls > _HEAVY_MICROSECONDS else plan.rest
        return _timing.race_graphs(graphs, plan.calls, rest, evict=plan.evict)


class CallRig(Rig):
    """A user's call. Its tensors are only read, and the first result is the one to agree with."""

    def __init__(
        self,
        names: Sequence[str],
        values: Sequence[Any],
        num_sms: int | None,
        judge: Callable[..., object] | None,
    ) -> None:
        described = dict(zip(names, runtime.bind(*values).arguments, strict=True))
        self._tensors = {name: x for name, x in described.items() if x.kind == "tensor"}
        self._given = dict(zip(names, values, strict=True))
        self._copies: dict[str, Copy] = {}
        self._judge = judge
        self._expected: dict[str, Expected] | None = None
        super().__init__([values], None, num_sms)

    def _copied(self, names: Collection[str]) -> dict[str, Copy]:
        return {name: Copy(self._given[name], self._tensors[name]) for name in names}

    def _values(self, copies: Mapping[str, Copy]) -> list[Any]:
        return [copies[n].value if n in copies else value for n, value in self._given.items()]

    def _protect(self, written: Collection[str]) -> None:
        """Makes the sets, in none of which the caller's memory is written."""
        self._copies |= self._copied([name for name in written if name not in self._copies])
        self._calls = [runtime.bind(*self._values(self._copies))]
        if all(tensor.device == runtime.HOST for tensor in self._tensors.values()):
            return
        size = max(1, sum(_reach(tensor)[1] for tensor in self._tensors.values()))
        self._rotation = _timing.plan_rotation(size, rows=0, products=0)
        # One set that is larger than the rotation pushes itself out of L2.
        for _ in range(self._rotation.sets - 1 if size < _timing.ROTATED_BYTES else 0):
            self._calls.append(runtime.bind(*self._values(self._copied(self._tensors))))

    def check(self, kernel: runtime.Kernel, access: Mapping[str, str]) -> str | None:
        written = [name for name, kind in access.items() if "write" in kind]
        if not self._copies or not self._copies.keys() >= set(written):
            self._protect(written)
        for name, copy in self._copies.items():
            if access.get(name) == "write" and self._judge is None:
                copy.poison()
            else:
                copy.restore()
        self.launch(kernel)
        if self._judge is not None:
            try:
                verdict = self._judge(*self._values(self._copies))
            except AssertionError as error:
                return f"`check` failed: {' '.join(str(error).split())}".removesuffix(": ")
            return None if verdict is None or verdict else "`check` returned false"
        if self._expected is None:
            self._expected = {
                name: Expected(self._copies[name].value, self._tensors[name].dtype)
                for name in written
            }
        if self._expected.keys() != set(written):
            return f"it writes {', '.join(written) or 'nothing'}, unlike the first candidate"
        for name, expected in self._expected.items():
            if count := expected.difference(self._copies[name].value):
                return f"`{name}` differs from the first candidate's in {count}"
        return None
