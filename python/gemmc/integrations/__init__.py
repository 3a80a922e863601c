"""What fits gemmc into other libraries, behind `gemmc.nn`, `checkpoint` and `deep_gemm`."""
