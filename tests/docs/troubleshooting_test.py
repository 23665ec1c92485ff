"""Every message that docs/troubleshooting.md quotes is still in the source."""

import re

import pytest
from manual import DOCS, ROOT, tokens_of

PATTERNS = [
    *(f"{folder}/**/*.cc" for folder in ("capi", "comm", "fusion", "pipeline", "sharp", "tools")),
    "python/fusecomm/**/*.py",
    "third_party/env/*.sh",
]


def messages():
    """The first cell of each row below a table's head."""
    tokens = tokens_of(DOCS / "troubleshooting.md")
    for row, cell, inline in zip(tokens, tokens[1:], tokens[2:], strict=False):
        if (row.type, cell.type) == ("tr_open", "td_open"):
            (code,) = inline.children
            yield code.content


def text_of(source):
    """Without lines of comment, and with string literals that follow each other joined."""
    code = re.sub(r"^\s*(//|#).*", "", source.read_text(), flags=re.M)
    return re.sub(r'",?\s+f?"', "", code)


SOURCES = [text_of(source) for pattern in PATTERNS for source in ROOT.glob(pattern)]
MESSAGES = list(messages())
assert MESSAGES


@pytest.mark.parametrize("message", MESSAGES)
def test_one_file_has_all_of_the_message(message):
    pieces = message.split("…")
    is_found = any(all(piece in text for piece in pieces) for text in SOURCES)
    assert is_found, f"no source file says: {message}"
