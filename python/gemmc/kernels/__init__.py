"""The kernels behind `gemmc.ops`, in the DSL. Read and copy them; their names may change."""

__all__: list[str] = []
