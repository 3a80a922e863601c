"""Passes what gemmc does not offer to a real DeepGEMM, where one is installed or vLLM bundles one.

It is imported only when first needed.
"""

from __future__ import annotations

import functools
import importlib
import importlib.machinery
import importlib.util
import inspect
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast

from ..._errors import Error
from ._checks import refuse
from ._settings import settings

_Function = TypeVar("_Function", bound=Callable[..., Any])

_STAND_IN = Path(__file__).resolve().parents[2] / "deep_gemm" / "_path"
# The real one's name while the stand-in holds `deep_gemm`.
_ALIAS = "_gemmc_real_deep_gemm"
_BUNDLED = "vllm.third_party.deep_gemm"
# Keywords from DeepGEMM 2.8 on, with the values at which they ask for nothing.
_NEUTRAL = {"alpha": (None, 1), "epilogue": (None,), "use_128x4_sfd_layout": (False,)}

_loading = threading.RLock()


def _installed() -> ModuleType | None:
    path = [entry for entry in sys.path if Path(entry).resolve() != _STAND_IN]
    spec = importlib.machinery.PathFinder.find_spec("deep_gemm", path)
    if spec is None or spec.origin is None:
        return None
    if len(path) == len(sys.path) and sys.modules.get("deep_gemm") is not _ours():
        return importlib.import_module("deep_gemm")
    spec = importlib.util.spec_from_file_location(_ALIAS, spec.origin)
    assert spec and spec.loader
    module = sys.modules[_ALIAS] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _ours() -> ModuleType:
    return sys.modules["gemmc.deep_gemm"]


def _bundled() -> ModuleType | None:
    # Only inside vLLM, which is slow to import.
    if "vllm" not in sys.modules or importlib.util.find_spec(_BUNDLED) is None:
        return None
    return importlib.import_module(_BUNDLED)


class _Real:
    def __init__(self, module: ModuleType) -> None:
        self.module = module
        self._told = dict(_settings_of(type(settings)(deterministic=False)))

    def call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Calls one of its functions, under the settings that the caller gave to gemmc."""
        for setter, value in _settings_of(settings):
            if self._told[setter] != value and hasattr(self.module, setter):
                getattr(self.module, setter)(value)
                self._told[setter] = value
        return function(*arguments, **keywords)


def _settings_of(given: Any) -> Iterator[tuple[str, int]]:
    yield "set_num_sms", given.num_sms or 0
    yield "set_mk_alignment_for_contiguous_layout", given.alignment
    yield "set_tc_util", given.tc_util
    yield "set_pdl", given.pdl
    yield "use_deterministic_algorithms", given.deterministic


_found: dict[Callable[[], ModuleType | None], _Real | None] = {}


def _find(name: str) -> tuple[_Real, Any] | None:
    """The first real DeepGEMM that has `name`, and its value there."""
    with _loading:
        for load in (_installed, _bundled) if "vllm" in sys.modules else (_installed,):
            if load not in _found:
                # A real one may look at `deep_gemm`, and so come back here, while it loads.
                _found[load] = None
                try:
                    _found[load] = _Real(module) if (module := load()) else None
                except Exception as error:
                    warnings.warn(
                        f"a real DeepGEMM is there, but fails to load: {error}", stacklevel=3
                    )
            if (real := _found[load]) and hasattr(real.module, name):
                return real, getattr(real.module, name)
    return None


def attribute(name: str) -> Any:
    """A module's `__getattr__`. Engines test for a name to learn whether they may use it."""
    if name.startswith("_") or (found := _find(name)) is None:
        raise AttributeError(f"gemmc.deep_gemm has no `{name}`, and found no DeepGEMM that has")
    real, value = found
    return functools.partial(real.call, value) if inspect.isroutine(value) else value


def _without_neutral(keywords: dict[str, Any]) -> dict[str, Any]:
    for name in _NEUTRAL.keys() & keywords.keys():
        if keywords[name] not in _NEUTRAL[name]:
            refuse(f"`{name}`", "its products only scale, and add `c`")
    return {name: value for name, value in keywords.items() if name not in _NEUTRAL}


def or_real(function: _Function) -> _Function:
    """`function`, or the real one of its name for a call that it does not offer.

    `function` must refuse before it writes anything.
    """

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            if keywords and not _NEUTRAL.keys().isdisjoint(keywords):
                return function(*arguments, **_without_neutral(keywords))
            return function(*arguments, **keywords)
        except NotImplementedError as refusal:
            if not isinstance(refusal, Error) or (found := _find(function.__name__)) is None:
                raise
        real, theirs = found
        return real.call(theirs, *arguments, **keywords)

    call.__module__ = "gemmc.deep_gemm"
    return cast(_Function, call)
