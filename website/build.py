"""Builds the site in `_docs/`: the notebooks, the manual, the tables and the API reference.

The sources are copied to `_proc/` at their paths in the repository, so that a relative link works on the
site, in JupyterLab and on GitHub. No notebook is executed: each shows its committed outputs.
"""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import yaml
from fastcore.nbio import read_nb, write_nb
from nbdev.frontmatter import FrontmatterProc
from nbdev.process import NBProcessor
from nbdev.processors import add_fold, populate_language, rm_export, strip_ansi

from website import reference
from website.links import find_broken_links

ROOT = Path(__file__).parent.parent
COPIED_PATTERNS = ["*.md", "CITATION.cff", "docs/*", "papers/*", "jobs/*", "weights/*.md", "figures/*/*.*"]
CHAPTER_TITLES = {"hpc": "HPC", "paper": "The paper's method", "classifier": "Your own images"}


def write_sources(source_directory: Path) -> None:
    "Create `source_directory`, and write the site's sources to it."
    source_directory.mkdir()
    for name in ("_quarto.yml", "styles.css"):
        shutil.copy(ROOT / "website" / name, source_directory)
    for path in list_tracked_files(*COPIED_PATTERNS, "nbs/**/*.ipynb"):
        destination = source_directory / path
        destination.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".ipynb":
            notebook = read_nb(ROOT / path)
            NBProcessor(
                nb=notebook, procs=[FrontmatterProc, populate_language, strip_ansi, rm_export, add_fold]
            ).process()
            write_nb(notebook, destination)
        else:
            shutil.copy(ROOT / path, destination)
    shutil.copy(ROOT / "README.md", source_directory / "index.md")  # Quarto leaves a README out

    (source_directory / "reference").mkdir()
    reference_pages = reference.render_pages(ROOT)
    for name, text in reference_pages.items():
        (source_directory / "reference" / name).write_text(text, encoding="utf-8")
    contents = build_sidebar(source_directory, [f"reference/{name}" for name in reference_pages])
    (source_directory / "sidebar.yml").write_text(yaml.dump({"website": {"sidebar": {"contents": contents}}}))


def list_tracked_files(*patterns: str) -> list[Path]:
    "Return the files that match `patterns` and are tracked by git, which excludes a user's own files."
    command = ["git", "ls-files", "-z", *(f":(glob){pattern}" for pattern in patterns)]
    return [Path(name) for name in subprocess.check_output(command, cwd=ROOT, text=True).split("\0") if name]


def build_section(directory: Path, source_directory: Path) -> dict[str, Any]:
    "Return the sidebar section for `directory`, sorted by file name."
    name = directory.name.lstrip("0123456789_")
    contents = [
        build_section(path, source_directory)
        if path.is_dir()
        else path.relative_to(source_directory).as_posix()
        for path in sorted(directory.iterdir())
        if path.is_dir() or path.suffix in (".ipynb", ".md")
    ]
    return {"section": CHAPTER_TITLES.get(name, name.capitalize()), "contents": contents}


def build_sidebar(source_directory: Path, reference_pages: list[str]) -> list[Any]:
    chapters = sorted(path for path in (source_directory / "nbs").iterdir() if path.is_dir())
    return [
        {"text": "Overview", "href": "index.md"},
        {"text": "A tour", "href": "nbs/index.ipynb"},
        *(build_section(directory, source_directory) for directory in chapters),
        build_section(source_directory / "papers", source_directory),
        build_section(source_directory / "docs", source_directory) | {"section": "Manual"},
        {"section": "API reference", "contents": reference_pages},
        "CHANGELOG.md",
    ]


def main() -> None:
    if not shutil.which("quarto"):
        sys.exit("The site needs Quarto on the PATH: see https://quarto.org/docs/get-started/.")
    source_directory, site = ROOT / "_proc", ROOT / "_docs"
    for directory in filter(Path.exists, (source_directory, site)):
        shutil.rmtree(directory)
    write_sources(source_directory)
    subprocess.run(["quarto", "render", "--no-execute"], cwd=source_directory, check=True)
    if broken_links := find_broken_links(site):
        sys.exit("Broken links:\n" + "\n".join(f"  {page}: {url}" for page, url in broken_links))
    print(f"Built {site}, with no broken link. To read it: python -m http.server -b localhost -d _docs")


if __name__ == "__main__":
    main()
