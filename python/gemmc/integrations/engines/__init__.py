"""The entry points of the plugins for vLLM and SGLang.

An engine calls these in each of its processes, whether or not the user wants gemmc. So they import
nothing of the engine's until `GEMMC_PLUGIN` is set and the version is one that they know.
"""

from __future__ import annotations

import importlib
import importlib.metadata
import logging
import os

from ..._errors import ArgumentError

VARIABLE = "GEMMC_PLUGIN"
# Both plugins lean on interfaces that change between minor releases.
_RELEASES = {"vllm": "0.35", "sglang": "1.0"}


def _register(engine: str) -> None:
    setting = os.environ.get(VARIABLE) or "0"
    if setting not in ("0", "1"):
        raise ArgumentError(f"{VARIABLE} must be 0 or 1, not {setting!r}")
    if setting == "0":
        return
    version, known = importlib.metadata.version(engine), _RELEASES[engine]
    if version.startswith(f"{known}."):
        importlib.import_module(f"._{engine}", __name__).register()
    else:
        logging.getLogger(f"{engine}.gemmc").warning(
            "gemmc: every layer keeps %s's kernel, as this is version %s and the plugin knows %s",
            engine,
            version,
            known,
        )


def vllm() -> None:
    _register("vllm")


def sglang() -> None:
    _register("sglang")
