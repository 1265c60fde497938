"""What `predict` and `convert` return."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Written:
    """One beam or image: its RT Dose, or the `cause` of there being none. A `skipped` one needs none."""

    subject: str
    file: Path | None = None
    cause: str | None = None
    skipped: bool = False
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def failed(self) -> bool:
        return self.file is None and not self.skipped
