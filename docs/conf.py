"""Sphinx's settings for the manual. The site loads nothing from the network, and neither does its build."""

from docutils import nodes
from latex2mathml.converter import convert

from epidverify import __version__

project = "epidverify"
release = __version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

# `$...$` and a fence of the language `math` are also what Markdown viewers render.
myst_enable_extensions = ["dollarmath"]
myst_fence_as_directive = ["math"]
myst_heading_anchors = 4

default_role = "code"
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
napoleon_use_ivar = True
add_module_names = False
maximum_signature_line_length = 90

html_theme = "furo"
html_title = f"epidverify {release}"
html_math_renderer = "mathml"
html_static_path = ["_static"]
html_css_files = ["manual.css"]
html_show_copyright = False
html_copy_source = False


def _inline_equation(writer, node):
    writer.body.append(convert(node.astext()))
    raise nodes.SkipNode


def _displayed_equation(writer, node):
    writer.body.append(f'<div class="equation">{convert(node.astext(), display="block")}</div>')
    raise nodes.SkipNode


def setup(app):
    """Equations become MathML, which browsers draw without a script."""
    app.add_html_math_renderer("mathml", (_inline_equation, None), (_displayed_equation, None))
