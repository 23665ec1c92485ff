"""A Sphinx extension that warns of every public name and argument without a description."""

import re
from collections.abc import Iterator
from typing import Any

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.util import logging

logger = logging.getLogger(__name__)


def arguments_of(signature: nodes.Element) -> Iterator[str]:
    for parameter in signature.findall(addnodes.desc_parameter):
        # In C a type comes first, but that is a link.
        names = parameter.findall(addnodes.desc_sig_name)
        own = [each.astext() for each in names if each.parent is parameter]
        yield from re.findall(r"\w+", own[0]) if own else ()


def described_in(content: nodes.Element) -> dict[str, nodes.field]:
    """The field that describes each argument or attribute."""
    fields: dict[str, nodes.field] = {}
    for listing in content.children:
        for field in () if isinstance(listing, addnodes.desc) else listing.findall(nodes.field):
            kind, *names = re.findall(r"\w+", field[0].astext())
            if kind in ("param", "ivar") and field[1].astext().strip():
                fields |= dict.fromkeys(names, field)
    return fields


def list_one_by_one(arguments: list[str], fields: dict[str, nodes.field]) -> None:
    """Doxygen's `@param a,b` becomes a field for each, in the order of the signature."""
    listing = fields[arguments[0]].parent
    listing[:] = [
        nodes.field("", nodes.field_name("", f"param {name}"), fields[name][1].deepcopy())
        for name in arguments
    ]


def check_object(app: Sphinx, domain: str, kind: str, content: addnodes.desc_content) -> None:
    signatures = [each for each in content.parent if isinstance(each, addnodes.desc_signature)]
    name = next(signatures[0].findall(addnodes.desc_name)).astext()
    arguments = list(dict.fromkeys(each for one in signatures for each in arguments_of(one)))
    fields = described_in(content)
    own_text = (each.astext() for each in content if not isinstance(each, addnodes.desc))
    if not "".join(own_text).strip() and kind != "namespace":
        logger.warning("%s has no description", name, location=app.env.docname)
    missing = [each for each in arguments if each not in fields]
    for each in missing:
        logger.warning("%s's argument %s has no description", name, each, location=app.env.docname)
    if domain != "py" and arguments and not missing:
        list_one_by_one(arguments, fields)


def is_described_by_class(app: Sphinx, what: str, name: str, member: Any, *_: Any) -> bool | None:
    """An attribute that its class's docstring describes needs no entry of its own."""
    owner = app.env.autoapi_all_objects[member.id.rpartition(".")[0]]
    entry = re.search(rf"^:(ivar|param) {name}:|^ +{name}: ", owner.docstring, re.M)
    return True if entry and member.type == "attribute" else None


def check_exports(app: Sphinx, env: BuildEnvironment) -> None:
    """Every name in the `__all__` of a module that has a page must be on it."""
    for page in env.found_docs:
        module = env.autoapi_all_objects.get(page.removeprefix("reference/"))
        for name in (module and module.all) or ():
            if f"{module.name}.{name}" not in env.domains["py"].objects:
                logger.warning("%s is missing from the reference", name, location=page)


def setup(app: Sphinx) -> None:
    app.connect("object-description-transform", check_object)
    app.connect("autodoc-skip-member", is_described_by_class)
    app.connect("env-check-consistency", check_exports)
