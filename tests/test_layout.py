"""Imports and includes point downward, and the fused layer sees only the exchange's port."""

import ast
import re
from pathlib import Path

import epmoe

PACKAGE = Path(epmoe.__file__).parent
# Lowest first. Names that are not listed are the base modules, below all of these.
LEVELS = ["jit", "exchange", "experts", "routing", "layer", "integrations", "cli", "experiments"]
PORTS = {"port", "port.cuh", "sum_port.cuh"}


def level(name):
    return LEVELS.index(name) if name in LEVELS else -1


def dependencies():
    """As (the file's parts within the package, those of what it names)."""
    for path in PACKAGE.rglob("*.*"):
        user = path.relative_to(PACKAGE).parts
        if path.suffix == ".py" and len(user) + (path.stem[0] != "_") > 1:
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "epmoe":
                    for alias in node.names:
                        yield user, (*node.module.split(".")[1:], alias.name)
        elif path.suffix in (".cu", ".cuh"):
            for name in re.findall(r'#include "(.*)"', path.read_text()):
                assert ".." not in name, path
                yield user, tuple(name.split("/"))


def test_dependencies_point_downward():
    found = list(dependencies())
    assert len(found) > 500
    assert [(user, used) for user, used in found if level(used[0]) > level(user[0])] == []


def test_the_layer_knows_only_the_exchanges_port():
    inside = [
        used
        for user, used in dependencies()
        if user[0] == "layer" and used[0] == "exchange" and len(used) > 2
    ]
    assert inside and [used for used in inside if not PORTS & set(used)] == []
    for path in (PACKAGE / "layer").rglob("*.py"):
        assert not re.search(r"exchange\._", path.read_text()), path
