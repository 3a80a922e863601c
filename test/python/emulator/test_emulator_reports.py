"""Each kernel here is correct, and each edit of it must be reported under every seed."""

import numpy as np
import pytest
from emulator_support import Map, aligned, launch, make_ptx, run, wait

from gemmc._errors import ArgumentError, EmulationError

SEEDS = range(12)
DATA = np.arange(1, 257, dtype=np.int32).reshape(8, 32)
CLUSTER_SYNC = "barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;"
# %r0 is the thread's word of shared memory, and %d0 and %d1 its words of `out` and `data`.
ADDRESSES = """mad.lo.u32 %r0, %t, 4, %s;
mad.wide.u32 %d0, %t, 4, %out; mad.wide.u32 %d1, %t, 4, %data;"""
TMA_LOAD = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"


class Case:
    """A kernel, the start of what it writes to `out`, and edits with the report each must get."""

    def __init__(self, body, expected, edits, **options):
        self.body, self.expected, self.edits, self.options = body, expected, edits, options

    def run(self, body, seed):
        tensors = {"data": aligned(DATA), "out": aligned(np.zeros_like(DATA))}
        maps = {"rows": Map("data", (1, 32)), "rows_out": Map("out", (1, 32))}
        run(ADDRESSES + body, tensors, maps, seed=seed, **self.options)
        return tensors["out"].ravel()


CASES = {}

CASES["exchange"] = Case(
    """st.shared.u32 [%r0], %t;
    bar.sync 0;
    xor.b32 %r1, %r0, 128; ld.shared.u32 %r2, [%r1];
    bar.sync 1, 64;
    st.shared.u32 [%r0], 0; st.global.u32 [%d0], %r2;""",
    np.arange(64) ^ 32,
    [
        ("bar.sync 0;", "", "race|uninitialised read"),
        ("bar.sync 1, 64;", "", "race: .* with nothing to order that after another warp"),
        ("bar.sync 1, 64;", "bar.arrive 1, 64;", "race: .* with nothing to order"),
        ("bar.sync 1, 64;", "bar.sync 1, 96;", "warps 0-1: waiting for barrier 1, .* 64 of 96"),
        ("bar.sync 1, 64;", "bar.sync 1, 48;", "barrier misuse: .* not a multiple of 32"),
        ("bar.sync 1, 64;", "@!%first bar.sync 1, 64;", "divergence: lanes 0x1 skip"),
        ("%r0, 128;", "%r0, 256;", "uninitialised read: shared address 0x5"),
        ("%r0, 128;", "%r0, 16384;", "out of bounds: 4 bytes at shared address 0x44"),
        ("%r0, 128;", "%r0, 2;", "misaligned access"),
        ("[%d0]", "[%d0+1024]", r"out of bounds: .* byte 1\d+, past the end of `out`"),
        ("[%d0]", "[%d1]", "of `data`, which is read-only"),
        ("bar.sync 0;", "spin: bra spin;", "deadlock: .* spin for ever"),
        ("bar.sync 0;", "trap;", "trap"),
    ],
    threads=64,
)

# Warp 1 refills one slot by TMA, which warp 0 reads with ordinary loads and then releases.
CASES["ring"] = Case(
    f"""@%first mbarrier.init.shared.b64 [%s+512], 1;
    @%first mbarrier.init.shared.b64 [%s+520], 32;
    bar.sync 0;
    mov.u32 %r1, 0; mov.u32 %r2, 0;
    @%warp0 bra consume;
    elect.sync _|%p1, -1; @!%p1 ret;
    produce:
    xor.b32 %r3, %r2, 1; {wait("%s+520", "%r3")}
    mbarrier.arrive.expect_tx.shared.b64 _, [%s+512], 128;
    {TMA_LOAD} [%s], [%rows, {{0, %r1}}], [%s+512];
    add.u32 %r1, %r1, 1; and.b32 %r2, %r1, 1; setp.lt.u32 %p0, %r1, 8; @%p0 bra produce;
    ret;
    consume:
    {wait("%s+512", "%r2")}
    ld.shared.u32 %r4, [%r0]; mbarrier.arrive.shared.b64 _, [%s+520];
    st.global.u32 [%d0], %r4; add.u64 %d0, %d0, 128;
    add.u32 %r1, %r1, 1; and.b32 %r2, %r1, 1; setp.lt.u32 %p0, %r1, 8; @%p0 bra consume;""",
    DATA.ravel(),
    [
        ("bar.sync 0;", "", "no mbarrier at|after its initialisation"),
        (wait("%s+512", "%r2"), "", "race|uninitialised read"),
        (wait("%s+520", "%r3"), "", "race|mbarrier misuse"),
        ("[%s+512], 128;", "[%s+512], 144;", "deadlock(?s:.*)0 of 1 arrivals and 16 bytes"),
        ("[%s+512], 128;", "[%s+512], 112;", "deadlock(?s:.*)and -16 bytes"),
        ("[%s+512], 128;", "[%s+512], 0;", "deadlock|race"),
        ("[%s+520], 32;", "[%s+520], 33;", "deadlock(?s:.*)lacks 1 of 33 arrivals"),
        ("mbarrier.arrive.shared.b64 _, [%s+520];", "", "deadlock(?s:.*)lacks 32 of 32"),
        (
            "ld.shared.u32 %r4, [%r0]; mbarrier.arrive.shared.b64 _, [%s+520];",
            "mbarrier.arrive.shared.b64 _, [%s+520]; ld.shared.u32 %r4, [%r0];",
            "race",
        ),
        ("{0, %r1}", "{1, %r1}", "misaligned access: the box starts at byte 4"),
        ("bytes [%s]", "bytes [%s+64]", "not a multiple of 128"),
        ("[%rows, {", "[%data, {", "not a tensor map"),
        ("bar.sync 0;", "@%first st.shared.u32 [%s+516], 0; bar.sync 0;", "was overwritten"),
    ],
    threads=64,
)

# Warp 1 signals twice, and in between learns that warp 0 has seen the first signal.
CASES["two phases"] = Case(
    f"""@%first mbarrier.init.shared.b64 [%s+512], 32; bar.sync 0;
    @%warp0 bra listen;
    mbarrier.arrive.shared.b64 _, [%s+512]; bar.sync 1; mbarrier.arrive.shared.b64 _, [%s+512];
    ret;
    listen: {wait("%s+512")} barrier.sync 1; {wait("%s+512", 1)} st.global.u32 [%d0], %t;""",
    np.arange(32),
    [
        (
            f"{wait('%s+512')} barrier.sync 1;",
            f"barrier.sync 1; {wait('%s+512')}",
            "would then miss its turn|deadlock",
        ),
        (
            f"{wait('%s+512')} barrier.sync 1;",
            "bar.arrive 1, 64;",
            "would also have let it pass before|would then miss its turn",
        ),
    ],
    threads=64,
)

STORE = """@%first cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%rows_out, {0, 0}], [%s];
    @%first cp.async.bulk.commit_group;
    @%first cp.async.bulk.wait_group.read 0;
    bar.sync 1;"""
STORE_EDITS = [
    ("fence.proxy.async;", "", "missing proxy fence"),
    ("fence.proxy.async;", "fence.proxy.async.global;", "missing proxy fence"),
    ("@%first cp.async.bulk.wait_group.read 0;", "", "may still read it|early exit"),
    ("wait_group.read 0", "wait_group.read 1", "may still read it|early exit"),
    ("@%first cp.async.bulk.wait", "@!%first cp.async.bulk.wait", "may still read it|early exit"),
    ("@%first cp.async.bulk.commit_group;", "", "may still read it|early exit"),
    ("{0, 0}", "{0, -1}", "negative coordinate"),
]
CASES["fence in the writer"] = Case(
    f"""@!%warp0 st.shared.u32 [%r0+-128], %t; fence.proxy.async; bar.sync 0;
    {STORE} st.shared.u32 [%r0], 0;""",
    np.arange(32, 64),
    STORE_EDITS,
    threads=64,
)
CASES["fence in the reader"] = Case(
    f"""@!%warp0 st.shared.u32 [%r0+-128], %t; bar.sync 0;
    @!%warp0 bra go; fence.proxy.async; go: {STORE}""",
    np.arange(32, 64),
    [*STORE_EDITS, ("@!%warp0 bra go", "@%warp0 bra go", "missing proxy fence")],
    threads=64,
)

CASES["cp.async groups"] = Case(
    """cp.async.ca.shared.global [%r0], [%d1], 4; cp.async.commit_group;
    selp.u32 %r1, 4, 0, %first;
    cp.async.ca.shared.global [%r0+128], [%d1+1020], 4, %r1; cp.async.commit_group;
    cp.async.wait_group 1; ld.shared.u32 %r2, [%r0]; st.global.u32 [%d0], %r2;
    cp.async.wait_all; ld.shared.u32 %r2, [%r0+128]; st.global.u32 [%d0+128], %r2;""",
    [*range(1, 33), 256, *[0] * 31],
    [
        ("wait_group 1", "wait_group 2", "race: .* is read while a copy or MMA may still write"),
        ("cp.async.wait_all;", "@%first cp.async.wait_all;", "race"),
        ("4, 0, %first", "4, 4, %first", "out of bounds: a global read of byte 1024, past the end"),
    ],
)

CASES["cp.async mbarrier"] = Case(
    f"""@%first mbarrier.init.shared.b64 [%s+512], 32; bar.sync 0;
    @%warp0 bra consume;
    cp.async.ca.shared.global [%r0], [%d1], 4;
    cp.async.mbarrier.arrive.noinc.shared.b64 [%s+512];
    ret;
    consume: {wait("%s+512")} ld.shared.u32 %r1, [%r0+128]; st.global.u32 [%d0], %r1;""",
    np.arange(33, 65),
    [
        (".noinc", "", "deadlock"),
        ("cp.async.mbarrier.arrive.noinc.shared.b64", "mbarrier.arrive.shared.b64 _,", "race"),
    ],
    threads=64,
)

# CTA 1 sends its words to CTA 0 and exits with the stores outstanding.
CASES["st.async"] = Case(
    f"""@%first mbarrier.init.shared.b64 [%s+512], 1;
    fence.mbarrier_init.release.cluster;
    barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;
    @%cta0 bra receive;
    mapa.shared::cluster.u32 %r1, %r0, 0; mapa.shared::cluster.u32 %r2, %s, 0;
    st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%r1], %t, [%r2+512];
    ret;
    receive: @%first mbarrier.arrive.expect_tx.shared.b64 _, [%s+512], 128;
    {wait("%s+512")} ld.shared.u32 %r3, [%r0]; st.global.u32 [%d0], %r3;""",
    np.arange(32),
    [
        ("fence.mbarrier_init.release.cluster;", "", "after its initialisation"),
        ("barrier.cluster.arrive.relaxed.aligned;", "", "deadlock: .* without having arrived"),
        ("receive:", "receive: ret;", "early exit"),
        ("%r0, 0;", "%r0, 2;", "lies in no CTA of the cluster"),
        ("%s, 0;", "%s, 1;", "in different CTAs"),
    ],
    grid=2,
    cluster=2,
)

# CTA 1 copies to CTA 0, whose remote arrive at the default scope then lets it exit.
CASES["copy to a peer"] = Case(
    f"""@%first mbarrier.init.shared.b64 [%s+512], 1; {CLUSTER_SYNC}
    xor.b32 %r1, %c, 1; mapa.shared::cluster.u32 %r2, %s, %r1;
    @%cta0 bra receive;
    st.shared.u32 [%r0], %t; fence.proxy.async; bar.warp.sync -1;
    @%first cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes
        [%r2], [%s], 128, [%r2+512];
    {wait("%s+512", "0x0")} ret;
    receive: @%first mbarrier.arrive.expect_tx.shared.b64 _, [%s+512], 128;
    {wait("%s+512")} ld.shared.u32 %r3, [%r0]; st.global.u32 [%d0], %r3;
    @%first mbarrier.arrive.shared::cluster.b64 _, [%r2+512];""",
    np.arange(32),
    [
        (wait("%s+512", "0x0"), "", "early exit"),
        ("fence.proxy.async;", "", "missing proxy fence"),
        ("arrive.shared::cluster.b64", "arrive.shared::cta.b64", "belongs to the CTA of rank 1"),
    ],
    grid=2,
    cluster=2,
)

CASES["remote arrive"] = Case(
    f"""@%first mbarrier.init.shared.b64 [%s+512], 32; {CLUSTER_SYNC}
    xor.b32 %r1, %c, 1; mapa.shared::cluster.u32 %r2, %s, %r1;
    mbarrier.arrive.shared::cluster.b64 _, [%r2+512]; st.global.u32 [%d0], %t;
    barrier.cluster.arrive.relaxed; barrier.cluster.wait;""",
    np.arange(32),
    [("barrier.cluster.arrive.relaxed; barrier.cluster.wait;", "", "early exit")],
    grid=2,
    cluster=2,
)

# Prefetches touch nothing, and warp 1 learns of the previous kernel's end from warp 0.
CASES["dependent launch"] = Case(
    """prefetch.tensormap [%rows]; prefetch.global.L2 [%d0+65536];
    cp.async.bulk.prefetch.tensor.2d.L2.global [%rows_out, {0, 0}];
    ld.global.nc.u32 %r1, [%d1];
    @%warp0 griddepcontrol.wait; bar.sync 0;
    ld.global.u32 %r2, [%d0]; add.u32 %r1, %r1, %r2; st.global.u32 [%d0], %r1;""",
    np.arange(1, 65),
    [
        ("bar.sync 0;", "", "early access: byte 128 of `out` is read before griddepcontrol.wait"),
        ("ld.global.nc.u32 %r1, [%d1]", "st.global.u32 [%d0], 0", "`out` is written before"),
        ("ld.global.u32", "ld.global.nc.u32", "`out` is read through ld.global.nc"),
    ],
    threads=64,
    dependent_launch=True,
    constant=["data"],
)

# A copy of one byte with a prefetch size may come early, and may land on another's.
CASES["prefetch by cp.async"] = Case(
    """cp.async.ca.shared.global.L2::128B [%s], [%d0], 4, 1; cp.async.wait_all;
    griddepcontrol.wait; st.global.u32 [%d0], %t;""",
    np.arange(32),
    [
        ("4, 1;", "4, 4;", "early access"),
        ("[%d0], 4", "[%d0+65536], 4", "out of bounds"),
        ("cp.async.wait_all;", "st.shared.u32 [%s], 0;", "race"),
    ],
    dependent_launch=True,
)

MMA = "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%f0, %f1, %f2, %f3}, {%r4, %r4, %r4, %r4}"
# A and B are all ones, and the accumulator starts uninitialised.
CASES["mma"] = Case(
    f"""mov.b32 %r4, 0x3c003c00; st.shared.u32 [%r0], %r4; fence.proxy.async; bar.sync 0;
    shr.u32 %r1, %s, 4; or.b32 %r1, %r1, 0x80000; cvt.u64.u32 %d2, %r1;
    wgmma.fence.sync.aligned; {MMA}, %d2, 0, 1, 1, 0;
    wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0x0;
    add.f32 %f0, %f0, 1.0; wgmma.fence.sync.aligned ; {MMA}, %d2, 1, 1, 1, 0;
    wgmma.commit_group.sync.aligned ; mov.b32 %f4, %f0; /* flight */
    wgmma.wait_group.sync.aligned 0;
    cvt.rzi.s32.f32 %r2, %f4; st.global.u32 [%d0], %r2; st.shared.u32 [%r0], 0;""",
    [33] * 128,
    [
        ("wgmma.wait_group.sync.aligned 0x0;", "", "register in flight: %f0 is written"),
        (
            "aligned 0;",
            "aligned 1;",
            "register in flight: %f4 is read while an MMA may still write",
        ),
        ("wgmma.commit_group.sync.aligned ;", "", "register in flight: %f4 is read"),
        ("/* flight */", "mov.b32 %r4, 0;", "%r4 is written while an MMA may still read it"),
        ("/* flight */", "st.shared.u32 [%r0], 0;", "while a copy or MMA may still read it"),
        ("wgmma.fence.sync.aligned;", "", "missing wgmma.fence: .* since the kernel began"),
        ("wgmma.fence.sync.aligned ;", "", "missing wgmma.fence: an MMA uses %f0"),
        ("fence.proxy.async;", "", "missing proxy fence"),
        ("bar.sync 0;", "bar.sync 0; @%warp0 ret;", "deadlock(?s:.*)the rest of the warpgroup"),
        ("bar.sync 0;", "bar.sync 0; @%first ret;", "divergence: .* needs all 32 lanes"),
        ("%r1, 0x80000;", "%r1, 0x80000; @%warp0 add.u32 %r1, %r1, 1;", "different descriptors"),
    ],
    threads=128,
)

CASES["setmaxnreg"] = Case(
    """setp.lt.u32 %p0, %t, 128;
    @%p0 setmaxnreg.dec.sync.aligned.u32 24; @!%p0 setmaxnreg.inc.sync.aligned.u32 240;
    @%p0 st.global.u32 [%d0], %t;""",
    np.arange(128),
    [("u32 24;", "u32 40;", "deadlock(?s:.*)more registers a thread")],
    threads=384,
    directives=".maxntid 384 .minnctapersm 1",
)

# Every CTA waits for all the others, so they must all be resident.
CASES["global flag"] = Case(
    """@%first red.release.gpu.global.add.u32 [%out], 1;
    poll: ld.acquire.gpu.global.u32 %r1, [%out]; setp.lt.u32 %p0, %r1, 4; @%p0 bra poll;""",
    [4],
    [("%r1, 4;", "%r1, 5;", "deadlock(?s:.*)waiting for a change to byte 0 of `out`")],
    grid=4,
)

# Lanes that would rejoin must still make progress while the others wait for them.
CASES["divergent wait"] = Case(
    f"""@%first mbarrier.init.shared.b64 [%s+512], 31; bar.warp.sync -1;
    @!%first bra joined; {wait("%s+512")}
    joined: @!%first mbarrier.arrive.shared.b64 _, [%s+512];
    @%first bra other; bar.warp.sync -1; bra done; other: bar.warp.sync -1;
    done: st.global.u32 [%d0], %t;""",
    np.arange(32),
    [("joined:", "joined: bar.warp.sync -1;", "deadlock(?s:.*)waiting for lanes 0 of the same")],
)


# Each warp stores over the other's words, and then each lane over its neighbour's.
CASES["global overwrite"] = Case(
    """st.global.u32 [%d0], 7; bar.sync 0;
    xor.b32 %r1, %t, 32; mad.wide.u32 %d2, %r1, 4, %out; st.global.u32 [%d2], 8; bar.warp.sync -1;
    xor.b32 %r1, %t, 33; mad.wide.u32 %d2, %r1, 4, %out; st.global.u32 [%d2], %t;""",
    np.arange(64) ^ 33,
    [
        ("bar.sync 0;", "", r"race: byte \d+ of `out` is stored with two values"),
        ("bar.warp.sync -1;", "", r"race: byte \d+ of `out` is stored with two values"),
        ("%t, 33;", "%t, %t;", "race: byte 0 of `out` is stored with two values"),
    ],
    threads=64,
)

CASES["equal stores of two CTAs"] = Case(
    "ld.global.u32 %r1, [%d1]; st.global.u32 [%d0], %r1;",
    DATA[0],
    [
        ("[%d0], %r1;", "[%d0], %c;", r"stored with two values(.|\n)* the other store: .* CTA"),
        ("[%d1]", "[%d0]", r"updated in place twice(.|\n)* the load: "),
        # The second store is ordered after its own CTA's first, but not after the other's.
        ("[%d0], %r1;", "[%d0], %r1; @%cta0 st.global.u32 [%d0], 0;", "stored with two values"),
    ],
    grid=2,
)

# A row is stored by threads, then by TMA, and then in part by threads again.
CASES["global overwrite by TMA"] = Case(
    """@!%warp0 st.global.u32 [%d0+-128], 99; fence.proxy.async.global;
    st.shared.u32 [%r0], %t; fence.proxy.async.shared::cta; bar.sync 0;
    @%first cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%rows_out, {0, 0}], [%s];
    @%first cp.async.bulk.commit_group; @%first cp.async.bulk.wait_group 0;
    bar.sync 1; @!%warp0 st.global.u32 [%out], 5;""",
    [5, *range(1, 32)],
    [
        ("fence.proxy.async.global;", "", "missing proxy fence: byte 0 of `out`"),
        ("wait_group 0", "wait_group.read 0", "race: byte 0 of `out`"),
        ("bar.sync 1;", "", "race: byte 0 of `out`"),
    ],
    threads=64,
)


@pytest.mark.parametrize("name", CASES)
def test_a_correct_kernel_runs_under_every_seed(name):
    case = CASES[name]
    for seed in SEEDS:
        np.testing.assert_array_equal(
            case.run(case.body, seed)[: len(case.expected)], case.expected
        )


@pytest.mark.parametrize(
    ("name", "old", "new", "report"),
    [
        pytest.param(name, *edit, id=f"{name}-{index}")
        for name, case in CASES.items()
        for index, edit in enumerate(case.edits)
    ],
)
def test_a_mistake_is_reported_under_every_seed(name, old, new, report):
    case = CASES[name]
    assert case.body.count(old) == 1
    for seed in [0] if "spin" in new else SEEDS:
        with pytest.raises(EmulationError, match=report):
            case.run(case.body.replace(old, new), seed)


def test_a_report_names_both_sides_by_ptx_line_and_source_line():
    body = """.loc 1 7 3
    cp.async.ca.shared.global [%s], [%out], 4;
    .loc 1 9 5
    ld.shared.u32 %r0, [%s];"""
    with pytest.raises(EmulationError) as report:
        run(body, threads=1)
    assert str(report.value).splitlines()[-2:] == [
        "  at PTX line 17 (ld.shared.u32), from kernel.py:9:5, in warp 0 of CTA 0",
        "  the write: PTX line 15 (cp.async.ca.shared.global), from kernel.py:7:3, "
        "in warp 0 of CTA 0",
    ]


def test_the_seed_decides_the_order():
    def order(seed):
        out = np.zeros(9, np.int32)
        body = """elect.sync _|%p0, -1; @!%p0 ret;
        atom.global.add.u32 %r0, [%out], 1; mad.wide.u32 %d0, %r0, 4, %out;
        mad.lo.u32 %r1, %c, 128, %t; st.global.u32 [%d0+4], %r1;"""
        run(body, {"out": out}, threads=128, grid=2, seed=seed)
        assert sorted(out[1:]) == list(range(0, 256, 32))
        return tuple(out)

    assert order(5) == order(5)
    assert len({order(seed) for seed in SEEDS}) > len(SEEDS) // 2


@pytest.mark.parametrize("view", [np.s_[1:3, 2:5], np.s_[::2, ::3], np.s_[3, :]])
def test_only_the_elements_of_a_view_may_be_written(view):
    whole = np.zeros((4, 8), np.int32)
    out = whole[view]
    for index in range(whole.size):
        offset = whole.ctypes.data + 4 * index - out.ctypes.data
        try:
            run(f"st.global.u32 [%out+{offset}], 1;", {"out": out})
        except EmulationError as error:
            assert "out of bounds" in str(error)
    assert out.all()
    assert whole.sum() == out.size


@pytest.mark.parametrize(
    ("body", "report"),
    [
        ("dp4a.u32.u32 %r0, %t, %t, %t;", r"unknown instruction: `dp4a.u32.u32`\n  at PTX line 14"),
        ("add.cc.u32 %r0, %t, %t;", "`add.cc.u32`: the emulator does not model .cc"),
        ("add.u32 %r0, %t;", "too few operands"),
        ("mov.u32 %r0, %envreg3;", "does not model %envreg3"),
        ("add.u32 %r0, %t, (;", "invalid PTX(?s:.*)PTX line 14"),
    ],
)
def test_what_is_not_modelled_is_named(body, report):
    with pytest.raises(EmulationError, match=report):
        run(body)


@pytest.mark.parametrize(
    ("options", "report"),
    [
        ({"entry": "other"}, "no entry `other`"),
        ({"threads": 128}, "128 threads are not between 1 and 64"),
        ({"parameters": []}, "0 parameters, but the kernel takes 1"),
        ({"parameters": [7]}, "parameter 0 has 4 bytes, but the kernel takes 8"),
    ],
)
def test_a_launch_must_fit_its_entry(options, report):
    ptx = make_ptx("", ["out"], directives=".maxntid 64")
    with pytest.raises(EmulationError, match=report):
        launch(ptx, {"out": aligned(DATA)}, **{"parameters": ["out"]} | options)


@pytest.mark.parametrize(
    ("view", "box", "swizzle", "report"),
    [
        (np.s_[:, 1:], (1, 4), 0, "address"),
        (np.s_[:], (1, 3), 0, "12 bytes, which is not a multiple of 16"),
        (np.s_[:], (1, 32), 64, "more than the swizzle's 64"),
    ],
)
def test_a_tensor_map_that_the_driver_refuses_is_refused(view, box, swizzle, report):
    with pytest.raises((ArgumentError, EmulationError), match=report):
        run("", {"out": aligned(DATA)[view]}, {"map": Map("out", box, swizzle)})
