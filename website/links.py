"Finds the broken links of a built site."

from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

from bs4 import BeautifulSoup, Tag


def _iter_urls(page: BeautifulSoup) -> Iterator[str]:
    tag: Tag
    for tag in page.select("[href], [src]"):
        yield str(tag.get("href") or tag.get("src") or "")


def find_broken_links(site: Path) -> list[tuple[str, str]]:
    "Return (page, URL) for each link whose file or anchor is not in `site`. External URLs are skipped."
    site = site.resolve()
    pages = {path: BeautifulSoup(path.read_bytes(), "html.parser") for path in site.rglob("*.html")}
    anchors = {path: {"", *(tag["id"] for tag in page.select("[id]"))} for path, page in pages.items()}
    broken = []
    for path, page in pages.items():
        for url in _iter_urls(page):
            parts = urlsplit(url)
            if parts.scheme:
                continue
            target = (path.parent / unquote(parts.path)).resolve() if parts.path else path
            target = target / "index.html" if target.is_dir() else target
            exists = target.is_relative_to(site) and target.is_file()
            if not exists or unquote(parts.fragment) not in anchors.get(target, {""}):
                broken.append((path.relative_to(site).as_posix(), url))
    return sorted(set(broken))
