"""A beam's predicted dose, and an image's measured dose and fluence."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, overload

from epidverify.api.predict import predict_beam
from epidverify.convert.analytic import AnalyticConverter
from epidverify.convert.choice import Converters
from epidverify.convert.cleaning import clean
from epidverify.core.errors import InputError
from epidverify.core.grid import Grid
from epidverify.core.image import PortalImage
from epidverify.core.plan import Beam, ExcludedBeam, Plan
from epidverify.core.planes import Dose, Fluence
from epidverify.formats.in_memory import stored
from epidverify.formats.options import NO_OPTIONS, ReadOptions
from epidverify.library.arguments import StrPath, as_path, checked, is_many, positive
from epidverify.library.reading import as_machine, read_image, read_plan
from epidverify.machine.folder import StoredMachine
from epidverify.verify.checks.converter import doubts_about
from epidverify.verify.configuration import Configuration
from epidverify.verify.measure import dose_in_water, measure_image, quality_of

# A finer grid is a spacing given in cm or m, and would fill the memory.
_FINEST_MM = 0.2


@overload
def predict_dose(  # type: ignore[overload-overlap]
    beam: Beam | Plan | StrPath,
    machine: StoredMachine | StrPath | None = ...,
    *,
    number: int | None = ...,
    spacing_mm: float | None = ...,
    grid: Grid | None = ...,
    options: ReadOptions = ...,
) -> Dose: ...
@overload
def predict_dose(
    beam: Iterable[Beam | Plan | StrPath],
    machine: StoredMachine | StrPath | None = ...,
    *,
    number: int | None = ...,
    spacing_mm: float | None = ...,
    grid: Grid | None = ...,
    options: ReadOptions = ...,
) -> list[Dose]: ...
def predict_dose(
    beam: Any,
    machine: StoredMachine | StrPath | None = None,
    *,
    number: int | None = None,
    spacing_mm: float | None = None,
    grid: Grid | None = None,
    options: ReadOptions = NO_OPTIONS,
) -> Dose | list[Dose]:
    """Predict a beam's dose in water, 50 mm deep, in the plane through the isocentre.

    Parameters
    ----------
    beam
        A beam, or a plan or its path. A list, such as `plan.beams`, gives a list.
    machine
        The commissioned machine, or its folder. Without one, a generic model is used, with a warning.
    number
        Which beam of a plan, if it has several.
    spacing_mm
        The distance between points, which is 1 mm by default.
    grid
        Or the points themselves. Give a measured dose's, so that the leakage far from the field is predicted
        too, and is not taken for unplanned dose. Points are added where the field reaches beyond them.
    options
        What the plan leaves open, such as the beam quality.

    Returns
    -------
    Dose
        The field with a margin of 30 mm, in the gantry frame. Gy are nominal unless the machine was
        commissioned with a reference dose.

    Raises
    ------
    EpidVerifyError
        If the beam is not supported, or the machine was not commissioned for its quality or MLC.

    Examples
    --------
    >>> dose = epidverify.predict_dose("export", "linac", number=1, spacing_mm=2)
    >>> dose.grid.dx_mm, dose.gy.ndim
    (2.0, 2)
    """
    if (grid := checked(grid, Grid, "grid")) and spacing_mm is not None:
        raise InputError("a grid has its own spacing: leave out spacing_mm")
    spacing_mm = 1.0 if spacing_mm is None else positive(spacing_mm, "spacing_mm")
    if (finest_mm := min(grid.dx_mm, grid.dy_mm) if grid else spacing_mm) < _FINEST_MM:
        raise InputError(f"the points are {finest_mm:g} mm apart: give at least {_FINEST_MM:g} mm")
    options = checked(options, ReadOptions, "options") or NO_OPTIONS
    config = None if machine is None else Configuration(as_machine(machine).machine, options)

    doses = []
    for each in beam if is_many(beam) else [beam]:
        chosen = _beam_of(each, number, options)
        chosen = replace(chosen, quality=options.settled(chosen.quality) or chosen.quality)
        prediction = predict_beam(chosen, config, spacing_mm, grid)
        if config is None:
            text = f"a generic {prediction.quality} model was used, which is not fit to verify a delivery"
            warnings.warn(text, stacklevel=2)
        doses.append(prediction.dose)
    return doses if is_many(beam) else doses[0]


@overload
def convert_image(  # type: ignore[overload-overlap]
    image: PortalImage | StrPath,
    machine: StoredMachine | StrPath,
    beam: Beam | None = ...,
    *,
    converter: str | None = ...,
    options: ReadOptions = ...,
) -> Dose: ...
@overload
def convert_image(
    image: Iterable[PortalImage | StrPath],
    machine: StoredMachine | StrPath,
    beam: Beam | None = ...,
    *,
    converter: str | None = ...,
    options: ReadOptions = ...,
) -> list[Dose]: ...
def convert_image(
    image: Any,
    machine: StoredMachine | StrPath,
    beam: Beam | None = None,
    *,
    converter: str | None = None,
    options: ReadOptions = NO_OPTIONS,
) -> Dose | list[Dose]:
    """Convert a portal image to dose in water, 50 mm deep, with the panel's commissioned offset taken out.

    Parameters
    ----------
    image
        An image, or its path. A list gives a list.
    machine
        The commissioned machine, or its folder.
    beam
        The planned beam. It gives the beam quality and the gantry angles for the panel's offset. With it, the
        analytic converter also adds the dose that the panel misses behind the leaves. Give it for any
        modulated beam.
    converter
        `analytic` or a trained model's name, in place of the machine's default. A doubt about a trained
        model's result is given as a warning.
    options
        What the files leave open, such as the beam quality.

    Returns
    -------
    Dose
        In the gantry frame. `masked`, if not None, is true where the panel measured nothing.

    Raises
    ------
    MachineError
        If the machine was not commissioned for this quality, panel or distance.

    Examples
    --------
    >>> dose = epidverify.convert_image("export/1.dcm", "linac")
    >>> dose.grid.dx_mm
    0.5
    """
    linac, options = as_machine(machine), checked(options, ReadOptions, "options") or NO_OPTIONS
    config = Configuration(linac.machine, options, Converters(Path(linac.source.name), converter))
    beam, doses = checked(beam, Beam, "beam"), []
    for each in map(stored, _images_of(image, options)):
        quality = quality_of(beam, [each], config)
        converted = measure_image(each, quality, beam, config)
        for doubt in filter(None, [converted.conversion.note, *doubts_about([converted.conversion])]):
            warnings.warn(f"{each.acquisition.source.name}: {doubt}", stacklevel=2)
        doses.append(dose_in_water(converted, quality, beam, config.machine))
    return doses if is_many(image) else doses[0]


@overload
def measure_fluence(  # type: ignore[overload-overlap]
    image: PortalImage | StrPath,
    machine: StoredMachine | StrPath,
    beam: Beam | None = ...,
    *,
    options: ReadOptions = ...,
) -> Fluence: ...
@overload
def measure_fluence(
    image: Iterable[PortalImage | StrPath],
    machine: StoredMachine | StrPath,
    beam: Beam | None = ...,
    *,
    options: ReadOptions = ...,
) -> list[Fluence]: ...
def measure_fluence(
    image: Any,
    machine: StoredMachine | StrPath,
    beam: Beam | None = None,
    *,
    options: ReadOptions = NO_OPTIONS,
) -> Fluence | list[Fluence]:
    """Convert a portal image to the fluence that reached the panel, with the analytic converter.

    Parameters
    ----------
    image, machine, beam, options
        As for `convert_image`.

    Returns
    -------
    Fluence
        On the points of `convert_image`'s dose, in MU of the unobstructed beam on its axis.

    Examples
    --------
    >>> fluence = epidverify.measure_fluence("export/1.dcm", "linac")
    >>> print(f"{fluence.mu.max():.0e} MU")
    1e+02 MU
    """
    options = checked(options, ReadOptions, "options") or NO_OPTIONS
    config, beam = Configuration(as_machine(machine).machine, options), checked(beam, Beam, "beam")
    fluences = []
    for each in _images_of(image, options):
        header, quality = each.acquisition, quality_of(beam, [stored(each)], config)
        calibration = config.machine.calibration(quality, header)
        converter = AnalyticConverter(config.machine.qualities[str(quality)].beam, calibration.panel)
        x_mm, y_mm = calibration.offset.during(beam, header)
        fluences.append(converter.fluence_of(clean(each), header).shifted(-x_mm, -y_mm))
    return fluences if is_many(image) else fluences[0]


def _images_of(image: Any, options: ReadOptions) -> list[PortalImage]:
    if not is_many(image):
        is_read = isinstance(image, PortalImage)
        return [image if is_read else read_image(as_path(image, "image", "a PortalImage or "), options)]
    images: list[PortalImage] = []
    for each in image:
        is_read = isinstance(each, PortalImage)
        images += [each] if is_read else read_image([as_path(each, "image", "a PortalImage or ")], options)
    return images


def _beam_of(given: object, number: int | None, options: ReadOptions) -> Beam:
    if isinstance(given, Beam):
        if number not in (None, given.number):
            raise InputError(f"beam {given.number} was given, but number is {number}: leave it out")
        return given
    plan = (
        given if isinstance(given, Plan) else read_plan(as_path(given, "beam", "a Beam, a Plan or "), options)
    )
    beams: list[Beam | ExcludedBeam] = [*plan.beams, *plan.excluded]
    treating = [beam for beam in beams if isinstance(beam, Beam) or not beam.skipped]
    wanted = treating if number is None else [beam for beam in beams if beam.number == number]
    if len(wanted) != 1:
        numbers = sorted(beam.number for beam in treating)
        raise InputError(f"{plan.source.name}: its treatment beams are {numbers}: choose one with number=")
    if not isinstance(beam := wanted[0], Beam):
        raise InputError(f"{plan.source.name}: beam {beam.number} has no prediction: {beam.reason}")
    return beam
