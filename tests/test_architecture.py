"The import graph: package layers, import cycles and declared dependencies."

import ast
import graphlib
import json
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from importlib.util import resolve_name
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent
MODULE_PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.glob("wvit/**/*.py")
    if path.stem != "_modidx"
}

UTILITIES = {"config", "device", "errors", "files", "progress", "resources", "seeding", "serialization"}
LIBRARY = UTILITIES | {"migration", "nn", "data", "eval", "train", "methods"}
ALLOWED_IMPORTS = {
    **dict.fromkeys(UTILITIES, UTILITIES),
    "migration": {"errors", "files", "serialization"},
    "nn": {"errors", "resources", "serialization"},
    "data": UTILITIES,
    "eval": UTILITIES | {"nn", "data"},
    "train": UTILITIES | {"migration", "nn", "data", "eval"},
    "methods": LIBRARY,
    "classifier": LIBRARY,
    "study": LIBRARY,
    "bench": LIBRARY | {"study"},
    "report": UTILITIES | {"nn", "data", "eval", "study"},
    "cli": LIBRARY | {"wvit", "classifier", "study", "bench", "report"},
    "__main__": {"cli"},
    "wvit": LIBRARY | {"classifier", "study"},
}


def iter_imported_names(source, package=""):
    "Yield the absolute name of each import in `source`, including deferred and `TYPE_CHECKING` imports."
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def read_imported_names(path):
    if path.suffix == ".py":
        return set(iter_imported_names(path.read_text(), ".".join(path.relative_to(ROOT).parts[:-1])))
    cells = [cell for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]
    sources = [
        re.sub(r"(?m)^[%!].*", "", "".join(cell["source"])) for cell in cells
    ]  # without IPython magics
    return {name for source in sources for name in iter_imported_names(source)}


def get_layer(module):
    return module.removeprefix("wvit.").partition(".")[0]


@pytest.fixture(scope="module")
def import_graph():
    "Map each module of wvit to the modules of wvit that it imports."
    return {
        module: {
            name if name in MODULE_PATHS else name.rpartition(".")[0]
            for name in read_imported_names(path)
            if name.partition(".")[0] == "wvit"
        }
        for module, path in MODULE_PATHS.items()
    }


def test_deferred_and_relative_imports_are_detected():
    source = "from . import a\ndef f():\n    import os.path\n    from ..b import c"
    assert set(iter_imported_names(source, "wvit.x")) == {"wvit.x.a", "os.path", "wvit.b.c"}


def test_modules_import_only_lower_layers(import_graph):
    assert {get_layer(module) for module in import_graph} == set(ALLOWED_IMPORTS)
    violations = [
        f"{module} imports {imported}"
        for module, imports in import_graph.items()
        for imported in imports
        if get_layer(imported) not in {get_layer(module), *ALLOWED_IMPORTS[get_layer(module)]}
    ]
    assert violations == []


def test_import_graph_is_acyclic(import_graph):
    order = graphlib.TopologicalSorter(import_graph).static_order()  # raises CycleError with the cycle
    assert set(order) == set(MODULE_PATHS)


@pytest.mark.parametrize(
    ("patterns", "extras"),
    [
        (["wvit/**/*.py"], ["onnx"]),
        (["tests/*.py", "website/*.py", "nbs/**/[!.]*.ipynb"], ["mpi", "onnx", "dev"]),
    ],
    ids=["package", "development"],
)
def test_imported_distributions_are_declared(patterns, extras):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = project["dependencies"] + [
        requirement for extra in extras for requirement in project["optional-dependencies"][extra]
    ]
    declared = {canonicalize_name(Requirement(requirement).name) for requirement in requirements}
    paths = [path for pattern in patterns for path in ROOT.glob(pattern)]
    imported = {name.partition(".")[0] for path in paths for name in read_imported_names(path)}
    # torch installs its own version of Triton on the platforms that have it.
    exempt = {
        "wvit",
        "website",
        "triton",
        *("lightning", "torch_uncertainty", "torchcp"),  # only in the speed study's skipped cells
        *sys.stdlib_module_names,
        *(path.stem for path in ROOT.glob("tests/*.py")),
    }
    distributions = packages_distributions()
    undeclared = [
        name
        for name in imported - exempt
        if declared.isdisjoint(map(canonicalize_name, distributions.get(name, [])))
    ]
    assert undeclared == []


@pytest.mark.slow
def test_networks_and_losses_import_without_fastai_or_pandas():
    code = "import sys, wvit.nn, wvit.train.losses; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert modules & {"torch", "fastai", "nbdev", "pandas"} == {"torch"}
