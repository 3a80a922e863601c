"""The language's implementation. Its public names are those of the `gemmc` package."""

# The value class comes first, as the modules that implement its operators import it back.
from . import _tile  # noqa: F401

__all__: list[str] = []
