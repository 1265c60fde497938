"""The table in which a user says which beam each dose file is of."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from epidverify.formats.doses.beam_doses import DoseFile, UnusableDose
from epidverify.formats.options import entry_for
from epidverify.formats.table import Row, read_table


@dataclass(frozen=True, eq=False)
class DoseRow:
    """It names an image, or a beam's number. `plan` may be left out where no other has that number."""

    row: Row
    file: str
    image: str
    plan: str
    beam: int | None

    def names(self, plan_names: Collection[str], beam_number: int, images: Sequence[str]) -> bool:
        return (
            self.beam in (None, beam_number)
            and (not self.plan or any(entry_for(name, [self.plan]) for name in plan_names))
            and (not self.image or any(entry_for(image, [self.image]) for image in images))
        )


def read_dose_table(path: Path) -> list[DoseRow]:
    """The columns are file,image or file,plan,beam. A file that serves several beams has a row for each."""
    rows = []
    for row in read_table(path, ["file"], ["image", "plan", "beam"]):
        beam = row.number("beam") if row.text("beam") else None
        if beam is None and not row.text("image"):
            raise row.error("it names no beam: fill in a column image, or the columns plan and beam")
        if beam is not None and not beam.is_integer():
            raise row.error(f"beam is {beam:g}: give the beam's number in the plan")
        number = None if beam is None else int(beam)
        rows.append(DoseRow(row, row.text("file"), row.text("image"), row.text("plan"), number))
    return rows


def rows_by_file(
    rows: Sequence[DoseRow], files: Sequence[DoseFile], unusable: Sequence[UnusableDose]
) -> dict[str, list[DoseRow]]:
    """Each row must name exactly one of the files: a slip would leave its beam to be paired by content."""
    names = {file.source.name: (file.source.name, *file.copies) for file in files}
    names |= {file.name: (file.name,) for file in unusable}
    by_file = defaultdict(list)
    for row in rows:
        named = [name for name, own in names.items() if any(entry_for(each, [row.file]) for each in own)]
        if not named:
            raise row.row.error(f"there is no dose or array file {row.file}: correct it, or remove the row")
        if len(named) > 1:
            raise row.row.error(f"{row.file} fits both {named[0]} and {named[1]}: add its folder")
        by_file[named[0]].append(row)
    return dict(by_file)
