"""Print the ABI of a build, one fact to a line, as abi.txt pins it.

usage: describe_abi.py LIBRARY > tests/abi/abi.txt
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

INCLUDE = Path(__file__).resolve().parents[2] / "include"
SOURCE = "#include <shmbuf/shmbuf.h>\n#include <stdio.h>\n"


def declarations():
    """What <shmbuf/shmbuf.h> declares, as Clang's syntax tree has it."""
    command = ["clang-19", "-I", INCLUDE, "-fsyntax-only", "-Xclang", "-ast-dump=json", "-xc", "-"]
    tree = json.loads(subprocess.check_output(command, input=SOURCE, text=True))
    return [node for node in tree["inner"] if node.get("name", "").startswith("shmbuf_")]


def fields(record, prefix=""):
    """Each field's path and type. A struct or union that is defined in place gives its own."""
    nested = None
    for node in record.get("inner", []):
        if node["kind"] == "RecordDecl" and "name" not in node:
            nested = node
        elif node["kind"] == "FieldDecl" and nested:
            yield from fields(nested, f"{prefix}{node['name']}." if "name" in node else prefix)
            nested = None
        elif node["kind"] == "FieldDecl":
            yield prefix + node["name"], node["type"]["qualType"]


def measurements(node):
    """Pairs of a line's text and the C expression whose value ends it."""
    name = node["name"]
    if node["kind"] == "RecordDecl" and node.get("completeDefinition"):
        yield f"struct {name}: size", f"sizeof(struct {name})"
        for field, kind in fields(node):
            if field != "reserved":
                yield f"struct {name}: {field}, {kind}, at", f"offsetof(struct {name}, {field})"
    if node["kind"] == "EnumDecl":
        for constant in node["inner"]:
            if constant["kind"] == "EnumConstantDecl" and not constant["name"].endswith("_END"):
                yield f"enum {name}: {constant['name']} is", constant["name"]


def layout(nodes):
    pairs = [pair for node in nodes for pair in measurements(node)]
    body = "".join(f'printf("{text} %ld\\n", (long){value});\n' for text, value in pairs)
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / "layout"
        source = f"{SOURCE}int main(void) {{\n{body}}}\n"
        command = ["cc", "-I", INCLUDE, "-xc", "-", "-o", program]
        subprocess.run(command, input=source, text=True, check=True)
        return subprocess.check_output([program], text=True).splitlines()


def exported(library):
    """The version node of each symbol."""
    names = subprocess.check_output(["nm", "-Dj", "--defined-only", library], text=True).split()
    return dict(name.partition("@@")[::2] for name in names if not name.startswith("SHMBUF_"))


def prototypes(nodes):
    return {n["name"]: n["type"]["qualType"] for n in nodes if n["kind"] == "FunctionDecl"}


def describe(library):
    nodes = declarations()
    types = prototypes(nodes)
    symbols = [f"{node} {name}: {types.get(name)}" for name, node in exported(library).items()]
    return sorted(symbols) + layout(nodes)


if __name__ == "__main__":
    print(*describe(sys.argv[1]), sep="\n")
