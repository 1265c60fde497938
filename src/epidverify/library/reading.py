"""Reading plans, images, doses and machines into memory, as the commands read them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, overload

from epidverify.core.errors import InputError
from epidverify.core.image import PortalImage
from epidverify.core.plan import Plan
from epidverify.core.planes import Dose
from epidverify.formats.discovery import Inventory
from epidverify.formats.doses.read import Cut, DosePlane, in_gray
from epidverify.formats.inputs import find_inputs
from epidverify.formats.kinds import KINDS, Kind
from epidverify.formats.options import NO_OPTIONS, ReadOptions
from epidverify.library.arguments import StrPath, as_path, checked, is_many
from epidverify.machine import folder as machine_folder
from epidverify.machine.folder import StoredMachine

T = TypeVar("T")


@overload
def read_plan(path: StrPath, options: ReadOptions = ...) -> Plan: ...  # type: ignore[overload-overlap]
@overload
def read_plan(path: Iterable[StrPath], options: ReadOptions = ...) -> list[Plan]: ...
def read_plan(path: StrPath | Iterable[StrPath], options: ReadOptions = NO_OPTIONS) -> Plan | list[Plan]:
    """Read an RT Plan.

    Parameters
    ----------
    path
        A file, folder or archive that holds one plan. A list of them gives a list of all their plans.
    options
        What the files leave open, such as the beam quality.

    Returns
    -------
    Plan or list of Plan
        A beam that cannot be predicted is not in `beams`, but in `excluded` with the reason.

    Raises
    ------
    InputError
        If there is no plan, if one path holds several, or if a file that may be a plan is damaged.

    Examples
    --------
    >>> plan = epidverify.read_plan("export")
    >>> [(beam.number, beam.meterset_mu) for beam in plan.beams]
    [(1, 100.0)]
    """
    return _read(path, options, "plan", lambda found: found.plans)


@overload
def read_image(path: StrPath, options: ReadOptions = ...) -> PortalImage: ...  # type: ignore[overload-overlap]
@overload
def read_image(path: Iterable[StrPath], options: ReadOptions = ...) -> list[PortalImage]: ...
def read_image(
    path: StrPath | Iterable[StrPath], options: ReadOptions = NO_OPTIONS
) -> PortalImage | list[PortalImage]:
    """Read a portal image. A `scale-factors.csv` beside it is used, as by the commands.

    Parameters
    ----------
    path
        A file, folder or archive that holds one image. A list of them gives a list of all their images.
    options
        What the files leave open, such as Elekta's scale factor.

    Returns
    -------
    PortalImage or list of PortalImage
        The header is in `acquisition`, and the pixels are in `signal`, with row 0 at −y.

    Raises
    ------
    InputError
        If there is no image, if one path holds several, or if a file that may be a delivery is unusable.

    Examples
    --------
    >>> images = epidverify.read_image(["export"])
    >>> [image.acquisition.beam_number for image in images]
    [1]
    """
    return _read(path, options, "image", lambda found: [image.load() for image in found.images])


@overload
def read_dose(path: StrPath, cut: Cut | None = ...) -> Dose: ...  # type: ignore[overload-overlap]
@overload
def read_dose(path: Iterable[StrPath], cut: Cut | None = ...) -> list[Dose]: ...
def read_dose(path: StrPath | Iterable[StrPath], cut: Cut | None = None) -> Dose | list[Dose]:
    """Read a plane from an RT Dose, or a Monaco or XiO plane, in Gy as the file has it.

    Parameters
    ----------
    path
        A file, folder or archive that holds one dose. A list of them gives a list.
    cut
        The plane of a volume, as in `Cut("y", 50)`.

    Returns
    -------
    Dose or list of Dose
        In the file's coordinates, and not divided by the number of fractions.

    Raises
    ------
    InputError
        If the dose is relative, is a volume and has no `cut`, or is a detector array's measurement.

    Examples
    --------
    >>> epidverify.read_dose("dose.dcm").grid.dx_mm
    1.0
    """
    # Imported here, since reading a plan or an image need not wait for the compiled gamma search.
    from epidverify.api.gamma import read_one_dose

    def read(each: object) -> Dose:
        found = read_one_dose(as_path(each, "path"), checked(cut, Cut, "cut"))
        if isinstance(found, DosePlane):
            if cut and found.facts.frames == 1:
                raise InputError(f"{each}: it is a single plane: leave out the cut")
            return in_gray(found)
        if found.is_array:
            raise InputError(f"{each}: it holds an array's detectors, not a plane: give gamma_index its path")
        if cut:
            raise InputError(f"{each}: it is a single plane: leave out the cut")
        return found.in_gray(None).dose

    return list(map(read, _listed(path))) if is_many(path) else read(path)


def load_machine(folder: StrPath) -> StoredMachine:
    """Load a commissioned machine.

    Parameters
    ----------
    folder
        The folder that `epidverify commission` wrote. Its trained models are read when they are needed.

    Returns
    -------
    StoredMachine
        The models and criteria in `machine`, and the folder and its hash in `source`.

    Raises
    ------
    MachineError
        If the folder holds no machine, or a damaged one.

    Examples
    --------
    >>> list(epidverify.load_machine("linac").machine.qualities)
    ['6x']
    """
    # Absolute, so that its models are still found after a notebook changes directory.
    return machine_folder.load_machine(as_path(folder, "the machine").absolute())


def as_machine(machine: StoredMachine | StrPath) -> StoredMachine:
    if isinstance(machine, StoredMachine):
        return machine
    return load_machine(as_path(machine, "machine", "what load_machine returns or "))


def _listed(paths: Any) -> list[object]:
    if not (listed := list(paths)):
        raise InputError("the list of paths is empty")
    return listed


def _read(
    path: object, options: ReadOptions, kind: Kind, take: Callable[[Inventory], Sequence[T]]
) -> T | list[T]:
    """Path by path, so that the results are in the order given."""
    paths = [as_path(each, "path") for each in (_listed(path) if is_many(path) else [path])]
    options, title = checked(options, ReadOptions, "options") or NO_OPTIONS, KINDS[kind].title
    objects: list[T] = []
    for each in paths:
        inventory, _ = find_inputs([each], options, sharing_table=paths)
        problems = [problem for problem in inventory.problems if problem.kind in (kind, "unknown")]
        # A file that is passed over may be the newer plan, or the delivery that went wrong.
        if lost := [problem for problem in problems if problem.may_be_delivery or problem.kind == "plan"]:
            raise InputError(str(lost[0]))
        if not (found := take(inventory)):
            raise InputError(str(problems[0]) if problems else f"{each}: no file there is {title}")
        objects += found
    if is_many(path):
        return objects
    if len(objects) > 1:
        raise InputError(f"{path}: it holds {len(objects)} {kind}s: name one, or give a list to get them all")
    return objects[0]
