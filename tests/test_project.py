"Conventions of the notebooks and docs that the site depends on."

import ast
import json
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def find_paths(pattern):
    paths = sorted(path for path in ROOT.glob(pattern) if ".ipynb_checkpoints" not in path.parts)
    assert paths, f"nothing matches {pattern}"
    return paths


def read_markdown_cells(path):
    cells = json.loads(path.read_text())["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown"]


def iter_undocumented_names(node, name):
    "Yield the name of `node`, and of each public definition in it, if it has no docstring."
    if not ast.get_docstring(node):
        yield name
    for member in () if isinstance(node, ast.FunctionDef) else node.body:
        if isinstance(member, ast.FunctionDef | ast.ClassDef) and not member.name.startswith("_"):
            yield from iter_undocumented_names(member, f"{name}.{member.name}")


def test_index_links_every_notebook():
    index_text = "\n".join(read_markdown_cells(ROOT / "nbs/index.ipynb"))
    notebooks = [*find_paths("nbs/[0-9]*/**/*.ipynb"), *find_paths("nbs/experiments/*.ipynb")]
    assert [path.name for path in notebooks if f"{path.name})" not in index_text] == []


def test_relative_links_resolve():
    pages = {
        path: path.read_text()
        for pattern in ("*.md", "docs/*.md", "papers/*.md")
        for path in find_paths(pattern)
    }
    pages |= {path: "\n".join(read_markdown_cells(path)) for path in find_paths("nbs/**/*.ipynb")}
    links = [
        (path, link) for path, text in pages.items() for link in re.findall(r"\]\((?!http)([^)#]+)", text)
    ]
    assert [(path.name, link) for path, link in links if not (path.parent / link).exists()] == []


def test_public_definitions_have_docstrings():
    paths = [path for path in find_paths("wvit/**/*.py") if path.stem != "_modidx"]
    trees = [(tree, path.stem) for path in paths if (tree := ast.parse(path.read_text())).body]
    assert [name for tree, stem in trees for name in iter_undocumented_names(tree, stem)] == []


def test_first_cell_has_only_title_and_description():
    "nbdev drops any other text of the first cell from the site."
    first_cells = {path.name: read_markdown_cells(path)[0] for path in find_paths("nbs/**/*.ipynb")}
    assert [name for name, text in first_cells.items() if not re.fullmatch(r"# .+\n\n> .+", text)] == []


def test_notebooks_are_numbered_consecutively():
    notebooks = find_paths("nbs/[0-9]*/**/*.ipynb")
    for directory in {path.parent for path in notebooks}:
        prefixes = [path.name.partition("_")[0] for path in notebooks if path.parent == directory]
        assert prefixes == [f"{index + 1:02}" for index in range(len(prefixes))], directory.name
