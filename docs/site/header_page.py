"""The reference page of a header: a directive of Breathe's for each of its declarations."""

import os
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree


def definition_of(compound: str) -> ElementTree.Element:
    return ElementTree.parse(Path(os.environ["DOXYGEN_XML"], f"{compound}.xml")).getroot()[0]


def line_of(definition: ElementTree.Element) -> int:
    return int(next(definition.iterfind("location")).attrib["line"])


def directives_of(compound: ElementTree.Element) -> Iterator[tuple[int, str]]:
    """For a file or a namespace. Each comes with the line of its declaration."""
    for member in compound.iter("memberdef"):
        if member.get("kind") == "enum":  # They have no names, and follow their typedef.
            for value in member.iter("enumvalue"):
                yield line_of(member), f".. doxygenenumvalue:: {value.findtext('name')}"
        else:
            name = member.findtext("qualifiedname") or member.findtext("name")
            yield line_of(member), f".. doxygen{member.get('kind')}:: {name}"
    for inner in compound.iter("innernamespace"):
        yield from directives_of(definition_of(inner.attrib["refid"]))
    for inner in compound.iter("innerclass") if compound.get("kind") == "file" else ():
        record = definition_of(inner.attrib["refid"])
        yield line_of(record), f".. doxygen{record.get('kind')}:: {inner.text}\n   :members:"


def header_page(header: Path) -> str:
    """Breathe's own page of a file sorts by kind, which parts an options struct from its call."""
    compound = definition_of(header.name.replace("_", "__").replace(".", "_8"))
    directives = sorted(dict.fromkeys(directives_of(compound)), key=lambda each: each[0])
    return "\n\n".join(
        [
            f"{header.name}\n{'=' * len(header.name)}",
            f".. doxygenfile:: {header.name}\n   :sections: detaileddescription",
            *(directive for _, directive in directives),
        ]
    )
