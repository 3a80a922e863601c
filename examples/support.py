"""What the examples share: making data, running on NumPy arrays anywhere, and timing."""

import ctypes
import importlib.util

import ml_dtypes
import numpy as np

import gemmc

E4M3, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16


def quantised(rng, rows, depth, block_rows):
    """An E4M3 matrix, its scales for blocks of `block_rows` x 128, and what they stand for.

    Small integers and powers of two make every sum exact, in any order.
    """
    values = rng.integers(-2, 3, (rows, depth)).astype(E4M3)
    shape = (gemmc.cdiv(rows, block_rows), gemmc.cdiv(depth, 128))
    scales = np.exp2(rng.integers(-4, -1, shape)).astype(np.float32)
    spread = scales.repeat(block_rows, 0).repeat(128, 1)[:rows, :depth]
    return values, scales, values.astype(np.float64) * spread


def check(result, expected, tolerance=2**-7):
    """Compares element by element. The default allows for rounding to BF16."""
    np.testing.assert_allclose(result.astype(np.float64), expected, rtol=tolerance, atol=1e-4)
    print(f"all {result.size} elements agree with NumPy")


def compare(contenders):
    """Checks that functions which return PyTorch tensors agree with the first of them."""
    results = {name: call().float() for name, call in contenders.items()}
    first = next(iter(results.values()))
    for name, result in results.items():
        error = float((result - first).norm() / first.norm())
        # Loose, as a contender may round to FP8 where another does not.
        assert error < 0.1, f"{name} differs by {error:.1%}"


def race(make_contenders, calls=10, replays=5, **sizes):
    """Compares and times the functions that `make_contenders("cuda", **sizes)` returns by name."""
    if not gemmc.has_gpu() or importlib.util.find_spec("torch") is None:
        print("Timing needs a Hopper GPU and PyTorch.")
        return
    import torch

    contenders = make_contenders("cuda", **sizes)
    compare(contenders)  # This also compiles the kernels, which must not be timed.
    print(torch.cuda.get_device_name(), sizes)
    for name, call in contenders.items():
        # Replaying a graph keeps Python's time out of the measurement.
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for _ in range(calls):
                call()
        times = []
        for _ in range(replays):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) * 1000 / calls)
        print(f"{np.median(times):10.1f} us  {name}")


def check_overall(result, expected, tolerance):
    """Compares by the norm of the error, for a kernel that rounds between its dots."""
    error = np.linalg.norm(result.astype(np.float64) - expected) / np.linalg.norm(expected)
    assert error < tolerance, f"the relative error is {error:.1e}"
    print(f"all {result.size} elements agree with NumPy, to a relative error of {error:.1e}")


def attend(q, k, v, mask):
    """Attention in float64, over the keys that `mask` keeps."""
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    scores = np.where(mask, q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1]), -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def run(function, *arrays):
    """Calls `function` on the GPU if there is one, and else on the emulator."""
    if gemmc.has_gpu():
        return run_on_gpu(function, *arrays)
    print("There is no Hopper GPU here, so the emulator runs the kernel's PTX.")
    with gemmc.emulate():
        function(*arrays)


def run_on_gpu(function, *arrays):
    """Programs pass PyTorch tensors. The examples use the driver, so as to need only NumPy."""
    cuda = ctypes.CDLL("libcuda.so.1")

    def call(name, *arguments):
        if status := getattr(cuda, name)(*arguments):
            raise RuntimeError(f"{name} failed with CUDA error {status}")

    context = ctypes.c_void_p()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    copies = [(ctypes.c_void_p(), a.ctypes.data_as(ctypes.c_void_p), a) for a in arrays]
    for gpu, host, array in copies:
        call("cuMemAlloc_v2", ctypes.byref(gpu), ctypes.c_size_t(array.nbytes))
        call("cuMemcpyHtoD_v2", gpu, host, ctypes.c_size_t(array.nbytes))
    function(*(_GpuArray(gpu, array) for gpu, _, array in copies))
    for gpu, host, array in copies:
        call("cuMemcpyDtoH_v2", host, gpu, ctypes.c_size_t(array.nbytes))
        call("cuMemFree_v2", gpu)


class _GpuArray(ctypes.Structure):
    """A DLPack tensor on GPU 0, laid out as a compact NumPy array is."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("dtype", ctypes.c_uint8 * 4),
        ("sizes", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("offset_manager_deleter", ctypes.c_uint64 * 3),
    )

    def __init__(self, address, array):
        codes = {"int8": 0, "int32": 0, "uint8": 1, "float32": 2, "bfloat16": 4}
        codes |= {"float8_e4m3fn": 10, "float8_e8m0fnu": 14}
        counts = ctypes.c_int64 * array.ndim
        strides = counts(*(stride // array.itemsize for stride in array.strides))
        dtype = (codes[array.dtype.name], 8 * array.itemsize, 1, 0)
        super().__init__(address, (2, 0), array.ndim, dtype, counts(*array.shape), strides)

    def __dlpack_device__(self):
        return tuple(self.device)

    def __dlpack__(self, **options):
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
        new_capsule = signature(("PyCapsule_New", ctypes.pythonapi))
        return new_capsule(ctypes.addressof(self), b"dltensor", None)
