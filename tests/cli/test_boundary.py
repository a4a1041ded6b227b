"""The command uses the library as a user would, so the library's insides are free to change."""

import ast
from pathlib import Path

import pytest

import epmoe

PACKAGE = Path(epmoe.__file__).parent
COMMAND = sorted((PACKAGE / "cli").rglob("*.py"))
LIBRARY = sorted(set(PACKAGE.rglob("*.py")) - set(COMMAND))
BASE = {"checks", "config", "errors", "formats", "placement", "quantization", "reference"}


def nodes(path):
    return ast.walk(ast.parse(path.read_text(encoding="utf-8")))


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def imports(path):
    """The dotted name of everything that a file imports from the library."""
    for node in nodes(path):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for dotted in (prefix + alias.name for alias in node.names):
                if dotted.startswith("epmoe.") and not dotted.startswith("epmoe.cli."):
                    yield dotted


def is_allowed(dotted):
    _, *modules, name = parts = dotted.split(".")
    if name in epmoe.__all__:
        return not modules
    if is_private(name):
        return False
    if parts[1] in BASE | {"integrations"}:
        return True
    is_module = PACKAGE.joinpath(*modules, f"{name}.py").exists()
    return PACKAGE.joinpath(*modules, "__init__.py").exists() and not is_module


def test_names_come_from_epmoe_a_base_module_or_a_subpackage():
    found = [(path.name, dotted) for path in COMMAND for dotted in imports(path)]
    assert found and [pair for pair in found if not is_allowed(pair[1])] == []


@pytest.fixture(scope="module")
def private_names():
    fields = {ast.Attribute: "attr", ast.FunctionDef: "name", ast.ClassDef: "name", ast.Name: "id"}
    every = (node for path in LIBRARY for node in nodes(path) if type(node) in fields)
    names = {getattr(node, fields[type(node)]) for node in every}
    return set(filter(is_private, names)) - {"_C"}  # which is torch's


def test_no_private_member_is_used_or_overridden(private_names):
    found = []
    for path in COMMAND:
        for node in nodes(path):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                found.append((path.name, node.attr))
            elif isinstance(node, ast.ClassDef) and any(
                ast.unparse(base).removeprefix("epmoe.") in epmoe.__all__ for base in node.bases
            ):  # here `self` is the library's too
                for part in ast.walk(node):
                    found += [(path.name, getattr(part, key, "")) for key in ("attr", "name")]
    assert found and [pair for pair in found if pair[1] in private_names] == []
