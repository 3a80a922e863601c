"""A Griffe extension for the API reference, which reads the package without importing it."""

import logging
from typing import Any

import griffe

# Under MkDocs's logger, a warning fails the strict build.
log = logging.getLogger("mkdocs.public_names")
# Their constructors are internal, so the reference shows no signature.
MADE_BY_GEMMC = (
    "Block",
    "CompileError",
    "Compiled",
    "DType",
    "Tile",
    "Variable",
    "View",
    "tune.Trial",
)


class PublicNames(griffe.Extension):
    """Finds the function behind each op, and refuses a public name with no docstring."""

    def __init__(self) -> None:
        self.functions: dict[str, Any] = {}

    def on_module_members(self, *, mod: griffe.Module, **_: Any) -> None:
        # Griffe lets a submodule replace a function of its name, as `_linear/linear.py` would.
        if mod.path.startswith("gemmc.ops._"):
            own = (member for member in mod.members.values() if not member.is_alias)
            self.functions |= {member.path: member for member in own if member.is_function}

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        ops = pkg["ops"]
        for name, member in list(ops.members.items()):
            # As in `moe = _traceable(_moe.moe)`
            if isinstance(member, griffe.Attribute) and isinstance(member.value, griffe.ExprCall):
                function = self.functions[member.value.arguments[0].canonical_path]
                function.parent.members[function.name] = function
                ops.set_member(name, griffe.Alias(name, function, parent=ops))
        for name in MADE_BY_GEMMC:
            pkg[name].final_target.del_member("__init__")
        for module in (pkg, ops, pkg["tune"], pkg["export"], pkg["nn"], pkg["checkpoint"]):
            for name in module.exports or ():
                if not module[str(name)].docstring:
                    log.warning("%s.%s is public, but has no docstring", module.path, name)
