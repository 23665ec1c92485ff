"""`./dev docs` refuses a spoiled copy of the checkout, and its site needs no other host."""

import re
import shutil
import subprocess

import pytest
from manual import ROOT


@pytest.fixture
def checkout(tmp_path):
    listed = subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard"], cwd=ROOT)
    for name in listed.decode().splitlines():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    return tmp_path


def replace(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new, 1))


def refusal_of(checkout):
    built = subprocess.run([checkout / "dev", "docs"], capture_output=True, text=True)
    assert built.returncode != 0
    return built.stderr


def test_the_site_has_what_it_links_to_and_loads_nothing_else(checkout):
    subprocess.run([checkout / "dev", "docs"], check=True)
    pages = list((checkout / "site").rglob("*.html"))
    assert checkout / "site/files/examples/gradient_sync.c.html" in pages
    for page in pages:
        for tag, url in re.findall(r'<(\w+) [^>]*?(?:href|src)="([^"#?]+)', page.read_text()):
            is_elsewhere = tag == "a" and "://" in url
            assert is_elsewhere or (page.parent / url).exists(), (page, url)


def test_a_link_to_no_file_is_refused(checkout):
    replace(checkout / "docs/index.md", "(install.md)", "(gone.md)")
    assert "the link to gone.md is broken" in refusal_of(checkout)


def test_undescribed_parts_of_a_header_are_refused(checkout):
    header = checkout / "capi/include/fusecomm/grid.h"
    replace(header, " * @param world_size The number of ranks in the grid.\n", "")
    replace(header, "/**< The stages of one pipeline. */", "")
    replace(header, "/**< The number of pipeline stages. Default: 1. */", "")
    refusal = refusal_of(checkout)
    for name in ("'world_size'", "FUSECOMM_AXIS_PP", "Member pp"):
        assert name in refusal


def test_broken_anchors_and_undescribed_names_are_refused(checkout):
    replace(checkout / "docs/index.md", "(install.md)", "(install.md#no-such-heading)")
    replace(checkout / "capi/include/fusecomm/queue.h", "@param queue The queue, or NULL.", "")
    package = checkout / "python/fusecomm"
    replace(package / "sync.py", "average: bool = True,", "average: bool = True, novel: int = 0,")
    replace(package / "sync.py", "    def finish(", "    def bare(self): ...\n    def finish(")
    replace(package / "jax/__init__.py", '["initialize"]', '["initialize", "_meet"]')
    refusal = refusal_of(checkout)
    for complaint in (
        "no-such-heading",
        "fusecomm_queue_destroy's argument queue has no description",
        "Sync's argument novel has no description",
        "bare has no description",
        "_meet is missing from the reference",
    ):
        assert complaint in refusal
