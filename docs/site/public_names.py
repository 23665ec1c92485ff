"""A Sphinx extension that gives Python's objects the names under which programs import them."""

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment

# These packages import some names only on first use, which AutoAPI cannot follow.
LOADED_FROM = {"fusecomm": "fusecomm.communicator", "fusecomm.torch": "fusecomm.torch._training"}


def add_exports(app: Sphinx) -> None:
    objects = app.env.autoapi_all_objects
    for package, module in LOADED_FROM.items():
        for name in objects[package].all:
            if f"{package}.{name}" not in objects:
                objects[f"{package}.{name}"] = objects[f"{module}.{name}"]


def shorten(
    app: Sphinx, env: BuildEnvironment, reference: nodes.Element, text: nodes.Element
) -> nodes.Element | None:
    """A type in a signature is shown without the internal module that defines it."""
    target = reference["reftarget"]
    is_ours = reference.get("refdomain") == "py" and target.startswith("fusecomm.")
    return nodes.inline("", target.rpartition(".")[2]) if is_ours else None


def setup(app: Sphinx) -> None:
    app.connect("builder-inited", add_exports, priority=900)  # After AutoAPI has parsed.
    app.connect("missing-reference", shorten)
