"""Every relative link of the README, the changelog and the docs leads to a file and a heading."""

import re
from collections import Counter
from urllib.parse import unquote, urlsplit

import pytest
from manual import DOCS, ROOT, tokens_of

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]


def anchors_of(page):
    """As GitHub makes them of headings."""
    tokens, seen = tokens_of(page), Counter()
    for opening, inline in zip(tokens, tokens[1:], strict=False):
        if opening.type == "heading_open":
            text = "".join(each.content for each in inline.children)
            slug = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
            yield f"{slug}-{seen[slug]}" if seen[slug] else slug
            seen[slug] += 1


def links_of(page):
    """Each relative one as it is written, with the file and the anchor that it leads to."""
    for token in tokens_of(page):
        for each in token.children or ():
            link = each.attrGet("href") or each.attrGet("src")
            if link and not (url := urlsplit(link)).scheme:
                target = page.parent / unquote(url.path) if url.path else page
                yield link, target, unquote(url.fragment)


def broken_links(page):
    return [
        link
        for link, target, anchor in links_of(page)
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_resolve(page):
    assert broken_links(page) == []


def test_the_index_lists_every_page():
    listed = {target for _, target, _ in links_of(DOCS / "index.md")}
    assert set(DOCS.glob("*.md")) - listed == {DOCS / "index.md"}


def test_broken_links_are_found(tmp_path):
    (tmp_path / "other.md").write_text("# A rank's `death`?\n```sh\n# comment\n```\n")
    (page := tmp_path / "page.md").write_text(
        "# Top\n# Top\n[a](other.md#a-ranks-death) [b](#top-1) [c](https://example.org)\n\n"
        "| [d](other.md#comment) | [e](#top-2) |\n|---|---|\n| [f](gone.md) | ![g](gone.png) |\n"
    )
    assert broken_links(page) == ["other.md#comment", "#top-2", "gone.md", "gone.png"]
