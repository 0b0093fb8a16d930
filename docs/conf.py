"""Builds offline, with `sphinx-build -W docs docs/_build`."""

from pathlib import Path

from deltatopic_scvi import __version__

project = "deltatopic-scvi"
release = __version__

extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
templates_path = ["_templates"]
default_role = "literal"

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "off"

autodoc_typehints = "none"  # numpy's aliases expand to several lines each
autosummary_ignore_module_all = False
napoleon_custom_sections = ["Returns"]  # ours are prose, which napoleon would take for types
napoleon_use_ivar = True
napoleon_use_param = False  # keeps parameters that share a description together

html_theme = "furo"
html_title = f"{project} {release}"
html_static_path = ["_static"]
html_css_files = ["tables.css"]
html_show_copyright = False
toc_object_entries_show_parents = "hide"


def copy_tutorials(app):
    """Sphinx reads only its own folder, so the notebooks are copied in, with their links to it mended."""
    target = Path(app.srcdir, "generated", "tutorials")
    target.mkdir(parents=True, exist_ok=True)
    for notebook in Path(__file__).parents[1].glob("tutorials/*.ipynb"):
        text = notebook.read_text(encoding="utf-8").replace("](../docs/", "](../../")
        (target / notebook.name).write_text(text, encoding="utf-8")


def setup(app):
    app.connect("builder-inited", copy_tutorials)
