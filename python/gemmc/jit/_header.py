"""The C header of an export, which holds its code and needs only the runtime."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path
from string import Template
from typing import NamedTuple

from .._errors import ArgumentError
from ..compiler import Bundle

VERSION = 1
_LONGEST_NAME = 200
_IDENTIFIER = re.compile(r"[A-Za-z]\w*", re.ASCII)
_BYTES_A_LINE = 64
# Three octal digits end an escape whatever follows. A question mark could begin a trigraph.
_ESCAPES = [
    chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}"
    for byte in range(256)
]

# `gemm-opt --emit=export` fills in the same file.
_HEADER = Template(Path(__file__).with_name("header.h.in").read_text(encoding="ascii"))

# The runtime says what is wrong with an argument that has no such size.
_DIMENSION = Template("""\
    size = arguments[$place].kind == GEMMC_TENSOR && arguments[$place].rank > $dimension &&
           arguments[$place].sizes ? arguments[$place].sizes[$dimension] : 0;
""")
_SCALAR = Template("""\
    size = arguments[$place].kind == GEMMC_INTEGER ? arguments[$place].integer : 0;
""")
_CHOICE = Template("""\
  if (arguments) {
    /* Each size falls into one of its ranges, and each combination of ranges has its kernel. */
    static const int table[] = {$table};
    int cell = 0;
    int64_t size;
$steps    chosen = table[cell];
  }
""")


class Size(NamedTuple):
    """A dynamic size on which the choice of kernel depends."""

    argument: int
    """Its place in a launch."""
    dimension: int | None
    """None for an integer argument."""
    limits: Sequence[int]
    """The largest value of each of its ranges but the last."""


def _is_reserved(name: str) -> bool:
    """The runtime's identifiers begin with `gemmc_`, and NAME.h must not hide what it includes."""
    return name.lower().partition("_")[0] == "gemmc" or name in ("features", "stddef", "stdint")


def checked_name(name: object) -> str:
    """A name begins the header's identifiers and the files' names."""
    if not isinstance(name, str) or not _IDENTIFIER.fullmatch(name) or len(name) > _LONGEST_NAME:
        raise ArgumentError(
            f"`name` must be a letter and up to {_LONGEST_NAME - 1} more ASCII letters, digits and "
            f"underscores, not {name!r}"
        )
    if _is_reserved(name):
        raise ArgumentError(f"`name` cannot be {name}, which collides with the runtime's C header")
    return name


def name_for(text: str) -> str:
    """The nearest usable name to a kernel's own."""
    name = re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_")
    is_usable = _IDENTIFIER.fullmatch(name) and not _is_reserved(name)
    return (name if is_usable else f"kernel_{name}")[:_LONGEST_NAME].rstrip("_")


def _literal(content: bytes) -> str:
    lines = [content[at : at + _BYTES_A_LINE] for at in range(0, len(content), _BYTES_A_LINE)]
    return "\n".join(f'  "{"".join(map(_ESCAPES.__getitem__, line))}"' for line in lines)


def _choice(sizes: Sequence[Size], table: Sequence[int]) -> str:
    steps = ""
    for place, dimension, limits in sizes:
        read = _SCALAR if dimension is None else _DIMENSION
        steps += read.substitute(place=place, dimension=dimension)
        passed = "".join(f" + (size > {limit})" for limit in limits)
        steps += f"    cell = cell * {len(limits) + 1}{passed};\n"
    return _CHOICE.substitute(table=", ".join(map(str, table)), steps=steps) if sizes else ""


def header(
    name: str, bundles: Sequence[Bundle], sizes: Sequence[Size], table: Sequence[int]
) -> str:
    """`table` has a bundle's index for each combination of ranges, the last size's fastest."""
    places = ""
    for position, argument in enumerate(json.loads(bundles[0].plan)["arguments"]):
        text = argument["name"]
        place = text if re.fullmatch(r"[A-Za-z_]\w*", text, re.ASCII) else position
        rank = f", rank {argument['rank']}" if "rank" in argument else ""
        places += f"  {name}_ARGUMENT_{place}, /* {argument['dtype']}{rank} */\n"
    code = ""
    for bundle in bundles:
        cubin = bundle.cubin or b""
        texts = map(_literal, (bundle.plan.encode(), bundle.ptx.encode(), cubin))
        code += " {\n" + "".join(f"{text},\n" for text in texts) + f"  {len(cubin)}}},\n"
    choice = _choice(sizes, table)
    return _HEADER.substitute(
        name=name, version=VERSION, count=len(bundles), places=places, code=code, choice=choice
    )
