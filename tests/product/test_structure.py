"""What keeps the package easy to extend."""

import ast
import graphlib
import re

import grimp
import pytest
from helpers import ROOT

PACKAGE = ROOT / "swinvit"
# What only a contract's own implementations may ask, and where those are.
QUESTIONS = {
    "a model's class": (r"isinstance\(.*\b(ViT|Swin|SwinV2|Baseline|Custom)(Config)?\b|\.family\b", "models/"),
    "an objective's name": (r"objective (==|!=|in|not in) ", "objectives/"),
    "the ZeRO stage": (r"\.zero (==|!=|<|>|<=|>=|in) |if (not )?[\w.]*\.zero\b", ("parallel/", "recipe/schema.py")),
}


def test_no_module_imports_itself_by_any_route():
    graph = grimp.build_graph("swinvit", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


@pytest.mark.parametrize("question", QUESTIONS)
def test_only_a_contracts_own_code_asks_which_kind_it_has(question):
    pattern, room = QUESTIONS[question]
    asking = {str(path.relative_to(PACKAGE)) for path in PACKAGE.rglob("*.py") if re.search(pattern, path.read_text())}
    assert [name for name in asking if not name.startswith(room)] == []


@pytest.mark.parametrize("folder", ["benchmarks", "launch", "docs"])
def test_scripts_import_only_names_that_exist(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("swinvit"):
                exec(ast.unparse(node), {})
