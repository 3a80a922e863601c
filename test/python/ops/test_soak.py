"""Mixed calls from four threads give no wrong bit, and memory does not grow."""

import contextlib
import ctypes
import gc
import itertools
import os
import random
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import library_calls
import numpy as np
import pytest
from dsl_support import BF16, Problem
from library_calls import Call

import gemmc as g
from gemmc import compiler

THREADS = 4
# Over 100,000 calls, leaking the smallest object in one call of ten would exceed this.
HOST_SLACK = 128 * 1024


def host_bytes():
    """What malloc has handed out, and at least 16 bytes for each of Python's small objects."""

    class Totals(ctypes.Structure):
        _fields_ = (("counts", ctypes.c_size_t * 10),)

    gc.collect()
    process = ctypes.CDLL(None)
    if sanitized := getattr(process, "__sanitizer_get_current_allocated_bytes", None):
        sanitized.restype = ctypes.c_size_t
        return sanitized()
    process.mallinfo2.restype = Totals
    counts = process.mallinfo2().counts
    mapped, in_heaps = counts[4], counts[7]
    return mapped + in_heaps + 16 * sys.getallocatedblocks()


class Emulator:
    def worker(self):
        return g.emulate(sms=8)

    def adopt(self, call):
        return call

    def counter(self):
        return np.zeros((), np.int64)

    def bits(self, array):
        return array.view(f"i{array.itemsize}")

    def device_bytes(self):
        return 0


class Gpu:
    def __init__(self):
        import torch

        self.torch = torch
        self.integers = {1: torch.int8, 2: torch.int16, 4: torch.int32}

    def worker(self):
        return self.torch.cuda.stream(self.torch.cuda.Stream())

    def adopt(self, call):
        return call.to("cuda")

    def counter(self):
        return self.torch.zeros((), dtype=self.torch.int64, device="cuda")

    def bits(self, tensor):
        return tensor.view(self.integers[tensor.itemsize])

    def device_bytes(self):
        """What the driver holds for this process, or for all if it does not tell them apart."""
        self.torch.cuda.synchronize()
        self.torch.cuda.empty_cache()
        query = [
            "nvidia-smi",
            "--query-compute-apps=pid,used_memory",
            "--format=csv,noheader,nounits",
        ]
        for row in subprocess.run(query, capture_output=True, text=True).stdout.splitlines():
            pid, mebibytes = row.split(", ")
            if pid == str(os.getpid()) and mebibytes.isdigit():
                return int(mebibytes) << 20
        free, total = self.torch.cuda.mem_get_info()
        return total - free


class Worker:
    """One thread's stream and data. A result is held to that of the same call made alone."""

    def __init__(self, place, calls, seed):
        self.place, self.context, self.random = place, contextlib.ExitStack(), random.Random(seed)
        self.thread, self.cases = ThreadPoolExecutor(1), {}
        self.thread.submit(self.context.enter_context, place.worker()).result()
        self.calls = calls

    def load(self):
        self.calls = {name: self.place.adopt(call) for name, call in self.calls.items()}
        for call in self.calls.values():
            call()

    def take_references(self):
        for name, call in self.calls.items():
            self.cases[name] = call, [self.place.bits(x) for x in call()], self.place.counter()
        # Reading a counter waits for the stream.
        assert not self.wrong()

    def run(self, count):
        cases = list(self.cases.values())
        for call, references, wrong in self.random.choices(cases, k=count):
            for result, reference in zip(map(self.place.bits, call()), references, strict=True):
                wrong += (result != reference).sum()
                # The next result may get this memory, and must not find its values there.
                result[...] = -1

    def wrong(self):
        return {name: int(case[2]) for name, case in self.cases.items() if case[2]}

    def close(self):
        self.context.close()


def soak(place, calls_for, count, warm_up):
    """The wrong elements of each call, and the bytes by which the host and the device grew."""
    workers = [Worker(place, calls_for(seed), seed) for seed in range(THREADS)]

    def together(method, *arguments):
        futures = [worker.thread.submit(method, worker, *arguments) for worker in workers]
        return [future.result() for future in futures]

    together(Worker.load)
    for worker in workers:
        worker.thread.submit(worker.take_references).result()
    together(Worker.run, warm_up // THREADS)
    device, host = place.device_bytes(), host_bytes()
    together(Worker.run, count // THREADS)
    device, host = place.device_bytes() - device, host_bytes() - host
    wrong = {name: n for found in together(Worker.wrong) for name, n in found.items()}
    together(Worker.close)
    print(
        f"{count} calls: wrong elements {wrong}; the host grew by {host} B, the GPU by {device} B"
    )
    return wrong, host, device


# Where the driver does not tell processes apart, any other would seem to be a leak.
@pytest.mark.alone
@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*is loaded the slow way")
def test_a_hundred_thousand_calls():
    wrong, host, device = soak(Gpu(), lambda seed: library_calls.calls(seed, True), 100_000, 4000)
    assert not wrong and host < HOST_SLACK and device <= 0


def test_a_few_calls_on_the_emulator():
    wrong, host, _ = soak(Emulator(), library_calls.calls, 200, 20)
    assert not wrong and host < HOST_SLACK


def test_the_soak_sees_one_wrong_bit_and_a_leak():
    problem, numbers, kept = Problem.draw(5, 64, 256), itertools.count(), []

    def faulty():
        out = g.ops.scaled_mm(*problem, out_dtype=BF16)
        out.view(np.int16)[4, 63] ^= next(numbers) == 30
        kept.append(bytes(8192))
        return out

    wrong, host, _ = soak(Emulator(), lambda seed: {"faulty": Call(faulty)}, 40, 4)
    assert wrong == {"faulty": 1} and host > HOST_SLACK


@pytest.mark.parametrize("name", ["scaled_mm", "grouped by offsets", "moe", "indexer_logits"])
def test_tiles_that_are_passed_over_keep_no_tensor_alive(name, monkeypatch):
    """An exception holds the frames of all its callers, and through them their tensors."""

    def compile_for(source, device):
        if "tile.dot" in source.replace("scaled_", "") and not refused:
            refused.append(source)
            # The compiler's own refusal, by way of a cap that nothing fits.
            device = device._replace(shared_memory=1024)
        return real(source, device)

    def run():
        call = library_calls.calls()[name]
        # A cap of its own makes this a first call.
        with g.emulate(sms=8), g.Target(max_shared_memory=200_000):
            call()
        return weakref.ref(call.arguments[0])

    refused, real = [], compiler.compile_for
    monkeypatch.setattr(compiler, "compile_for", compile_for)
    # A GPU fills up long before the collector runs.
    gc.disable()
    try:
        assert run()() is None and refused
    finally:
        gc.enable()
