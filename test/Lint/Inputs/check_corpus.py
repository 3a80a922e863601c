"""Holds gemm-lint to the labels of the corpus, as written and in other encodings."""

import csv
import json
import subprocess
import sys
from pathlib import Path

corpus = Path(__file__).parent / "corpus"
scratch = Path(sys.argv[1])
scratch.mkdir(parents=True, exist_ok=True)
with open(corpus / "expected.tsv") as table:
    rows = list(csv.DictReader(table, delimiter="\t"))


def lint(encode):
    for row in rows:
        (scratch / row["file"]).write_bytes(encode((corpus / row["file"]).read_text()))
    command = ["gemm-lint", "--json", *(row["file"] for row in rows)]
    files = json.loads(subprocess.run(command, cwd=scratch, stdout=subprocess.PIPE).stdout)["files"]
    assert not [file for file in files if "error" in file], files
    return [[(item["line"], item["code"]) for item in file["findings"]] for file in files]


found = lint(str.encode)
for row, findings in zip(rows, found, strict=True):
    assert bool(findings) == (row["verdict"] != "clean"), (row, findings)
    for line, code in findings:
        assert str(line) in row["culprit_lines"].split(","), (row, findings)
        assert row["ptxas_O3"] == "-" or code in row["ptxas_O3"], (row, findings)
print(sum(map(bool, found)), "faulty,", found.count([]), "clean")

encodings = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "tabs": lambda text: text.replace(" ", "\t").encode(),
    "comments": lambda text: text.replace(";\n", "/* é; } */; // ret; {\n").encode(),
    "terminator": lambda text: text.encode() + b"\0",
}
for name, encode in encodings.items():
    assert lint(encode) == found, name


def on_one_line(text):
    return " ".join(line.partition("//")[0] for line in text.splitlines()).encode()


for joined, findings in zip(lint(on_one_line), found, strict=True):
    assert sorted(joined) == sorted((1, code) for _, code in findings)
