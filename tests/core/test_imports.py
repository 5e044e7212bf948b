"""No module imports itself, directly or through others, and no two classes share a name."""

import ast
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

import ckptio


def test_there_is_no_import_cycle_even_for_types():
    graph = grimp.build_graph("ckptio", cache_dir=None)
    imports = {
        name: graph.find_modules_directly_imported_by(name) for name in graph.find_descendants("ckptio")
    }
    assert "ckptio._api.checkpoint" in list(TopologicalSorter(imports).static_order())


def test_each_class_has_a_name_of_its_own():
    trees = [ast.parse(path.read_text()) for path in Path(ckptio.__file__).parent.rglob("*.py")]
    names = Counter(
        node.name.lstrip("_") for tree in trees for node in tree.body if type(node) is ast.ClassDef
    )
    assert names["Model"] and [name for name, count in names.items() if count > 1] == []
