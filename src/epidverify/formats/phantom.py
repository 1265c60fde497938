"""The set-up that a dose must have been calculated or measured in, and the user's word on it."""

from dataclasses import dataclass

from epidverify.formats.dicom import Unusable

DEPTH_MM = 50.0
# This much more water takes about 0.5 % of the dose.
AGREEMENT_MM = 1.5


class UnstatedError(Unusable):
    """The dose may be of use once the user gives its SSD or depth."""


@dataclass(frozen=True)
class StatedSetup:
    """It fills gaps, and never overrides what a file states. `option` starts the options' names."""

    ssd_mm: float | None = None
    depth_mm: float | None = None
    gy_per_unit: float | None = None
    option: str = "--reference"


@dataclass(frozen=True)
class Setup:
    """`from_user` is true where the file left either length to the user."""

    ssd_mm: float
    depth_mm: float
    from_user: bool


def agreed_mm(name: str, of_file_mm: float | None, of_user_mm: float | None, option: str) -> float:
    """The SSD or the depth, from whichever of the two states it."""
    if of_file_mm is None:
        if of_user_mm is None:
            raise UnstatedError(f"it does not state its {name}: give it in mm with {option}-{name.lower()}")
        return of_user_mm
    if of_user_mm is not None and abs(of_file_mm - of_user_mm) > AGREEMENT_MM:
        raise Unusable(
            f"its {name} is {of_file_mm:.0f} mm, and {option}-{name.lower()} says {of_user_mm:g} mm: "
            "correct whichever is wrong"
        )
    return of_file_mm


def settled_setup(ssd_mm: float | None, depth_mm: float | None, stated: StatedSetup) -> Setup:
    """From what a file states, and the user's word for the rest."""
    if {ssd_mm, depth_mm, stated.ssd_mm, stated.depth_mm} == {None}:
        raise UnstatedError(
            f"it states no SSD or depth: give them in mm with {stated.option}-ssd and {stated.option}-depth"
        )
    return Setup(
        agreed_mm("SSD", ssd_mm, stated.ssd_mm, stated.option),
        agreed_mm("depth", depth_mm, stated.depth_mm, stated.option),
        from_user=ssd_mm is None or depth_mm is None,
    )


def check_setup(setup: Setup, sad_mm: float) -> None:
    """Refuse any plane but the one that images are converted to."""
    wanted_mm = sad_mm - DEPTH_MM
    apart_mm = (setup.ssd_mm - wanted_mm, setup.depth_mm - DEPTH_MM, setup.ssd_mm + setup.depth_mm - sad_mm)
    if not all(abs(mm) <= AGREEMENT_MM for mm in apart_mm):
        raise Unusable(
            f"it lies {setup.depth_mm:.0f} mm deep at an SSD of {setup.ssd_mm:.0f} mm: a dose "
            f"{DEPTH_MM:g} mm deep at an SSD of {wanted_mm:g} mm is needed, through the isocentre"
        )
