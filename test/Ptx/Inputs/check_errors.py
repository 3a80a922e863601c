"""Bad input gets exit status 2 and an error that names the line and the cause."""

import subprocess
from pathlib import Path

HEADER = ".version 8.4\n.target sm_90a\n"


def lint(text):
    data = text if isinstance(text, bytes) else text.encode()
    return subprocess.run(["gemm-lint", "-"], input=data, capture_output=True)


def kernel(body):
    return HEADER + ".entry k() { .reg .b32 %r<2>;\n" + body + "\n}"


cases = [
    ("", ": error: there is no PTX in this input"),
    (bytes(range(256)), ": error: this is binary data"),
    ("#include <cuda.h>", ":1: error: found a preprocessor directive"),
    ("__global__ void k() {}", ":1: error: expected `.version`"),
    (HEADER + "/* never\nclosed", ":3: error: this comment is never closed"),
    (HEADER + '.file 1 "a.cu', ":3: error: this string is never closed"),
    (HEADER + ".global .b64 a[4294967296][4294967296];", ":3: error: the size of `a` is out of"),
    (HEADER + ".global .align 3 .b8 a;", ":3: error: an alignment must be a power of two"),
    (kernel("mov.b32 %r2, 0;"), ":4: error: `%r2` is not declared"),
    (kernel("{ A: } bra A;"), ":4: error: `A` is not declared"),
    (kernel("A: A:"), ":4: error: the label `A` is defined twice"),
    (kernel(".reg .b32 x, x;"), ":4: error: `x` is declared twice"),
    (kernel(".reg .b33 x;"), ":4: error: `.b33` is not a type"),
    (kernel("@p ret;"), ":4: error: `p` is not a declared predicate"),
    (kernel("mov.b32 %r0, 1\nret;"), ":5: error: expected `;`, found `ret`"),
    (kernel("mov.b32 %r0, 1 / 0;"), ":4: error: a constant expression divides by zero"),
    (kernel("mov.b32 %r0, 0x10000000000000000;"), "is not a number of at most 64 bits"),
    (kernel("mov.b32 %r0, \u22121;"), ":4: error: unexpected byte 0xE2"),
    (kernel("brx.idx %r0, %r1;"), ":4: error: `brx` takes an index"),
    (kernel("wgmma.mma_async %r0;"), "the wgmma on line 4 needs an accumulator in braces"),
    (kernel("{" * 100_000), ":4: error: blocks are nested more than 64 deep"),
    (kernel("mov.b32 %r0, " + "(" * 100_000), ":4: error: an operand is nested more than 64 deep"),
    (b" " * (2**26 + 1), ": error: the input is larger than the limit of 64 MiB"),
]
for text, message in cases:
    result = lint(text)
    assert result.returncode == 2 and message in result.stderr.decode(), (message, result.stderr)

whole = (Path(__file__).parents[2] / "Lint/Inputs/corpus/read_before_fence.ptx").read_text()
for length in range(whole.index(".entry"), whole.rindex("}"), 7):
    result = lint(whole[:length])
    assert result.returncode == 2, length
    assert b"truncated" in result.stderr, (length, result.stderr)

# 10 MB of optional MMAs on one accumulator is the worst case for the searches.
stage = """@%p bra L{0}; wgmma.fence.sync.aligned;
wgmma.mma_async.sync.aligned.m64n8k16.f16.f16.f16 {{%r0, %r1}}, %m, %m, 1, 1, 1, 0, 0;
wgmma.commit_group.sync.aligned; L{0}:
"""
body = "".join(stage.format(i) for i in range(60_000))
large = kernel(".reg .pred %p; .reg .b64 %m;" + body + "wgmma.wait_group.sync.aligned 0;")
assert len(large) > 10_000_000
assert lint(large).returncode == 0
