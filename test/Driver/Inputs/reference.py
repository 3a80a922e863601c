"""Checks docs/dialects against what mlir-tblgen makes of the ODS files; --write refreshes it."""

import argparse
import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
REFRESH = "python3 test/Driver/Inputs/reference.py build --write"

# What concerns only C++ goes, and types are spelt as they are in IR.
REWRITES = [
    (r"^(\[TOC\]|Traits: .*|Interfaces: .*|Effects: .*)$", ""),
    (r" \(::gemmc::[\w:]+\)$", ""),
    (r"Syntax:\n\n```\n[#!][^`]*```", ""),
    (r"</?table>\n", ""),
    (r"<tr><th>Attribute.*", "| Attribute | Description |\n|---|---|"),
    (r"<tr><td><code>(\w+)</code></td><td>.*?</td><td>(.*)</td></tr>", r"| `\1` | \2 |"),
    (r"\| Parameter \| C\+\+ type \|.*\n.*", "| Parameter | Description |\n|---|---|"),
    (r"^\| (\w+) \| `[^`\d][^`]*` \| (.*) \|$", r"| `\1` | \2 |"),
    (r"\| Parameter \| Description \|\n.*\n(\| `\w+` \|  \|\n)+", ""),
    (r"^#### \w+:$", ""),
    (r"(\d+)-bit signless integer", r"i\1"),
    (r"(\d+)-bit float", r"f\1"),
    (r"bfloat16", "bf16"),
    (r"(f8E\w+|bf16) type", r"\1"),
    (r"f8E4M3FN or f8E5M2 or f8E8M0FNU or bf16 or f16 or f32 or i1 or i8 or i32 or i64", "element"),
    (r"statically shaped tensor", "tile"),
    (r" attribute whose minimum value is (\d+) whose maximum value is (\d+)", r" from \1 to \2"),
    (r" +$", ""),
    (r"\n{3,}", "\n\n"),
]


def page(build, dialect):
    text = (build / "dialects" / dialect / "Reference.md").read_text()
    text = text.replace(
        text.partition("\n")[0], f"<!-- Made from dialects/{dialect} by `{REFRESH}`. -->"
    )
    for pattern, replacement in REWRITES:
        text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
    return text.rstrip() + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("--docs", type=Path, default=ROOT / "docs/dialects")
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    for dialect in ("Tile", "Pipe", "Thread"):
        path, text = options.docs / f"{dialect.lower()}.md", page(options.build, dialect)
        if options.write:
            path.write_text(text)
        elif not path.exists() or path.read_text() != text:
            sys.exit(f"{path} is stale. After ./dev build, refresh it with: {REFRESH}")


if __name__ == "__main__":
    main()
