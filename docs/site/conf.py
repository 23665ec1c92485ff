"""Sphinx's settings. build.sh runs it."""

import os

project = html_title = "fusecomm"
extensions = [
    "autoapi.extension",
    "breathe",
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "public_names",
    "require_descriptions",
]

myst_heading_anchors = 6
smartquotes_action = "D"  # Dashes only: most quotation marks here are Python's.
default_role = "code"
highlight_language = "text"
maximum_signature_line_length = 90
toc_object_entries_show_parents = "hide"

# AutoAPI parses the package, so that the site needs neither a build nor PyTorch.
autoapi_dirs = [os.path.abspath("../../python/fusecomm")]
autoapi_generate_api_docs = False
suppress_warnings = ["autoapi.python_import_resolution"]  # See public_names.py.
autodoc_default_options = {"members": True, "undoc-members": True}
autodoc_member_order = "bysource"
napoleon_use_ivar = True
python_use_unqualified_type_names = True

breathe_projects = {project: os.environ["DOXYGEN_XML"]}
breathe_default_project = project
breathe_domain_by_extension = {"h": "c", "hpp": "cpp"}
breathe_show_include = False
breathe_show_enumvalue_initializer = True

html_theme = "furo"
html_static_path = ["style.css"]
html_css_files = ["style.css"]
html_copy_source = html_show_copyright = False
