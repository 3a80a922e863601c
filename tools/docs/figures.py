"""Makes the manual's tables of speed, and its chart, from docs/performance.json.

A page marks each table's place with `<!-- figures: NAME -->` and `<!-- end of figures -->`.
"""

from __future__ import annotations

import hashlib
import re
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from gemmc.bench._published import PARTS
from gemmc.bench._results import CaseResult, Results, load, ratio, shape_text
from gemmc.bench._work import LABELS, PEERS

ROOT = Path(__file__).parents[2]
DATA, CHART = ROOT / "docs/performance.json", ROOT / "docs/performance.svg"
PAGES = (ROOT / "README.md", ROOT / "docs/performance.md")

Ratios = Sequence[tuple[float, CaseResult]]


class Row(NamedTuple):
    title: str
    peer: str
    kind: str
    ours: str = "gemmc"
    suite: str = "baseline"
    rivals: Sequence[str] = PEERS

    def ratios(self, results: Results) -> Ratios:
        own = (c for c in results["cases"] if c["kind"] == self.kind and self.suite in c["suites"])
        return [(value, case) for case in own if (value := ratio(case, self.ours, self.rivals))]


FP8_PEERS = "DeepGEMM and cuBLASLt"
README_KERNEL = Row("The README's kernel", FP8_PEERS, "dense", "gemmc_open")
PRODUCTS = (
    README_KERNEL,
    Row("… on held-out shapes", FP8_PEERS, "dense", "gemmc_open", "held-out"),
    Row("… between other kernels", FP8_PEERS, "between", "gemmc_open"),
    Row("`scaled_mm`", FP8_PEERS, "dense"),
    Row("… with constant weights", FP8_PEERS, "dense", "gemmc_constant"),
    Row("… in BF16", "cuBLAS", "bf16"),
    Row("… with a scale for each channel", "cuBLASLt", "channel"),
    Row("… and `fast_accum`", "cuBLASLt, likewise", "channel_fast"),
    Row("MXFP4 weights, FP8 rows", "Humming", "mxfp4_fp8"),
    Row("MXFP4 weights, BF16 rows", "Humming", "mxfp4_bf16"),
    Row("INT4 weights, BF16 rows", "Humming", "int4"),
    Row("NVFP4 weights, BF16 rows", "gemmc in MXFP4", "nvfp4", rivals=["mxfp4"]),
    Row("An expert layer in MXFP4", "Humming", "mxfp4_moe"),
)
OTHERS = (
    Row("Grouped products, by `offsets`", "DeepGEMM", "offsets"),
    Row("Grouped products, by `group_ids`", "DeepGEMM", "contig"),
    Row("… through the drop-in", "DeepGEMM", "contig", "gemmc_drop_in"),
    Row("Grouped products, by `counts`", "DeepGEMM", "masked"),
    Row("… through the drop-in", "DeepGEMM", "masked", "gemmc_drop_in"),
    Row("An expert layer", "DeepGEMM, Triton", "moe"),
    Row("vLLM's expert layer, with the plugin", "The same with its Triton experts", "vllm_moe"),
    Row("An MLP block", "DeepGEMM, with Triton between", "mlp"),
    Row("Attention", "cuDNN", "attention"),
    Row("Causal attention", "cuDNN", "causal"),
    Row("Causal attention in FP8", "cuDNN in BF16", "attention_fp8"),
    Row("MLA decode", "FlashMLA", "mla"),
    Row("Sparse MLA decode", "FlashMLA", "mla_sparse"),
    Row("Weight gradients", "DeepGEMM", "wgrad"),
    Row("… through the drop-in", "DeepGEMM", "wgrad", "gemmc_drop_in"),
    Row("The indexer", "DeepGEMM", "mqa"),
    Row("… with its top 2048", "DeepGEMM, then gemmc's `top_k`", "mqa_top_k"),
    Row("The paged indexer", "DeepGEMM", "paged"),
    Row("… through the drop-in", "DeepGEMM", "paged", "gemmc_drop_in"),
    Row("`top_k`", "`torch.topk`", "top_k"),
    Row("`quantize`", "A copy of as many bytes", "quantize"),
    Row("32 × 32 scales", "Triton", "scales32"),
    Row("MXFP8", "cuBLAS in BF16", "mxfp8", rivals=["bf16"]),
    Row("INT8", "cuBLAS", "int8"),
    Row("TF32", "cuBLAS", "tf32"),
    Row("FP8 weights not contiguous along K", "A transposed copy", "dgrad", rivals=["transposed"]),
    Row("A product's argmin", "`torch.bmm`, then `min`", "argmin"),
)
BANDS = {"M ≤ 16": range(17), "17 to 1024": range(17, 1025), "Above 1024": range(1025, 2**31)}


def table(header: Sequence[str], rows: Sequence[Sequence[str]], words: int = 2) -> str:
    """The first `words` columns hold text, and the others numbers."""
    rule = ["---" if place < words else "--:" for place in range(len(header))]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))


def mean(ratios: Ratios, rows: range = range(2**31)) -> str:
    values = [value for value, case in ratios if case["rows"] in rows]
    return f"{statistics.geometric_mean(values):.2f}" if values else ""


def losses(ratios: Ratios) -> list[str]:
    worst, case = min(ratios, key=lambda pair: pair[0])
    lost = sum(value < 0.97 for value, _ in ratios)
    return [f"{lost} of {len(ratios)}", f"{worst:.2f} at {shape_text(case['shape'])}"]


def machine(results: Results) -> str:
    versions = dict(results["versions"])
    commit, others = (
        versions.pop("commit"),
        ("DeepGEMM", "Triton", "Humming", "PyTorch", "CUDA", "driver"),
    )
    listed = ", ".join(f"{name} {versions[name]}" for name in others if name in versions)
    return f"Every figure is from commit {commit}, on an {results['card']}, with {listed}."


def headline(results: Results) -> str:
    means = [f"{mean(README_KERNEL.ratios(results), band)}×" for band in BANDS.values()]
    return table(["Rows", *BANDS], [[f"Against the faster of {FP8_PEERS}", *means]], words=1)


def products(results: Results) -> str:
    rows = [
        [row.title, row.peer, *(mean(ratios, band) for band in BANDS.values()), *losses(ratios)]
        for row in PRODUCTS
        if (ratios := row.ratios(results))
    ]
    return table(["Work", "Peers", *BANDS, "Below 0.97", "Worst"], rows)


def others(results: Results) -> str:
    rows = [
        [row.title, row.peer, mean(ratios), *losses(ratios)]
        for row in OTHERS
        if (ratios := row.ratios(results))
    ]
    text = table(["Work", "Peers", "Mean", "Below 0.97", "Worst"], rows)
    compared = {row.kind for row in (*PRODUCTS, *OTHERS) if row.ratios(results)}
    if alone := [f"`{part.kind}`" for part in PARTS if part.kind not in compared]:
        text += f"\n\nThe file has no peer's times for these kinds of work: {', '.join(alone)}."
    return text


def host(results: Results) -> str:
    rows = [
        [LABELS[own["contender"]], f"{own['warm_call_us']:.1f}", f"{own['first_call_s']:.2f}"]
        for own in results["host"]
    ]
    return table(["", "Warm eager call, µs", "First call, s"], rows, words=1)


TABLES: dict[str, Callable[[Results], str]] = {
    make.__name__: make for make in (machine, headline, products, others, host)
}


def filled(page: str, results: Results) -> str:
    def fill(place: re.Match[str]) -> str:
        return f"{place[1]}\n{TABLES[place[2]](results)}\n{place[3]}"

    pattern = r"(<!-- figures: (\w+) -->).*?(<!-- end of figures -->)"
    return re.sub(pattern, fill, page, flags=re.DOTALL)


def stamp() -> str:
    """The chart carries this, so a test can tell that it was drawn from today's data."""
    return hashlib.sha256(DATA.read_bytes()).hexdigest()


def draw(results: Results) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    points = [(case["rows"], value) for value, case in README_KERNEL.ratios(results)]
    means = {
        m: statistics.geometric_mean(v for x, v in points if x == m) for m, _ in sorted(points)
    }
    figure = Figure(figsize=(7, 3), layout="constrained")
    panel = figure.subplots()
    panel.axhline(1, color="0.4", linewidth=1, linestyle="--")
    panel.scatter(*zip(*points, strict=True), s=16, alpha=0.45, label="One shape of weights")
    panel.plot(list(means), list(means.values()), label="Geometric mean")
    panel.set(xscale="log", yscale="log", xlabel="Rows, M", ylabel="Fastest peer's time ÷ ours")
    panel.set_xticks(list(means), list(map(str, means)))
    panel.set_yticks([1, 1.25, 1.5, 2, 3], ["1", "1.25", "1.5", "2", "3"])
    panel.minorticks_off()
    panel.set_title(f"The README's kernel against {FP8_PEERS}, on an {results['card']}", size=10)
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(frameon=False)
    with matplotlib.rc_context({"svg.hashsalt": "gemmc", "svg.fonttype": "none"}):
        figure.savefig(CHART, metadata={"Date": None, "Creator": None, "Identifier": stamp()})


def main() -> None:
    results = load(DATA)
    for page in PAGES:
        page.write_text(filled(page.read_text(encoding="utf-8"), results), encoding="utf-8")
    draw(results)


if __name__ == "__main__":
    main()
