"""Checks that imports in src/ point one way: down the layers, and in no circle among files."""

import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

# From the top. docs/architecture.md says what each is for.
LAYERS = ["cli", "admin", "bridge", "relay", "broker", "config", "telemetry", "model", "util"]
# The simulator shares no code with the client that it tests.
SIM_MAY_IMPORT = ["sim", "util"]
SRC = Path(__file__).resolve().parent.parent / "src"

Module = tuple[str, ...]
USE = re.compile(r"^\s*(pub(?:\([^)]*\))? )?use ([^;]+);", re.MULTILINE)


def read_modules() -> dict[Module, str]:
    """The code of each file, without its comments and unit tests."""
    modules = {}
    for path in SRC.rglob("*.rs"):
        parts = path.relative_to(SRC).with_suffix("").parts
        if len(parts) > 1 and "tests" not in parts:
            code = re.split(r"#\[cfg\(test\)\]\nmod tests \{", path.read_text())[0]
            name = parts[:-1] if parts[-1] == "mod" else parts
            modules[name] = re.sub(r"^\s*//.*", "", code, flags=re.MULTILINE)
    return modules


def use_paths(tree: str) -> Iterator[Module]:
    """`a::{b, c::d}` gives `a::b` and `a::c::d`."""
    groups: list[Module] = [()]
    path: Module = ()
    for token in re.findall(r"\w+|[{},]", re.sub(r"\bas \w+", "", tree) + ","):
        if token == "{":
            groups.append(groups[-1] + path)
        elif token in ",}":
            if path:
                yield groups[-1] + path
            if token == "}":
                groups.pop()
        path = () if token in "{,}" else (*path, token)


MODULES = read_modules()


def defining_module(start: Module, path: Module) -> Module | None:
    """The file that defines what `path` names, past any `use`. `None` for another crate's item."""
    at = start
    for index, name in enumerate(path):
        if name in ("crate", "super", "self"):
            at = {"crate": (), "super": at[:-1], "self": at}[name]
        elif (*at, name) in MODULES:
            at = (*at, name)
        elif index == 0:
            return None
        else:
            trees = (tree for _, tree in USE.findall(MODULES.get(at, "")))
            same = (used for tree in trees for used in use_paths(tree) if used[-1] == name)
            imported = next((used for used in same if (at, used) != (start, path)), None)
            return defining_module(at, imported + path[index + 1 :]) if imported else at
    return at


def imports_of(module: Module) -> set[Module]:
    code = MODULES[module]
    paths = [path for public, tree in USE.findall(code) if not public for path in use_paths(tree)]
    inline = re.findall(r"(?<![:\w])\w+(?:::\w+)+", USE.sub("", code))
    paths += [tuple(path.split("::")) for path in inline]
    found = (defining_module(module, path) for path in paths)
    return {other for other in found if other and other != module}


def may_import(layer: str) -> list[str]:
    if layer == "sim":
        return SIM_MAY_IMPORT
    return LAYERS[LAYERS.index(layer) :] + (["sim"] if layer == "cli" else [])


def faults() -> Iterator[str]:
    graph = {module: imports_of(module) for module in sorted(MODULES)}
    for module, imports in graph.items():
        for other in sorted(imports):
            if other[0] not in may_import(module[0]):
                yield f"points upward: {'::'.join(module)} imports {'::'.join(other)}"
    while True:
        try:
            TopologicalSorter(graph).prepare()
            return
        except CycleError as error:
            circle = error.args[1][::-1]
            yield "circle: " + " -> ".join("::".join(module) for module in circle)
            graph[circle[0]].discard(circle[1])


if __name__ == "__main__":
    sys.exit("\n".join(faults()) or 0)
