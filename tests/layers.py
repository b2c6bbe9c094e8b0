"""Checks that imports in src/ point one way: down the layers, and in no circle among files."""

import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

# From the top. docs/architecture.md says what each is for.
LAYERS = [
    "internals",
    "cli",
    "admin",
    "bridge",
    "relay",
    "broker",
    "config",
    "telemetry",
    "model",
    "util",
]
# The simulator shares no code with the client that it tests.
SIM_MAY_IMPORT = ["sim", "util"]
ADAPTERS = [("broker", name) for name in ["kafka", "nats", "rabbitmq", "sqlite", "memory"]]
SRC = Path(__file__).resolve().parent.parent / "src"

Module = tuple[str, ...]
USE = re.compile(r"^\s*(pub(?:\([^)]*\))? )?use ([^;]+);", re.MULTILINE)
UNIT_TESTS = re.compile(r"^#\[cfg\(test\)\]\nmod tests \{.*?^\}", re.MULTILINE | re.DOTALL)


def read_modules() -> dict[Module, str]:
    """The code of each file, without its comments and unit tests."""
    modules = {}
    for path in SRC.rglob("*.rs"):
        parts = path.relative_to(SRC).with_suffix("").parts
        if parts not in [("lib",), ("main",)] and "tests" not in parts:
            code = UNIT_TESTS.sub("", path.read_text())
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
    # A folder that exports its own files' items does not depend on them.
    trees = (tree for public, tree in USE.findall(code) if not (public and tree.startswith("self")))
    paths = [path for tree in trees for path in use_paths(tree)]
    inline = re.findall(r"(?<![:\w])\w+(?:::\w+)+", USE.sub("", code))
    paths += [tuple(path.split("::")) for path in inline]
    found = (defining_module(module, path) for path in paths)
    return {other for other in found if other is not None and other != module}


def may_import(module: Module, other: Module) -> bool:
    """An empty `other` is the crate's root, which is above every layer."""
    layer = module[0]
    below = SIM_MAY_IMPORT if layer == "sim" else LAYERS[LAYERS.index(layer) :]
    if not other or other[0] not in below + (["sim"] if layer == "cli" else []):
        return False
    directions = {module[:2], other[:2]} == {("bridge", "inbound"), ("bridge", "outbound")}
    names_adapter = other[:2] in ADAPTERS and module[:2] not in [other[:2], ("broker", "adapters")]
    return not directions and not names_adapter


def faults() -> Iterator[str]:
    graph = {module: imports_of(module) for module in sorted(MODULES)}
    for module, imports in graph.items():
        for other in sorted(imports):
            if not may_import(module, other):
                yield f"not allowed: {'::'.join(module)} imports {'::'.join(other)}"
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
