"""TMA boxes, matrix descriptors and register fragments, as the PTX ISA defines them."""

import numpy as np
import pytest
from emulator_support import BF16, E4M3, E5M2, Map, aligned, run, wait

from gemmc._errors import EmulationError

TYPES = {"e4m3": E4M3, "e5m2": E5M2, "f16": np.float16, "bf16": BF16}
BARRIER = "%s+65536"
SHARED = 65544
SIGNAL = "mbarrier::complete_tx::bytes"


def loading(size, *copies):
    """Thread 0 makes the copies, and every thread waits for their `size` bytes."""
    return f"""@%first mbarrier.init.shared.b64 [{BARRIER}], 1; bar.sync 0;
    @%first mbarrier.arrive.expect_tx.shared.b64 _, [{BARRIER}], {size};
    {" ".join(f"@%first {copy}, [{BARRIER}];" for copy in copies)} {wait(BARRIER)}"""


def box_at(name, start):
    return f"[%{name}, {{{', '.join(map(str, start[::-1]))}}}]"


def tma_load(offset, name, start):
    opcode = f"cp.async.bulk.tensor.{len(start)}d.shared::cluster.global.{SIGNAL}"
    return f"{opcode} [%s+{offset}], {box_at(name, start)}"


def swizzled(box, swizzle):
    """Each 128-byte line's chunks of 16 bytes are exchanged by the low bits of the line's index."""
    chunks = box.ravel().view(np.uint8).reshape(-1, 16)
    index = np.arange(len(chunks))
    return chunks[index ^ (index // 8 % max(swizzle // 16, 1))].ravel().view(box.dtype)


BOXES = [
    ((52,), (16,), (40,), 0),
    ((20, 72), (16, 32), (10, 48), 128),
    ((20, 72), (16, 16), (-3, -4), 64),
    ((3, 5, 8), (2, 8, 8), (2, 1, 4), 32),
    ((3, 4, 5, 12), (2, 2, 3, 4), (0, 3, 3, 8), 0),
    ((2, 3, 2, 3, 32), (2, 2, 2, 2, 32), (1, 0, 1, 2, 0), 128),
]


def window(box, start):
    """A box's place in a tensor that is padded by a box on every side."""
    return tuple(slice(at + extent, at + 2 * extent) for extent, at in zip(box, start, strict=True))


@pytest.mark.parametrize(("shape", "box", "start", "swizzle"), BOXES)
def test_tma_loads_swizzle_and_fill_with_zeros(shape, box, start, swizzle):
    data = aligned(np.arange(1, np.prod(shape) + 1, dtype=np.int32).reshape(shape))
    out = aligned(np.full(np.prod(box), -1, np.int32))
    body = f"""{loading(out.nbytes, tma_load(0, "map", start))}
    @%first cp.async.bulk.global.shared::cta.bulk_group [%out], [%s], {out.nbytes};
    cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
    run(body, {"data": data, "out": out}, {"map": Map("data", box, swizzle)}, shared_memory=SHARED)
    padded = np.pad(data, [(extent, extent) for extent in box])
    np.testing.assert_array_equal(out, swizzled(padded[window(box, start)], swizzle))


@pytest.mark.parametrize("reduces", [False, True])
@pytest.mark.parametrize(("shape", "box", "start", "swizzle"), BOXES)
def test_tma_stores_unswizzle_and_clip(shape, box, start, swizzle, reduces):
    start = [abs(at) for at in start]
    tile = np.arange(1, np.prod(box) + 1, dtype=np.int32).reshape(box)
    out = aligned(np.full(shape, 7000, np.int32))
    copy = f"cp.async.bulk.shared::cluster.global.{SIGNAL} [%s], [%data], {tile.nbytes}"
    opcode = f"async.bulk.tensor.{len(box)}d.global.shared::cta"
    opcode = f"cp.reduce.{opcode}.add" if reduces else f"cp.{opcode}"
    body = f"""{loading(tile.nbytes, copy)}
    @%first {opcode}.tile.bulk_group {box_at("map", start)}, [%s];
    cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;"""
    tensors = {"data": aligned(swizzled(tile, swizzle)), "out": out}
    padded = np.pad(out, [(extent, extent) for extent in box])
    run(body, tensors, {"map": Map("out", box, swizzle)}, shared_memory=SHARED)
    padded[window(box, start)] = tile + 7000 * reduces
    np.testing.assert_array_equal(out, padded[tuple(slice(n, -n) for n in box)])


def test_tma_loads_clip_to_elements_but_stores_only_to_16_bytes():
    whole = aligned(np.ones((2, 8), np.int32))
    tensors, maps = {"out": whole[:, :6]}, {"map": Map("out", (2, 8))}
    load = loading(64, tma_load(0, "map", (0, 0)))
    copy = "ld.shared.u32 %r0, [%s+24]; @%first st.global.u32 [%out], %r0;"
    run(load + copy, tensors, maps, shared_memory=SHARED)
    assert whole[0, 0] == 0
    store = "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%map, {0, 0}], [%s];"
    with pytest.raises(EmulationError, match="write of byte 24, between the elements of `out`"):
        run(load + store, tensors, maps, shared_memory=SHARED)


def stage(name, matrix, offset, swizzle, transposed):
    """Brings a matrix of M or N by K to shared memory in panels as wide as the swizzle.

    Returns the array to pass, its map, the copies, and the instructions that make its descriptor.
    """
    stored = aligned(matrix.T if transposed else matrix)
    rows, width = len(stored), (swizzle or 16) // matrix.itemsize
    panel = rows * width * matrix.itemsize
    starts = range(0, stored.shape[1], width)
    copies = [tma_load(offset + i * panel, name, (0, at)) for i, at in enumerate(starts)]
    leading, stride = panel, 8 * (swizzle or 16)
    if transposed and not swizzle:
        leading, stride = stride, leading
    mode = {0: 0, 128: 1, 64: 2, 32: 3}[swizzle]
    bits = offset // 16 | leading // 16 << 16 | stride // 16 << 32 | mode << 62
    return stored, Map(name[0], (rows, width), swizzle), copies, bits, len(copies) * panel


@pytest.mark.parametrize(
    ("types", "n", "swizzle", "transposed", "a_in_registers"),
    [
        ("e4m3.e4m3", 256, 128, (), False),
        ("e5m2.e4m3", 112, 64, (), False),
        ("e4m3.e5m2", 24, 32, (), True),
        ("e5m2.e5m2", 8, 0, (), False),
        ("bf16.bf16", 40, 128, (), True),
        ("bf16.bf16", 192, 128, "ab", False),
        ("f16.f16", 96, 64, "b", True),
        ("f16.f16", 48, 32, "a", False),
        ("bf16.bf16", 16, 0, "ab", False),
    ],
)
def test_wgmma_multiplies_what_tma_loaded(types, n, swizzle, transposed, a_in_registers):
    random = np.random.default_rng(n)
    a_type, b_type = (TYPES[name] for name in types.split("."))
    k = 32 // np.dtype(a_type).itemsize
    a = random.integers(-4, 5, (64, k)).astype(a_type)
    b = random.integers(-4, 5, (n, k)).astype(b_type)
    a_stored, a_map, a_copies, a_bits, a_size = stage("amap", a, 0, swizzle, "a" in transposed)
    b_stored, b_map, b_copies, b_bits, b_size = stage("bmap", b, 8192, swizzle, "b" in transposed)
    flags = [] if k == 32 else ["b"] if a_in_registers else ["a", "b"]
    # %r0 and %r1 are the first row that the thread holds and its place among that row's four.
    body = f"""{loading(a_size + b_size, *a_copies, *b_copies)}
    bfe.u32 %r0, %t, 2, 3; shr.u32 %r1, %t, 5; mad.lo.u32 %r0, %r1, 16, %r0; and.b32 %r1, %t, 3;
    mad.wide.u32 %d0, %r0, 32, %a; mad.wide.u32 %d0, %r1, 4, %d0;
    ld.global.u32 %r4, [%d0]; ld.global.u32 %r5, [%d0+256];
    ld.global.u32 %r6, [%d0+16]; ld.global.u32 %r7, [%d0+272];
    shr.u32 %r2, %s, 4; cvt.u64.u32 %d1, %r2;
    add.u64 %d2, %d1, {a_bits:#x}; add.u64 %d3, %d1, {b_bits:#x};
    wgmma.fence.sync.aligned;
    wgmma.mma_async.sync.aligned.m64n{n}k{k}.f32.{types}
        {{{", ".join(f"%f{i}" for i in range(n // 2))}}},
        {"{%r4, %r5, %r6, %r7}" if a_in_registers else "%d2"}, %d3, 0, -1, 1
        {"".join(f", {int(name in transposed)}" for name in flags)};
    wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
    mad.wide.u32 %d0, %r0, {4 * n}, %out; mad.wide.u32 %d0, %r1, 8, %d0;"""
    for i in range(0, n // 2, 2):
        body += f"st.global.v2.b32 [%d0+{i // 4 * 32 + i % 4 * 16 * n}], {{%f{i}, %f{i + 1}}};"
    tensors = {"a": a_stored, "b": b_stored, "out": np.zeros((64, n), np.float32)}
    run(body, tensors, {"amap": a_map, "bmap": b_map}, threads=128, shared_memory=SHARED)
    np.testing.assert_array_equal(tensors["out"], -a.astype(np.float32) @ b.astype(np.float32).T)


@pytest.mark.parametrize("transposes", [False, True])
@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("opcode", ["ldmatrix", "stmatrix"])
def test_matrix_moves_give_each_lane_two_neighbours_of_a_row(opcode, count, transposes):
    data = aligned(np.arange(256, dtype=np.float16).reshape(4, 8, 8))
    out = aligned(np.zeros_like(data))
    mnemonic = f"{opcode}.sync.aligned.m8n8.x{count}{'.trans' * transposes}.shared.b16"
    fragments = f"{{{', '.join(f'%f{i}' for i in range(count))}}}"

    def each(text):
        return "".join(text.format(register=f"%f{i}", at=128 * i) for i in range(count))

    if opcode == "ldmatrix":
        move = each("st.shared.b32 [%r0+{at}], {register};") + f"{mnemonic} {fragments}, [%r1];"
    else:
        move = f"{mnemonic} [%r1], {fragments};" + each("ld.shared.b32 {register}, [%r0+{at}];")
    body = f"""mad.lo.u32 %r0, %t, 4, %s; mad.lo.u32 %r1, %t, 16, %s;
    mad.wide.u32 %d0, %t, 4, %data; mad.wide.u32 %d1, %t, 4, %out;
    {each("ld.global.b32 {register}, [%d0+{at}];")} {move}
    {each("st.global.b32 [%d1+{at}], {register};")}"""
    run(body, {"data": data, "out": out})
    np.testing.assert_array_equal(
        out[:count], (data.swapaxes(1, 2) if transposes else data)[:count]
    )
