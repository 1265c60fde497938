"""A commissioning report as a PDF, set from its HTML page.

The page is what a machine folder keeps, so the two cannot disagree, and a stored report needs no new fit.
Only the few elements that these pages use are known. Any other element gives its text.
"""

import base64
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from html.parser import HTMLParser
from io import BytesIO
from pathlib import Path

import PIL.Image
from reportlab.platypus import Flowable, KeepTogether

from epidverify import __version__
from epidverify.core.criteria import Verdict
from epidverify.report import pdf_layout as layout
from epidverify.report.content import Column
from epidverify.report.pdf_picture import picture
from epidverify.storage import staged_folder

_WITHOUT_END = {"img", "meta", "br"}
_HEADING_PT = {"h2": 11.5, "h3": 9.5}
# Of a page, which leaves room for the headings above a picture.
_TALLEST_PICTURE = 0.88
# The place to sign is kept with so many of the parts before it.
_KEPT_WITH_SIGNATURE = 3


@dataclass
class _Element:
    tag: str
    attributes: dict[str, str | None] = field(default_factory=dict)
    children: list["_Element | str"] = field(default_factory=list)

    def find(self, *tags: str) -> Iterator["_Element"]:
        for child in self.elements:
            yield from [child] if child.tag in tags else child.find(*tags)

    @property
    def elements(self) -> list["_Element"]:
        return [child for child in self.children if isinstance(child, _Element)]

    @property
    def classes(self) -> list[str]:
        return (self.attributes.get("class") or "").split()

    @property
    def text(self) -> str:
        return "".join(child if isinstance(child, str) else child.text for child in self.children)

    @property
    def colours(self) -> layout.Colours | None:
        return next((layout.COLOURS[verdict] for verdict in Verdict if verdict in self.classes), None)


class _Tree(HTMLParser):
    def __init__(self, page: str) -> None:
        super().__init__()
        self.root = _Element("")
        self._open = [self.root]
        self.feed(page)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._open[-1].children.append(element := _Element(tag, dict(attrs)))
        if tag not in _WITHOUT_END:
            self._open.append(element)

    def handle_endtag(self, tag: str) -> None:
        if tag == self._open[-1].tag:
            self._open.pop()

    def handle_data(self, data: str) -> None:
        self._open[-1].children.append(data)


def commissioning_pdf(page: str, standing: str = "") -> bytes:
    """`page` is a report of images or of beam data. `standing`, such as DRAFT, is on every page."""
    root = _Tree(page).root
    title = " ".join(each.text for each in root.find("title"))
    # The page may be from an earlier release.
    version = re.search(r"epidverify (\S+)\. ", " ".join(each.text for each in root.find("footer")))
    story = [part for body in root.find("body") for part in _parts(body)]
    start = max(0, len(story) - _KEPT_WITH_SIGNATURE)
    while start and story[start - 1].getKeepWithNext():
        start -= 1
    story[start:] = [KeepTogether([*story[start:], layout.place_to_sign()])]
    return layout.document(
        story, title, standing, (title, "", standing), version[1] if version else __version__
    )


def write_missing_pdfs(machine: Path) -> list[Path]:
    """Give each report in a machine folder its PDF, and return the new ones. Hold the folder's lock."""
    reports = [
        page for kind in ("commissioning", "beam-data", "slabs") for page in machine.glob(f"{kind}-*.html")
    ]
    pages = [page for page in sorted(reports) if not page.with_suffix(".pdf").exists()]
    with staged_folder(machine) as stage:
        for page in pages:
            (stage / f"{page.stem}.pdf").write_bytes(commissioning_pdf(page.read_text("utf-8")))
    return [page.with_suffix(".pdf") for page in pages]


def _parts(element: _Element) -> Iterator[Flowable]:
    if element.tag == "h1":
        yield layout.text(element.text, 14, bold=True)
    elif element.tag in _HEADING_PT:
        yield layout.heading(element.text, _HEADING_PT[element.tag])
    elif colours := "banner" in element.classes and element.colours:
        lines = [layout.text(each.text, 15, True, textColor=colours[0]) for each in element.find("strong")]
        part = layout.banner(colours, [*lines, *layout.bullets(each.text for each in element.find("li"))])
        part.spaceBefore = 8
        yield part
    elif element.tag == "ul":
        yield from layout.bullets((each.text for each in element.find("li")), 8.5)
    elif element.tag == "table":
        yield from _table([row.elements for row in element.find("tr")])
    elif element.tag == "img":
        yield _picture(base64.b64decode((element.attributes["src"] or "").partition(",")[2]))
    elif element.tag in ("body", "section") or "scroll" in element.classes:
        yield from (part for child in element.elements for part in _parts(child))
    elif element.tag != "footer":
        is_soft = "soft" in element.classes  # It introduces what follows.
        colour = layout.SOFT if is_soft else "#000000"
        yield layout.text(element.text, 8.5, textColor=colour, spaceAfter=3, keepWithNext=is_soft)


def _table(rows: list[list[_Element]]) -> Iterator[Flowable]:
    if not rows:
        return
    has_titles = rows[0][0].tag == "th"
    columns = [Column(cell.text if has_titles else "", "number" in cell.classes) for cell in rows[0]]
    rows = rows[has_titles:]
    marks = {
        (row, column): badge.colours
        for row, cells in enumerate(rows)
        for column, cell in enumerate(cells)
        for badge in cell.find("span")
        if badge.colours
    }
    yield layout.table(columns, [[cell.text for cell in cells] for cells in rows], marks)


def _picture(png: bytes) -> Flowable:
    width, height = PIL.Image.open(BytesIO(png)).size
    scale = min(layout.WIDTH / width, _TALLEST_PICTURE * layout.HEIGHT / height)
    return picture(png, scale * width, scale * height)
