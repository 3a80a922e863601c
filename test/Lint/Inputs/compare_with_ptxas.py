"""Compares gemm-lint with ptxas on seeded random pipelines: compare_with_ptxas.py COUNT."""

import itertools
import random
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

HEADER = """.version 8.4
.target sm_90a
.address_size 64
.entry kernel(.param .u64 memory, .param .u32 count) {
.reg .b32 %d<8>, %e<8>, %t<8>, %a<4>, %i<999>, %n; .reg .b64 %m, %da, %db; .reg .pred %p;
ld.param.u64 %m, [memory]; ld.param.u32 %n, [count]; ld.global.v2.b64 {%da, %db}, [%m];
mov.u32 %i0, %tid.x; mad.wide.u32 %m, %i0, 4096, %m;"""
FENCE, COMMIT = "wgmma.fence.sync.aligned;", "wgmma.commit_group.sync.aligned;"


def registers(name):
    return [f"%{name}{i}" for i in range(4 if name == "a" else 8)]


def load(name):
    return " ".join(f"ld.volatile.global.b32 {reg}, [%m];" for reg in registers(name))


def store(name):
    return " ".join(f"st.volatile.global.b32 [%m], {reg};" for reg in registers(name))


def update(name):
    return " ".join(f"mul.f32 {reg}, {reg}, %n;" for reg in registers(name))


def copy(target, source):
    pairs = zip(registers(target), registers(source), strict=True)
    return " ".join(f"mov.b32 {to}, {reg};" for to, reg in pairs)


def wait(groups):
    return f"wgmma.wait_group.sync.aligned {groups};"


def mma(name, scale, from_registers):
    a, transposes = ("{%a0, %a1, %a2, %a3}", "0") if from_registers else ("%da", "0, 0")
    return (
        f"wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16 {{{', '.join(registers(name))}}}, "
        f"{a}, %db, {scale}, 1, 1, {transposes}; add.s64 %db, %db, 2;"
    )


def stage(rng):
    name, other = rng.sample("de", 2)
    from_registers = rng.random() < 0.2
    mmas = [mma(name, scale, from_registers) for scale in rng.choice([[0], [1], [0, 1], [1, 1]])]
    endings = [[], [wait(0), store(name)], [wait(0), update(name)], [wait(1), store(other)]]
    if rng.random() < 0.1:
        # A compiler's own copies, where it keeps a loop's sums in other registers.
        return [wait(0), copy(name, "t"), FENCE, *mmas, COMMIT, copy("t", name)]
    return [FENCE, *mmas, COMMIT, *rng.choice([*endings, [wait(0), store(name), load(name)]])]


def sequence(rng, labels, depth):
    lines = []
    for _ in range(rng.randint(1, 3)):
        kind = rng.choice(["stage", "stage", "stage", "loop", "if"] if depth < 2 else ["stage"])
        k = next(labels)
        if kind == "stage":
            lines += stage(rng)
        elif kind == "loop":
            lines += [f'mov.u32 %i{k}, 0; L{k}: .pragma "nounroll";']
            lines += sequence(rng, labels, depth + 1)
            lines += [f"add.u32 %i{k}, %i{k}, 1; setp.lt.u32 %p, %i{k}, %n; @%p bra L{k};"]
        else:
            lines += [f"and.b32 %i{k}, %n, {1 << k % 31}; setp.eq.u32 %p, %i{k}, 0; @%p bra L{k};"]
            lines += [*sequence(rng, labels, depth + 1), f"L{k}:"]
    return lines


def program(rng):
    lines = [*sequence(rng, itertools.count(1), 0), wait(0)]
    place = rng.randrange(len(lines))
    if rng.random() < 0.5 and lines[place] in (FENCE, COMMIT, wait(0), wait(1)):
        del lines[place]
    elif rng.random() < 0.4:
        lines.insert(place, rng.choice([store("d"), update("d"), load("a"), "membar.gl;"]))
    return "\n".join([HEADER, *map(load, "deta"), *lines, *map(store, "det"), "}"])


def run(*command):
    """The codes in the output, and whether it says that the kernel is serialized."""
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode in (0, 1), result.stderr
    text = result.stdout + result.stderr
    return set(re.findall(r"C7\d{3}|\[[a-z-]+\]$", text, re.MULTILINE)), "serialize" in text


tally = Counter()
with tempfile.TemporaryDirectory() as directory:
    path = Path(directory) / "random.ptx"
    for seed in range(int(sys.argv[1])):
        path.write_text(program(random.Random(seed)))
        cubin = path.with_suffix(".cubin")
        theirs, is_serialized = run("ptxas", "-v", "-arch=sm_90a", path, "-o", cubin)
        ours, is_foreseen = run("gemm-lint", path)
        if theirs:
            tally.update(objected=1, found=bool(ours), same_code=bool(ours & theirs))
        else:
            tally.update(silent=1, predicted=any(code.startswith("C") for code in ours))
        tally.update(
            serialized=is_serialized,
            foreseen=is_serialized and is_foreseen,
            false_alarms=is_foreseen and not is_serialized,
        )
print(f"ptxas objects to {tally['objected']}; gemm-lint accuses {tally['found']} of them,", end=" ")
print(f"{tally['same_code']} with the same code")
print(f"ptxas is silent on {tally['silent']}; gemm-lint predicts a code for {tally['predicted']}")
print(f"ptxas serializes {tally['serialized']}; gemm-lint says so of {tally['foreseen']},", end=" ")
print(f"and of {tally['false_alarms']} others")
assert tally["foreseen"] >= 0.7 * tally["serialized"] > 0
assert tally["found"] >= 0.7 * tally["objected"] > 0
assert tally["predicted"] <= 0.1 * tally["silent"]
