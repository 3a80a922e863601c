"""With either layout of `a_scale`, large products get their best tiles through ptxas."""

import pytest

import gemmc as g
from gemmc import bf16, e4m3, f32, runtime
from gemmc.compiler import _tools
from gemmc.jit import _target
from gemmc.lang._signature import stand_in
from gemmc.ops._dense import _choosing

pytestmark = [
    pytest.mark.skipif(_tools.find_ptxas() is None, reason="needs ptxas"),
    pytest.mark.filterwarnings("error:.*passes over"),
]


@pytest.mark.parametrize(("n", "k"), [(1536, 24576), (4096, 7168)])
@pytest.mark.parametrize("order", ["rows", "columns"])
def test_scaled_mm(n, k, order):
    m, depth = 4096, g.cdiv(k, 128)
    a_scale = f32[m, depth] if order == "rows" else f32[depth, m].T
    inputs = e4m3[m, k], a_scale, e4m3[n, k], f32[n // 128, depth]
    arguments = [stand_in(tensor, "") for tensor in (*inputs, bf16[m, n])]
    arguments.insert(4, runtime.bind(None).arguments[0])
    problem = _choosing._Problem(arguments, _target.OFFLINE, False, None, False)
    assert runtime.bundle_of(problem.build(_choosing._forms(arguments), problem.rank(m))).cubin
