"""The API reference: a Markdown page for each package, read from the exported source.

nbdev's `show_doc` drops the `*` and `**` of a signature and the fields of a class, so signatures are shown as
they were written, with the comments beside their parameters.
"""

import ast
import re
from collections.abc import Iterator
from pathlib import Path
from textwrap import dedent, indent

from docstring_parser.numpydoc import parse

import wvit

Definition = ast.FunctionDef | ast.ClassDef


def list_public_definitions(body: list[ast.stmt]) -> list[Definition]:
    "Return the public functions and classes of a module or class body."
    return [node for node in body if isinstance(node, Definition) and not node.name.startswith("_")]


def render_signature(node: Definition, lines: list[str]) -> str:
    "Return a definition's source up to its body, and for a class also its fields and constructor."
    first_line = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
    source_lines = lines[first_line - 1 : max(node.body[0].lineno - 1, node.lineno)]
    for member in node.body if isinstance(node, ast.ClassDef) else ():
        if isinstance(member, ast.AnnAssign):
            source_lines += lines[member.lineno - 1 : member.end_lineno]
        elif isinstance(member, ast.FunctionDef) and member.name == "__init__":
            source_lines += lines[member.lineno - 1 : member.body[0].lineno - 1]
    return "```python\n" + dedent("\n".join(source_lines)).rstrip() + "\n```"


def render_description(node: Definition) -> Iterator[str]:
    "Yield the paragraphs of a docstring, with its numpydoc sections as lists."
    parts = parse(ast.get_docstring(node) or "")
    yield parts.description or ""
    for heading, items in {
        "Parameters": parts.params,
        "Returns": parts.many_returns,
        "Raises": parts.raises,
    }.items():
        if items:
            yield f"**{heading}**"
        for item in items:
            name = getattr(item, "arg_name", None) or getattr(item, "return_name", None)
            term = ": ".join(filter(None, [name, item.type_name]))
            yield f"- `{term}` {indent(item.description or '', '  ').strip()}"


def render_entry(name: str, node: Definition, lines: list[str], level: int) -> Iterator[str]:
    "Yield a definition's heading, signature and description, and those of its methods."
    yield f"{'#' * level} `{name}`"
    yield render_signature(node, lines)
    yield from render_description(node)
    for method in list_public_definitions(node.body) if isinstance(node, ast.ClassDef) else ():
        yield from render_entry(f"{node.name}.{method.name}", method, lines, 4)


def find_module_notebooks(root: Path) -> dict[str, Path]:
    "Map each module to the notebook that exports it, in reading order."
    notebooks = sorted(root.glob("nbs/[0-9]*/**/[0-9]*.ipynb"))
    exports = {path: re.search(r"#\| default_exp ([\w.]+)", path.read_text("utf-8")) for path in notebooks}
    return {f"wvit.{match[1]}": path.relative_to(root) for path, match in exports.items() if match}


def render_pages(root: Path) -> dict[str, str]:
    "Map each page's file name to its Markdown. The first page has the package's top-level names."
    top_level_names = {(getattr(wvit, name).__module__, name) for name in wvit.__all__}
    sections: dict[str, list[str]] = {"wvit": []}
    for module, notebook in find_module_notebooks(root).items():
        source = (root / f"{module.replace('.', '/')}.py").read_text("utf-8")
        tree, lines = ast.parse(source), source.splitlines()
        link = f"[The notebook](../{notebook.as_posix()}) explains it."
        if definitions := list_public_definitions(tree.body):
            section = sections.setdefault(".".join(module.split(".")[:2]), [])
            section += [f"## {module}", f"{(ast.get_docstring(tree) or '').rstrip('.')}. {link}"]
        for node in definitions:
            section += render_entry(node.name, node, lines, 3)
            if (module, node.name) in top_level_names:
                heading, *body_lines = render_entry(f"wvit.{node.name}", node, lines, 2)
                sections["wvit"] += [heading, link, *body_lines]
    return {f"{title}.md": "\n\n".join([f"# {title}", *texts]) + "\n" for title, texts in sections.items()}
