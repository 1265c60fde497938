"""How long steps say where they are."""

from collections.abc import Callable

# Called with what is being done, the steps finished and the steps in all.
Progress = Callable[[str, int, int], None]


def silent(task: str, done: int, total: int) -> None:
    """The progress callback that shows nothing."""
