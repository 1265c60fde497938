"""Where an input came from."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SourceFile:
    """`name` is what messages show: a path, or `archive.zip/member`."""

    name: str
    sha256: str = ""
