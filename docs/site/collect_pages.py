"""Writes the site's sources to a folder: the manual, and a page for each file that it links to.

In docs/ the links are those of the repository. Here a link to a header or a public module is
turned to its reference, and a link to any other file to a page that shows it.
"""

import os
import re
import shutil
import sys
from pathlib import Path

from header_page import header_page

ROOT = Path(__file__).resolve().parents[2]
DOCS, HEADERS, PACKAGES = ROOT / "docs", ROOT / "capi/include", ROOT / "python"
MODULE_PAGES = DOCS / "site/reference"
PICTURES = (".png", ".svg")
LANGUAGES = {".c": "c", ".cc": "cpp", ".h": "cpp", ".py": "python", ".sh": "bash", ".yml": "yaml"}
# Code is matched too, so that what looks like a link inside it is left alone.
LINK = re.compile(r"^```.*?^```|`[^`]*`|(?<=\]\()(?![a-z]+:)(?P<path>[^)#\s]+)", re.S | re.M)


def page_of(file: Path) -> Path:
    """Where a file of the repository goes among the sources."""
    if file.is_relative_to(DOCS) and file.suffix in (".md", *PICTURES):
        return file.relative_to(DOCS)
    if file.is_relative_to(HEADERS) and file.is_file():
        return Path("reference", f"{file.name}.rst")
    if file.is_relative_to(PACKAGES):
        module = ".".join(file.relative_to(PACKAGES).with_suffix("").parts)
        if (page := MODULE_PAGES / f"{module.removesuffix('.__init__')}.rst").exists():
            return Path("reference", page.name)
    path = Path("files", file.relative_to(ROOT))
    return path if file.suffix in (".md", *PICTURES) else Path(f"{path}.rst")


def listing_page(file: Path) -> str:
    title = f"``{file.relative_to(ROOT)}``"
    text = "\n".join(sorted(os.listdir(file))) if file.is_dir() else file.read_text()
    body = "".join(f"   {line}\n" for line in text.splitlines())
    language = LANGUAGES.get(file.suffix, "text")
    head = f":orphan:\n:nosearch:\n\n{title}\n{'=' * len(title)}"
    return f"{head}\n\n.. code-block:: {language}\n\n{body}"


def menus_of(text: str) -> str:
    """For the sidebar. Each section lists the pages with which the rows of its table begin."""
    menus = ""
    for section in text.split("\n## ")[1:]:
        pages = "\n".join(re.findall(r"^\| \[.*?\]\((.*?)\)", section, re.M))
        menus += f"\n```{{toctree}}\n:hidden:\n:caption: {section.splitlines()[0]}\n{pages}\n```\n"
    return menus


def markdown_page(file: Path, sources: Path) -> str:
    def turn(match: re.Match[str]) -> str:
        if match["path"] is None:
            return match[0]
        target = (file.parent / match["path"]).resolve()
        if not target.exists() or not target.is_relative_to(ROOT):
            sys.exit(f"{file.relative_to(ROOT)}: the link to {match['path']} is broken")
        collect(target, sources)
        return os.path.relpath(page_of(target), page_of(file).parent)

    text = LINK.sub(turn, file.read_text())
    if file in (DOCS / "index.md", DOCS / "reference.md"):
        return text + menus_of(text)
    return text if file.is_relative_to(DOCS) else f"---\norphan: true\n---\n{text}"


def collect(file: Path, sources: Path) -> None:
    """Writes the page of `file`, and those of the files that it links to."""
    page = sources / page_of(file)
    if page.exists():
        return
    page.parent.mkdir(parents=True, exist_ok=True)
    page.touch()  # Pages link to each other.
    if file.suffix in PICTURES:
        shutil.copy(file, page)
    elif file.suffix == ".md":
        page.write_text(markdown_page(file, sources))
    elif page.parent == sources / "reference":
        page.write_text(header_page(file))
    else:
        page.write_text(listing_page(file))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    shutil.copytree(MODULE_PAGES, folder / "reference")
    # Sphinx refuses any of these that no menu lists.
    for each in [*DOCS.glob("*.md"), *HEADERS.rglob("*.h*")]:
        collect(each, folder)
