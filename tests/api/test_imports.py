"""The one kind of import cycle that import-linter does not look for."""

import graphlib

import grimp


def test_no_module_is_in_a_cycle_with_its_own_package():
    """import-linter compares a package's children, and leaves out its `__init__`."""
    graph = grimp.build_graph("tevent", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    graphlib.TopologicalSorter(imports).prepare()  # which raises an error that names the cycle
