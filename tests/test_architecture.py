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
    assert upward == {("_select.py", "pl")}  # `TopicSelection.plot`
