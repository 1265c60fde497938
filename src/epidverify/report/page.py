"""What every report shares: the HTML frame, and figures as pictures inside it.

A template extends `base.html`, sets the blocks `title` and `content`, and embeds a picture with
`<img src="{{ png | data_uri }}">`.
"""

import base64
from functools import cache
from io import BytesIO
from typing import TYPE_CHECKING

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from epidverify import __version__
from epidverify.report.text import by_direction, printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from PIL.Image import Image

DISCLAIMER = "Not a certified medical device. A qualified person must judge each result."


def render(template: str, **values: object) -> str:
    """One self-contained page. Every value is escaped."""
    return _environment().get_template(template).render(version=__version__, disclaimer=DISCLAIMER, **values)


@cache
def _environment() -> Environment:
    """It keeps the compiled templates, and compiling one takes far longer than filling it."""
    environment = Environment(
        loader=PackageLoader("epidverify.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters["data_uri"] = _data_uri
    environment.filters["isolated"] = isolated
    return environment


def isolated(text: str) -> Markup:
    """For a page's body, where an Arabic name would reverse the groups of digits in the ID after it."""
    parts = by_direction(printable(text))
    return Markup().join(Markup("<bdi>{}</bdi>").format(part) if reverse else part for part, reverse in parts)


def _data_uri(png: bytes) -> str:
    return Markup("data:image/png;base64," + base64.b64encode(png).decode())


def png_of(figure: "Figure | Image", dpi: int = 170) -> bytes:
    """Give users' text to a matplotlib figure with `parse_math=False`, or a $ in it starts a formula."""
    import PIL.Image

    if not isinstance(figure, PIL.Image.Image):
        from matplotlib.backends.backend_agg import FigureCanvasAgg

        figure.set_dpi(dpi)
        pixels, size = FigureCanvasAgg(figure).print_to_buffer()  # type: ignore[no-untyped-call]
        figure = PIL.Image.frombytes("RGBA", size, pixels).convert("RGB")
    picture = BytesIO()
    figure.save(picture, "PNG", compress_level=3)
    return picture.getvalue()
