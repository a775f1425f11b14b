"""Imports between the sub-packages point one way."""

import ast
import sys
from importlib.util import resolve_name

from tests.fresh_process import ROOT

LAYERS = ["core", "tracing", "ranks", "steps", "executors", "arrays", "plans", "ops", "xla", "api"]
LAYERS += ["checkpoints", "layers", "jax", "torch", "benchmark", "cli"]
PACKAGE = ROOT / "te_runtime"


def imports(folder):
    """Each file with each dotted name that it imports, inside functions too."""
    for path in folder.rglob("*.py"):
        package = ".".join(path.parent.relative_to(folder.parent).parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from ((path, f"{module}.{alias.name}") for alias in node.names)


def test_every_sub_package_has_a_layer():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} <= set(LAYERS)


def test_no_layer_imports_a_later_one():
    backward = []
    for path, name in imports(PACKAGE):
        layer, (top, target, *_) = path.relative_to(PACKAGE).parts[0], f"{name}.".split(".")
        if top == "te_runtime" and layer in LAYERS:
            # The top level re-exports the public functions, so only what follows may import it.
            rank = LAYERS.index(target if target in LAYERS else "jax")
            if rank > LAYERS.index(layer):
                backward.append(f"{path.relative_to(ROOT)} imports {name}")
    assert backward == []


def test_the_layer_rules_import_no_framework():
    imported = {".".join(name.split(".")[:2]) for _, name in imports(PACKAGE / "layers")}
    others = {name for name in imported if name.partition(".")[0] not in sys.stdlib_module_names}
    assert others == {
        f"te_runtime.{layer}" for layer in ("core", "tracing", "ops", "api", "layers")
    }


def test_the_bindings_need_only_the_standard_library_and_pathfinder():
    imported = {name.partition(".")[0] for _, name in imports(ROOT / "bindings" / "te_bindings")}
    assert imported - sys.stdlib_module_names == {"te_bindings", "cuda"}
