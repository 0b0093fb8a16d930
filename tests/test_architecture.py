"""Imports run down the table in docs/architecture.md, never up."""

import ast
import re
from importlib.util import resolve_name

from tests.small import ROOT

PACKAGE = ROOT / "deltatopic_scvi"


def imported_parts(path):
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}".split(".")[1] for alias in node.names)


def test_imports_run_one_way():
    order = re.findall(r"^\| `(\w+)(?:\.py)?` \|", (ROOT / "docs/architecture.md").read_text("utf-8"), re.M)
    upward = set()
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = order.index(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
        upward |= {(path.name, part) for part in imported_parts(path) if part in order[:own]}
    assert not upward


def test_no_package_reaches_into_anothers_private_files():
    imports = (
        f"{path.name}: {match[0]}"
        for path in PACKAGE.rglob("*.py")
        for match in re.finditer(r"from \.\.\w+\._\w+ import", path.read_text("utf-8"))
    )
    assert not list(imports)


def test_interop_uses_the_models_public_api_alone():
    for path in (PACKAGE / "interop").glob("*.py"):
        tree = ast.parse(path.read_text("utf-8"))
        for function in (node for node in tree.body if isinstance(node, ast.FunctionDef)):
            assert not re.search(r"\b(self|model|module)\._[a-z]", ast.unparse(function)), function.name
