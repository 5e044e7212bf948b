"""No module imports itself, directly or through others."""

from graphlib import TopologicalSorter

import grimp

UPPER = ("_bulk", "_checkpoint", "_cli", "_convert", "_edits", "_explore", "_repo")


def test_the_upper_packages_have_no_import_cycle():
    graph = grimp.build_graph("ckptio", exclude_type_checking_imports=True, cache_dir=None)
    modules = [module for package in UPPER for module in graph.find_descendants(f"ckptio.{package}")]
    imports = {module: graph.find_modules_directly_imported_by(module) for module in modules}
    assert "ckptio._checkpoint.checkpoint" in list(TopologicalSorter(imports).static_order())
