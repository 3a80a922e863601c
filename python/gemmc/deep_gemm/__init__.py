"""DeepGEMM's Hopper interface, in the forms of 2.6 and of 2.8, on gemmc's kernels.

To make `import deep_gemm` give this package, start the program with
`PYTHONPATH="$(python -m gemmc.deep_gemm)"`.
"""

from ..integrations.deep_gemm._attention import (
    fp8_fp4_mqa_logits,
    fp8_fp4_paged_mqa_logits,
    fp8_mqa_logits,
    fp8_paged_mqa_logits,
    get_paged_mqa_logits_metadata,
)
from ..integrations.deep_gemm._checks import BLACKWELL as _BLACKWELL
from ..integrations.deep_gemm._checks import not_offered as _not_offered
from ..integrations.deep_gemm._dense import (
    bf16_gemm_nn,
    bf16_gemm_nt,
    bf16_gemm_tn,
    bf16_gemm_tt,
    fp8_fp4_gemm_nn,
    fp8_fp4_gemm_nt,
    fp8_fp4_gemm_tn,
    fp8_fp4_gemm_tt,
    fp8_gemm_nt_skip_head_mid,
)
from ..integrations.deep_gemm._einsum import einsum, fp8_einsum
from ..integrations.deep_gemm._k_grouped import (
    k_grouped_bf16_gemm_tn_contiguous,
    k_grouped_fp8_gemm_nt_contiguous,
)
from ..integrations.deep_gemm._layouts import transform_sf_into_required_layout
from ..integrations.deep_gemm._m_grouped import (
    m_grouped_bf16_gemm_nn_contiguous,
    m_grouped_bf16_gemm_nt_contiguous,
    m_grouped_bf16_gemm_nt_masked,
    m_grouped_fp8_fp4_gemm_nn_contiguous,
    m_grouped_fp8_fp4_gemm_nt_contiguous,
    m_grouped_fp8_fp4_gemm_nt_masked,
)
from ..integrations.deep_gemm._prenorm import tf32_hc_prenorm_gemm
from ..integrations.deep_gemm._real import attribute as _real_attribute
from ..integrations.deep_gemm._real import or_real as _or_real
from ..integrations.deep_gemm._settings import (
    get_compile_mode,
    get_deterministic_algorithms,
    get_num_sms,
    get_pdl,
    get_tc_util,
    set_block_size_multiple_of,
    set_compile_mode,
    set_ignore_compile_dims,
    set_num_sms,
    set_pdl,
    set_tc_util,
    use_deterministic_algorithms,
)
from . import utils
from .utils.layout import *  # noqa: F403
from .utils.math import *  # noqa: F403

# Of the interface, which engines compare. gemmc's own is `gemmc.__version__`.
__version__ = "2.8.0"

# A real DeepGEMM, if there is one, gets the forms of these that gemmc refuses.
globals().update(
    {
        call.__name__: _or_real(call)
        for call in (
            *(fp8_fp4_gemm_nt, fp8_fp4_gemm_nn, fp8_fp4_gemm_tn, fp8_fp4_gemm_tt),
            *(bf16_gemm_nt, bf16_gemm_nn, bf16_gemm_tn, bf16_gemm_tt),
            *(m_grouped_fp8_fp4_gemm_nt_contiguous, m_grouped_fp8_fp4_gemm_nn_contiguous),
            *(m_grouped_bf16_gemm_nt_contiguous, m_grouped_bf16_gemm_nn_contiguous),
            *(m_grouped_fp8_fp4_gemm_nt_masked, m_grouped_bf16_gemm_nt_masked),
            *(k_grouped_fp8_gemm_nt_contiguous, k_grouped_bf16_gemm_tn_contiguous),
            *(einsum, fp8_einsum, fp8_gemm_nt_skip_head_mid, get_paged_mqa_logits_metadata),
            *(fp8_fp4_mqa_logits, fp8_fp4_paged_mqa_logits, fp8_paged_mqa_logits),
        )
    }
)

fp8_gemm_nt, fp8_gemm_nn = fp8_fp4_gemm_nt, fp8_fp4_gemm_nn
fp8_gemm_tn, fp8_gemm_tt = fp8_fp4_gemm_tn, fp8_fp4_gemm_tt
m_grouped_fp8_gemm_nt_contiguous = m_grouped_fp8_fp4_gemm_nt_contiguous
m_grouped_fp8_gemm_nn_contiguous = m_grouped_fp8_fp4_gemm_nn_contiguous
m_grouped_fp8_gemm_nt_masked = fp8_m_grouped_gemm_nt_masked = m_grouped_fp8_fp4_gemm_nt_masked
bf16_m_grouped_gemm_nt_masked = m_grouped_bf16_gemm_nt_masked

_NOT_OFFERED = {
    _BLACKWELL: (
        "k_grouped_fp8_gemm_tn_contiguous",
        "SymmBuffer",
        "bf16_mega_moe",
        "fp8_fp4_mega_moe",
        "get_symm_buffer_for_mega_moe",
        "transform_weights_for_mega_moe",
    ),
    "gemmc does not call cuBLAS; use torch.matmul": tuple(
        f"cublaslt_gemm_{layout}" for layout in ("nt", "nn", "tn", "tt")
    ),
    "gemmc runs on one GPU at a time": ("init_dist", "uneven_all_gather"),
}
globals().update(
    {
        name: _or_real(_not_offered(name, why))
        for why, names in _NOT_OFFERED.items()
        for name in names
    }
)

__all__ = [
    "bf16_gemm_nn",
    "bf16_gemm_nt",
    "bf16_gemm_tn",
    "bf16_gemm_tt",
    "bf16_m_grouped_gemm_nt_masked",
    "einsum",
    "fp8_einsum",
    "fp8_fp4_gemm_nn",
    "fp8_fp4_gemm_nt",
    "fp8_fp4_gemm_tn",
    "fp8_fp4_gemm_tt",
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_gemm_nn",
    "fp8_gemm_nt",
    "fp8_gemm_nt_skip_head_mid",
    "fp8_gemm_tn",
    "fp8_gemm_tt",
    "fp8_m_grouped_gemm_nt_masked",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_compile_mode",
    "get_deterministic_algorithms",
    "get_num_sms",
    "get_paged_mqa_logits_metadata",
    "get_pdl",
    "get_tc_util",
    "k_grouped_bf16_gemm_tn_contiguous",
    "k_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_bf16_gemm_nn_contiguous",
    "m_grouped_bf16_gemm_nt_contiguous",
    "m_grouped_bf16_gemm_nt_masked",
    "m_grouped_fp8_fp4_gemm_nn_contiguous",
    "m_grouped_fp8_fp4_gemm_nt_contiguous",
    "m_grouped_fp8_fp4_gemm_nt_masked",
    "m_grouped_fp8_gemm_nn_contiguous",
    "m_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_fp8_gemm_nt_masked",
    "set_block_size_multiple_of",
    "set_compile_mode",
    "set_ignore_compile_dims",
    "set_num_sms",
    "set_pdl",
    "set_tc_util",
    "tf32_hc_prenorm_gemm",
    "transform_sf_into_required_layout",
    "use_deterministic_algorithms",
    "utils",
]
__all__ += utils.layout.__all__
__all__ += utils.math.__all__
__all__ += [name for names in _NOT_OFFERED.values() for name in names]

# Last, or importing a submodule above would look for it in a real DeepGEMM.
__getattr__ = _real_attribute
