"""A Griffe extension for the API reference, which reads the package without importing it."""

import logging
from typing import Any

import griffe

# Under MkDocs's logger, a warning fails the strict build.
log = logging.getLogger("mkdocs.public_names")


class PublicNames(griffe.Extension):
    """Finds the function behind each op, and refuses a public name with no docstring."""

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        ops = pkg["ops"]
        for name, member in list(ops.members.items()):
            # As in `moe = _traceable(_moe.moe)`
            if isinstance(member, griffe.Attribute) and isinstance(member.value, griffe.ExprCall):
                function = ops[str(member.value.arguments[0])]
                ops.set_member(name, griffe.Alias(name, function, parent=ops))
        for module in (pkg, ops, pkg["tune"], pkg["export"], pkg["nn"], pkg["checkpoint"]):
            for name in module.exports or ():
                if not (member := module[str(name)]).docstring and not member.is_attribute:
                    log.warning("%s.%s is public, but has no docstring", module.path, name)
