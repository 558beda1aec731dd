"The site: its pages, its sidebar and its links."

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from website.build import main, write_sources
from website.links import find_broken_links


def read_markdown(page):
    if page.suffix == ".md":
        return page.read_text()
    cells = json.loads(page.read_text())["cells"]
    return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")


@pytest.mark.slow
def test_sidebar_lists_all_notebooks_and_links_resolve():
    pages = Path("pages").resolve()
    write_sources(pages)
    sidebar = (pages / "sidebar.yml").read_text()
    notebooks = [path.relative_to(pages).as_posix() for path in pages.rglob("*.ipynb")]
    assert len(notebooks) > 100 and [name for name in notebooks if name not in sidebar] == []
    assert "wvit.w2_squared" in (pages / "reference/wvit.md").read_text()

    links = [
        (path.relative_to(pages), link)
        for path in [*pages.rglob("*.md"), *pages.rglob("*.ipynb")]
        for link in re.findall(r"\]\((?!http)([^)#\s]+)", read_markdown(path))
    ]
    assert (
        links and [(page, link) for page, link in links if not (pages / page.parent / link).is_file()] == []
    )


def test_link_check_finds_missing_file_anchor_and_image():
    Path("site").mkdir()
    Path("outside.html").write_text("")
    Path("site/b.html").write_text('<h1 id="λ">B</h1>')
    valid_urls = ["b.html", "b.html#%CE%BB", "#", "https://example.org/x"]
    broken_urls = ["../outside.html", "b.html#gone", "c.html"]
    Path("site/a.html").write_text(
        "".join(f'<a href="{a}"></a>' for a in valid_urls + broken_urls) + '<img src="d.png">'
    )
    assert find_broken_links(Path("site")) == [("a.html", url) for url in [*broken_urls, "d.png"]]


def test_build_requires_quarto(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SystemExit, match="needs Quarto"):
        main()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("quarto"), reason="needs Quarto")
def test_built_site_has_no_broken_links():
    write_sources(Path("pages"))
    subprocess.run(["quarto", "render", "--no-execute"], cwd="pages", check=True)
    assert Path("_docs/search.json").is_file() and find_broken_links(Path("_docs")) == []
