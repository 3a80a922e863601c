"""Removes or alters, one at a time, each wait, arrive, fence and count in a kernel's PTX.

The emulator must report every mutant, unless the test says why that one is harmless.
`bar.warp.sync` is left alone: the emulator does not look for races between the lanes of one warp.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import ml_dtypes
import numpy as np
from emulator_support import (
    ROOT,
    compile_cuda,
    compile_dense,
    launch_plan,
    launch_prefill,
    scaled_problem,
)

import gemmc as g
from gemmc import bf16, e4m3, f32
from gemmc._errors import EmulationError

SYNCHRONISATION = re.compile(
    r"""(?<![\w.$%])(?P<guard>@!?[%\w]+\s+)?
    (?P<opcode>(?:mbarrier|fence|membar|bar(?:rier)?(?=\.(?!warp))|griddepcontrol\.wait|wgmma\.(?:fence|commit|wait)
        |cp\.async\.(?:bulk\.)?(?:commit|wait|mbarrier))[\w.:]*)
    (?<!:)(?P<operands>(?:\s[^;\n]*)?);""",
    re.VERBOSE,
)


class Mutant(NamedTuple):
    site: re.Match
    change: str
    replacement: str

    @property
    def name(self):
        return f"{self.change} {self.site['opcode']}"

    def apply(self):
        return substitute(self.site, self.replacement)


def substitute(site, text):
    return site.string[: site.start()] + text + site.string[site.end() :]


def mutate(site) -> Iterator[Mutant]:
    guard, opcode = site["guard"] or "", site["opcode"]
    operands = [operand.strip() for operand in site["operands"].split(",")]

    def with_operand(index, value):
        changed = [*operands[:index], value, *operands[index + 1 :]]
        return f"{guard}{opcode} {', '.join(changed)};"

    def computing(index, operation, amount):
        compute = f".reg .b32 mutant; {operation} mutant, {operands[index]}, {amount};"
        return f"{{ {compute} {with_operand(index, 'mutant')} }}"

    if "try_wait" in opcode:
        yield Mutant(site, "remove", f"setp.eq.u32 {operands[0]}, 0, 0;")
        yield Mutant(site, "flip", computing(2, "xor.b32", 1))
    else:
        yield Mutant(site, "remove", "")
    if "wait_group" in opcode:
        yield Mutant(site, "weaken", with_operand(0, str(int(operands[0]) + 1)))
    if "mbarrier.arrive" in opcode:
        yield Mutant(site, "repeat", site[0] * 2)
    if "expect_tx" in opcode or opcode.startswith("mbarrier.init"):
        step = 16 if "expect_tx" in opcode else 1
        yield Mutant(site, "raise", computing(len(operands) - 1, "add.s32", step))
        yield Mutant(site, "lower", computing(len(operands) - 1, "sub.s32", step))


def report(run, ptx, seed):
    try:
        run(ptx, seed)
    except EmulationError as error:
        return str(error)
    return None


def find_survivors(ptx, run):
    """The mutants that run to the right result with no report."""
    assert report(run, ptx, 0) is None
    sites = list(SYNCHRONISATION.finditer(ptx))
    for kind in ("try_wait", "expect_tx", "mbarrier.arrive", "fence.proxy", "wgmma.wait_group"):
        assert any(kind in site["opcode"] for site in sites)
    survivors = []
    for seed, site in enumerate(sites):
        for mutant in mutate(site):
            text = report(run, mutant.apply(), seed)
            if text is None:
                trap = substitute(site, f"{site['guard'] or ''}trap;")
                assert report(run, trap, seed), f"the test's problem never reaches {site[0]}"
                survivors.append(mutant)
            else:
                assert not text.startswith(("invalid PTX", "unknown instruction")), text
    return survivors


# Each of these may survive at one place only.
HARMLESS_IN_DENSE = {
    "remove bar.sync": "the cluster barrier that follows also publishes the mbarriers",
    "remove griddepcontrol.wait": "consumers store only what came from producers that have waited",
}


def test_mutants_of_the_compiled_dense_kernel():
    # Three tiles for one pair of CTAs, with enough blocks of K for every copy of the main loop.
    bundle = compile_dense(768, 1536)
    tensors, expected = scaled_problem(256, 768, 1536)

    def run(text, seed):
        tensors["out"][...] = 0
        launch_plan(bundle.plan, text, tensors, sms=2, seed=seed)
        np.testing.assert_array_equal(tensors["out"], expected)

    names = [mutant.name for mutant in find_survivors(bundle.ptx, run)]
    assert set(names) <= set(HARMLESS_IN_DENSE)
    assert len(names) == len(set(names))


@g.kernel(schedule=g.Schedule(warpgroups=2, converter_warps=1, stages=3, rotate=False))
def chain(q: bf16[576, 32], codes: e4m3[96, 32], out: f32[576, 32]):
    for m in g.work(g.blocks(576, 64)):
        rows, acc = q[m, :], g.accumulator(m, 32)
        for n in g.steps(96, 32):
            kv = codes[n, :].to(bf16)
            acc += g.dot(g.dot(rows, kv.T).to(bf16), kv)
        out[m, :] = acc


# With how many places each may survive at.
EXPLAINED_IN_CHAIN = {
    # The consumers store only what came from the producer, which has waited.
    "remove griddepcontrol.wait": 2,
    # With no cluster, the barrier that follows publishes the mbarriers.
    "remove fence.mbarrier_init.release.cluster": 1,
    # The second consumer's wait for the keys, in each copy of its loop: the weights that it waits
    # for next were made from them.
    "remove mbarrier.try_wait.parity.shared::cta.b64": 2,
    # The converter's 32 lanes arrive in one instruction, so each slot would open early only in its
    # 32nd round.
    "lower mbarrier.init.shared.b64": 3,
}


def test_mutants_of_a_kernel_with_a_converter_and_two_consumers():
    rng = np.random.default_rng(0)
    q, codes = (rng.integers(-1, 2, (rows, 32)).astype(np.float32) for rows in (576, 96))
    tensors = {
        "q": q.astype(ml_dtypes.bfloat16),
        "codes": codes.astype(ml_dtypes.float8_e4m3fn),
        "out": np.zeros_like(q),
    }
    compiled = chain.compile(*tensors.values())
    assert "split_consumers = true" in compiled.explanation
    assert "converter_warps = 1" in compiled.explanation

    def run(text, seed):
        tensors["out"][...] = 0
        launch_plan(json.dumps(compiled.plan), text, tensors, sms=1, seed=seed)
        np.testing.assert_array_equal(tensors["out"], q @ codes.T @ codes)

    survivors = Counter(mutant.name for mutant in find_survivors(compiled.ptx, run))
    assert survivors <= Counter(EXPLAINED_IN_CHAIN)


def test_mutants_of_the_cuda_kernel():
    ptx = compile_cuda("prefill.cu")
    # Three tiles for one pair of CTAs, with enough blocks of K for every copy of the main loop.
    tensors, expected = scaled_problem(256, 768, 768)

    def run(text, seed):
        tensors["out"][...] = 0
        launch_prefill(text, tensors, sms=2, seed=seed)
        np.testing.assert_array_equal(tensors["out"], expected)

    survivors = find_survivors(ptx, run)
    # Before it exits, the producer waits for all four slots to be released. Consumers release them
    # in order, so the last of these waits implies the other three.
    source = (ROOT / "test/Emulator/Inputs/prefill.cu").read_text().splitlines()
    drain = next(i for i, line in enumerate(source, 1) if "the peer still signals these" in line)
    for mutant in survivors:
        assert mutant.name.startswith("remove mbarrier.try_wait")
        assert re.findall(r"\.loc\s+1 (\d+)", ptx[: mutant.site.start()])[-1] == str(drain)
    assert len(survivors) == 3
