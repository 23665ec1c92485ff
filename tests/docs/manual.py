"""The manual's pages, parsed."""

from pathlib import Path

from markdown_it import MarkdownIt

# The checkout, even under Bazel: pages link to and quote files all over it.
ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"


def tokens_of(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())
