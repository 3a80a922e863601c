"""The implementation of `gemmc.deep_gemm`."""
