"""The pairing of training targets with images, in the terminal."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.table import Table

from epidverify.cli.common import out
from epidverify.cli.output import plain, say

if TYPE_CHECKING:
    from epidverify.learn.targets import TargetRow


def show_targets(rows: Sequence["TargetRow"]) -> None:
    """The pairs, and then what stayed unpaired and why."""
    pairs = [row for row in rows if row.reason is None]
    if pairs:
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for title in ("Target", "Image", "Beam", "Paired by", "Likeness", "Lead"):
            table.add_column(title, overflow="fold")
        for row in pairs:
            scores = ("–" if score is None else f"{score:.3f}" for score in (row.likeness, row.margin))
            cells = (row.file, row.image, row.beam_number, row.method, *scores)
            table.add_row(*(plain(str(cell)) for cell in cells))
        out.print(table)
    for stated in dict.fromkeys(stated for row in pairs for stated in row.stated_by_user):
        say(f"On your word: {stated}")
    for row in rows:
        if row.reason:
            say(f"Not used: {row.file or row.image}: {row.reason}", "yellow")
