"""A virtual linac: it delivers beams to its panel and to water."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from functools import lru_cache, reduce
from typing import TypeVar

import numpy as np

from epidverify.core.arrays import Floats
from epidverify.core.errors import InputError
from epidverify.core.image import Acquisition, PortalImage
from epidverify.core.plan import Beam, LeafLayer, Plan
from epidverify.core.planes import Dose
from epidverify.core.quality import BeamQuality
from epidverify.core.source import SourceFile
from epidverify.formats.plans.write import derived_uid
from epidverify.simulate.detector import Detector, Incident, on_axis
from epidverify.simulate.faults import Fault, fluence_factor, with_fault
from epidverify.simulate.head import TreatmentHead
from epidverify.simulate.panel import Imager, axis_position_mm, pixel_grid
from epidverify.simulate.parts import FINE, SAD_MM, Collimator, Head, Panel
from epidverify.simulate.timing import lagging

DEPTHS_MM = (15, 50, 100, 200)
_FIRST_DAY = datetime(2025, 1, 6, 8, 0)
# From one delivery to the next. The first two were measured on a TrueBeam's repeated arcs.
OUTPUT_SD_PERCENT, _GAP_SD_MM, _LEAF_SD_MM = 0.14, 0.015, 0.015
_LEAF_CALIBRATION_SD_MM = 0.04


@dataclass(frozen=True, eq=False)
class SimulatedDelivery:
    """One beam's image, and the truth behind it.

    `dose` is what was really delivered, errors included: in water, 50 mm deep, through the isocentre.
    `output_percent` and `leaf_gap_mm` are this delivery's random variation, apart from the faults.
    `axis_mm` is where the beam's axis fell on the panel.
    """

    beam: Beam
    image: PortalImage
    dose: Dose
    faults: tuple[Fault, ...]
    delivered_mu: float
    output_percent: float
    leaf_gap_mm: float
    axis_mm: tuple[float, float]


_Delivery = TypeVar("_Delivery", bound=SimulatedDelivery)


@dataclass(frozen=True, eq=False)
class Emission:
    """A beam as it left the head. `incident` is smeared by the panel's sag, and `mu` is the monitor's."""

    planned: Beam
    actual: Beam
    faults: tuple[Fault, ...]
    mu: float
    incident: Incident
    dose: Dose
    axis_mm: tuple[float, float]


@dataclass(frozen=True)
class VirtualLinac:
    """Any beam from 4 to 20 MV can be delivered, with the leaf widths that its plan states.

    `qualities` are those that the linac's own plans and beam data use.
    """

    model: str
    seed: int
    machine_name: str
    qualities: tuple[BeamQuality, ...]
    head: Head
    collimator: Collimator
    panel: Panel
    has_array: bool = False

    def open_field(
        self, x_mm: float, y_mm: float | None = None, mu: float = 100.0, quality: BeamQuality | None = None
    ) -> Beam:
        """A centred rectangle, shaped by jaws where the linac has them, with the leaves drawn back."""
        y_mm = x_mm if y_mm is None else y_mm
        collimator, sides = self.collimator, np.array([[-0.5, 0.5]] * 2)
        has_x_jaws, has_y_jaws = (mm is not None for mm in collimator.jaw_distances_mm)
        jaws_x_mm, jaws_y_mm = sides * x_mm if has_x_jaws else None, sides * y_mm
        layers = []
        for boundaries_mm in collimator.layers_mm:
            banks_mm = np.outer(sides[0] * (400 if has_x_jaws else x_mm), np.ones(len(boundaries_mm) - 1))
            if not has_y_jaws:
                # The leaves set all four sides, and the plan states the fixed collimator as its jaws.
                jaws_x_mm = jaws_y_mm = sides * np.ptp(collimator.boundaries_mm)
                banks_mm[:, np.minimum(boundaries_mm[1:], -boundaries_mm[:-1]) <= -y_mm / 2] = jaws_y_mm.min()
            bank1_mm, bank2_mm = (np.tile(mm, (2, 1)) for mm in banks_mm)
            layers.append(LeafLayer("x", boundaries_mm, bank1_mm, bank2_mm))
        return Beam(
            number=1,
            name=f"Open {x_mm:g}x{y_mm:g}",
            machine_name=self.machine_name,
            quality=quality or self.qualities[0],
            cumulative_mu=np.array([0.0, mu]),
            gantry_deg=np.zeros(2),
            collimator_deg=np.zeros(2),
            jaws_x_mm=jaws_x_mm,
            jaws_y_mm=jaws_y_mm,
            layers=tuple(layers),
        )

    def dose(self, beam: Beam, depth_mm: int = 50) -> Dose:
        """The dose of a perfect delivery, in the plane through the isocentre, at one of DEPTHS_MM."""
        if depth_mm not in DEPTHS_MM:
            raise InputError(f"the virtual linac has no kernel for {depth_mm} mm, only for {DEPTHS_MM}")
        quality = _quality(beam)
        absorbed = _water(self, quality, depth_mm).absorbed(_head(self, quality).emit(beam))
        return Dose(FINE, absorbed * _gy_per_unit(self, quality))

    def deliver(self, beam: Beam, faults: Iterable[Fault] = (), seed: int = 0) -> SimulatedDelivery:
        """Deliver one beam. The seed and the beam's number set the noise and the variation."""
        faults = tuple(fault for fault in faults if fault.beam in (None, beam.number))
        random = np.random.default_rng([self.seed, 3, seed, abs(beam.number)])
        output_percent, gap_mm = random.normal(0, (OUTPUT_SD_PERCENT, _GAP_SD_MM)).tolist()
        emission = self.emit(beam, faults, output_percent, gap_mm, random)
        image = self.image_of(emission, emission.incident, random, seed, float(emission.dose.gy.sum()))
        return SimulatedDelivery(
            beam, image, emission.dose, faults, emission.mu, output_percent, gap_mm, emission.axis_mm
        )

    def emit(
        self,
        beam: Beam,
        faults: tuple[Fault, ...],
        output_percent: float,
        gap_mm: float,
        random: np.random.Generator,
    ) -> Emission:
        """What leaves the head, with this beam's faults and this delivery's variation."""
        actual = reduce(with_fault, faults, beam)
        # The monitor chamber does not notice an error of output.
        counted = reduce(with_fault, (fault for fault in faults if fault.kind != "output"), beam)
        quality = _quality(actual)
        actual = replace(
            actual,
            cumulative_mu=actual.cumulative_mu * output_factor(output_percent, faults),
            layers=self._imprecise(lagging(actual, self.collimator.lag_s).layers, gap_mm, random),
        )
        head = _head(self, quality)
        incident = distorted(head.emit(actual), faults)
        dose = Dose(FINE, _water(self, quality, 50).absorbed(incident) * _gy_per_unit(self, quality))

        gantry_deg = np.interp(
            np.linspace(0, actual.meterset_mu, 200), actual.cumulative_mu, actual.gantry_deg
        )
        mean_mm = axis_position_mm(self.panel, gantry_deg).mean(axis=0)
        if actual.is_arc:
            smeared = head.emit(actual, lambda angles_deg: axis_position_mm(self.panel, angles_deg) - mean_mm)
            incident = distorted(smeared, faults)
        shifts_mm = [(f.value or 0.0, f.y or 0.0) for f in faults if f.kind == "shift"]
        x_mm, y_mm = np.sum([mean_mm, *shifts_mm], axis=0).tolist()
        return Emission(beam, actual, faults, counted.meterset_mu, incident, dose, (x_mm, y_mm))

    def image_of(
        self, emission: Emission, arriving: Incident, random: np.random.Generator, seed: int, mark: float
    ) -> PortalImage:
        """The image of what arrives at the panel. `mark` gives unlike deliveries unlike UIDs."""
        beam, actual, mu = emission.planned, emission.actual, emission.mu
        signal = self.imager(actual.quality).read(arriving, mu, np.array(emission.axis_mm), random, seed)
        uid = derived_uid("image", self, seed, beam.number, emission.faults, mark)
        return PortalImage(self._header(beam, actual, mu, uid, seed), signal)

    def treatment_head(self, quality: BeamQuality) -> TreatmentHead:
        return _head(self, _stated(quality))

    def imager(self, quality: BeamQuality) -> Imager:
        return _imager(self, _stated(quality))

    def gy_per_unit(self, quality: BeamQuality) -> float:
        """The calibration that turns what water absorbs into Gy."""
        return _gy_per_unit(self, _stated(quality))

    def deliver_plan(
        self, plan: Plan, faults: Sequence[Fault] = (), seed: int = 0
    ) -> Iterator[SimulatedDelivery]:
        """Deliver each beam in turn, two minutes apart, on a day that the seed sets.

        Each image holds a ghost of the one before it.
        """
        return self.in_turn(plan, faults, seed, lambda beam: self.deliver(beam, faults, seed))

    def in_turn(
        self, plan: Plan, faults: Sequence[Fault], seed: int, deliver: Callable[[Beam], _Delivery]
    ) -> Iterator[_Delivery]:
        """`deliver_plan`, with any way to deliver one beam."""
        numbers = [beam.number for beam in plan.beams]
        if unknown := [fault.beam for fault in faults if fault.beam not in (None, *numbers)]:
            raise InputError(f"{plan.source.name}: no beam {unknown[0]} to put an error on, only {numbers}")
        afterglow: Floats | float = 0.0
        for index, beam in enumerate(plan.beams):
            delivery = deliver(beam)
            own = delivery.image.signal
            signal, afterglow = replace(own, values=own.values + afterglow), self.panel.afterglow * own.values
            header = delivery.image.acquisition
            header = replace(
                header,
                uid=derived_uid(header.uid, plan.uid),
                patient=plan.patient,
                study_uid=plan.study_uid,
                plan_uid=None if self.panel.header == "iviewgt" else plan.uid,
                taken_at=_day(seed, plan.changed_on) + timedelta(minutes=2 * index),
            )
            yield replace(delivery, image=PortalImage(header, signal))

    def _imprecise(
        self, layers: tuple[LeafLayer, ...], gap_mm: float, random: np.random.Generator
    ) -> tuple[LeafLayer, ...]:
        calibration = np.random.default_rng([self.seed, 4])

        def off_mm(pairs: int) -> Floats:
            return calibration.normal(0, _LEAF_CALIBRATION_SD_MM, pairs) + random.normal(
                0, _LEAF_SD_MM, pairs
            )

        return tuple(
            replace(
                layer,
                bank1_mm=layer.bank1_mm - gap_mm / 2 + off_mm(layer.pairs),
                bank2_mm=layer.bank2_mm + gap_mm / 2 + off_mm(layer.pairs),
            )
            for layer in layers
        )

    def _header(self, planned: Beam, actual: Beam, mu: float, uid: str, seed: int) -> Acquisition:
        """A linac does not know its own miscalibrations, so jaws and collimator read as planned."""
        sparse = Acquisition(
            SourceFile(f"simulated beam {planned.number}"),
            uid,
            self.panel.type,
            self.panel.sid_mm,
            taken_at=_day(seed),
            simulated=True,
        )
        if self.panel.header == "iviewgt":
            return sparse

        def last(jaws_mm: Floats | None) -> tuple[float, float] | None:
            return None if jaws_mm is None else (float(jaws_mm[-1, 0]), float(jaws_mm[-1, 1]))

        return replace(
            sparse,
            machine_name=self.machine_name,
            quality=_quality(actual),
            beam_number=planned.number,
            meterset_mu=mu,
            meterset_trusted=self.panel.header == "truebeam",
            gantry_deg=float(actual.gantry_deg[-1] % 360),
            collimator_deg=float(planned.collimator_deg[-1] % 360),
            jaws_x_mm=last(planned.jaws_x_mm),
            jaws_y_mm=last(planned.jaws_y_mm),
        )


def output_factor(variation_percent: float, faults: Sequence[Fault]) -> float:
    """By which the dose of the whole beam differs from what the monitor counts."""
    percents = [f.value or 0.0 for f in faults if f.kind == "output" and f.lasts_throughout]
    return float(np.prod(1 + np.array([variation_percent, *percents]) / 100))


def distorted(incident: Incident, faults: Sequence[Fault]) -> Incident:
    primary = incident.primary
    for fault in faults:
        primary = (primary * fluence_factor(fault, FINE)).astype(np.float32)
    return replace(incident, primary=primary)


def _day(seed: int, changed_on: date | None = None) -> datetime:
    day_after = datetime.combine(changed_on or date.min, _FIRST_DAY.time()) + timedelta(days=1)
    first_day = max(_FIRST_DAY, day_after)
    return first_day + timedelta(days=seed % 3650)


def _quality(beam: Beam) -> BeamQuality:
    if not 4 <= beam.quality.energy_mv <= 20 or abs(beam.sad_mm - SAD_MM) > 0.5:
        raise InputError(
            f"beam {beam.number} is {beam.quality.energy_mv:g} MV with its isocentre at {beam.sad_mm:g} mm: "
            f"the virtual linac delivers 4 to 20 MV at {SAD_MM:g} mm"
        )
    return _stated(beam.quality)


def _stated(quality: BeamQuality) -> BeamQuality:
    """A plan that does not say is delivered flattened."""
    return BeamQuality(quality.energy_mv, bool(quality.fff))


@lru_cache(maxsize=8)
def _head(linac: VirtualLinac, quality: BeamQuality) -> TreatmentHead:
    return TreatmentHead(linac.head, linac.collimator, quality, linac.seed)


@lru_cache(maxsize=8)
def _water(linac: VirtualLinac, quality: BeamQuality, depth_mm: int) -> Detector:
    return Detector(f"water-{depth_mm}", _head(linac, quality).spectrum)


@lru_cache(maxsize=8)
def _gy_per_unit(linac: VirtualLinac, quality: BeamQuality) -> float:
    square = _head(linac, quality).emit(linac.open_field(100, mu=1, quality=quality))
    return linac.head.gy_per_mu / on_axis(_water(linac, quality, 50).absorbed(square))


@lru_cache(maxsize=4)
def _imager(linac: VirtualLinac, quality: BeamQuality) -> Imager:
    head, box = _head(linac, quality), pixel_grid(linac.panel).box.grown(10)
    flood = replace(
        linac.open_field(100, mu=1, quality=quality),
        jaws_x_mm=np.array([[box.x_min_mm, box.x_max_mm]] * 2),
        jaws_y_mm=np.array([[box.y_min_mm, box.y_max_mm]] * 2),
        layers=(),
    )
    square = linac.open_field(100, mu=1, quality=quality)
    panel = linac.panel
    if panel.type.signal_unit != "CU":
        # Varian's CU are set for each quality. Raw counts are not, and so follow the phosphor's response.
        response = _light_per_mu(linac, quality) / _light_per_mu(linac, linac.qualities[0])
        panel = replace(panel, signal_per_mu=panel.signal_per_mu * response)
    return Imager(panel, head.spectrum, head.emit(flood), head.emit(square), linac.seed)


@lru_cache(maxsize=8)
def _light_per_mu(linac: VirtualLinac, quality: BeamQuality) -> float:
    """On the axis of the 100 mm square, in units that are the same for every quality."""
    head, panel = _head(linac, quality), linac.panel
    phosphor = Detector(panel.slab, head.spectrum, panel.sid_mm / SAD_MM, panel.glare)
    square = head.emit(linac.open_field(100, mu=1, quality=quality))
    return on_axis(phosphor.absorbed(square)) * _gy_per_unit(linac, quality)
