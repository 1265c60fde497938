"""A plan's predicted transit images. A stored one is used again while all its inputs are the same."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from epidverify.core.arrays import Floats
from epidverify.core.checks import Check, CheckKind
from epidverify.core.errors import EpidVerifyError, InputError
from epidverify.core.grid import Grid
from epidverify.core.plan import Plan
from epidverify.core.progress import Progress, silent
from epidverify.formats import limits
from epidverify.formats.files import InputFile
from epidverify.patient.body import Body
from epidverify.patient.prediction import Origin, TransitPrediction
from epidverify.patient.transit import predict_transit
from epidverify.verify.configuration import Configuration
from epidverify.verify.patient.case import read_case
from epidverify.verify.patient.files import NO_BODY, NO_DOSE, Refusal
from epidverify.verify.result import HashedFile
from epidverify.verify.transit.measure import BareField, Expected, likeness_of
from epidverify.verify.transit.result import PredictionUsed

PREDICTION = CheckKind("prediction")
# A panel's distance differs by a fraction of a mm from day to day, and the scatter hardly within this step.
_DISTANCE_STEP_MM = 10
# A doubt about less of the field than this still lets a cause be named.
_DOUBTED_PERCENT = 10.0
_PANEL = Grid.centred(240.0, 2.0)


@dataclass(frozen=True)
class Predicted:
    """Without `expected`, the one check says why. Else the checks say what makes it less sure.

    It `is_wanted` if the user gave the patient's files to a machine that has been commissioned with slabs.
    """

    expected: Expected | None
    checks: tuple[Check, ...]
    can_pass: bool = False
    is_wanted: bool = False


class Predictions:
    """`config.patient` has the plan's CT and structures, which are read only if a prediction is missing."""

    def __init__(
        self, plan: Plan, config: Configuration, folder: Path | None, progress: Progress = silent
    ) -> None:
        self._plan, self._config, self._folder, self._progress = plan, config, folder, progress
        self._made: dict[tuple[BareField, int], Predicted] = {}

    def of(self, bare: BareField, distance_mm: float) -> Predicted:
        key = bare, _DISTANCE_STEP_MM * round(distance_mm / _DISTANCE_STEP_MM)
        if key not in self._made:
            try:
                found = self._stored_or_made(*key)
            except EpidVerifyError as error:
                found = Refusal(error.code, str(error))
            if isinstance(found, Refusal):
                check = PREDICTION.not_checked(found.code, f"the image was not predicted: {found.text}")
                made = Predicted(None, (check,))
            else:
                made = self._for_comparing(found, *key)
            self._made[key] = replace(made, is_wanted=self._is_wanted(*key))
        return self._made[key]

    def _is_wanted(self, bare: BareField, sid_mm: int) -> bool:
        files, model = self._config.patient, self._config.machine.qualities[str(bare.quality)]
        return bool((files.structures or files.ct) and model.slab_fit(sid_mm))

    def _stored_or_made(self, bare: BareField, sid_mm: int) -> TransitPrediction | Refusal:
        files, machine = self._config.patient, self._config.machine
        for part in (files.structures, files.ct, NO_BODY if not (files.structures or files.ct) else None):
            if isinstance(part, Refusal):
                return part
        bolus = self._plan.planning.of(bare.beam).bolus
        inputs = {role: each.sha256 for role, each in self._hashes.items()}
        inputs["bolus"] = str(sorted(bolus))
        inputs |= {"options": hashlib.sha256(repr(self._config.body).encode()).hexdigest()}
        origin = Origin.of(bare.beam, machine, bare.quality, sid_mm, inputs)
        file = self._folder and self._folder / f"{origin.key}.npz"
        if file and file.is_file():
            # A damaged file is made anew.
            with suppress(InputError):
                if (stored := TransitPrediction.load(file)).facts.origin == origin:
                    return stored
        if isinstance(self._body, Refusal):
            return self._body
        self._progress(f"Predicting beam {bare.beam.number} through the patient", 0, 1)
        made = predict_transit(bare.beam, machine, bare.quality, sid_mm, self._body, bolus, inputs)
        self._progress(f"Predicting beam {bare.beam.number} through the patient", 1, 1)
        if not file:
            return made
        made.save(file)
        # Storing rounds it, and a second run must give the very same figures.
        return TransitPrediction.load(file)

    @cached_property
    def _hashes(self) -> dict[str, HashedFile]:
        def hashed(*files: InputFile) -> HashedFile:
            each = sorted(hashlib.sha256(file.read(limits.OTHER_FILE_BYTES)).hexdigest() for file in files)
            whole = hashlib.sha256("".join(each).encode()).hexdigest() if len(files) > 1 else each[0]
            return HashedFile(file=files[0].name, sha256=whole)

        structures, ct = self._config.patient.structures, self._config.patient.ct
        found = {"structures": hashed(structures)} if isinstance(structures, InputFile) else {}
        return found | ({"ct": hashed(*ct)} if ct and isinstance(ct, tuple) else {})

    @cached_property
    def _body(self) -> Body | Refusal:
        """A CT that cannot be used gives no prediction, where `verify` would go on with a body of water."""
        case = read_case(self._plan, replace(self._config.patient, doses=NO_DOSE), self._config.body)
        return case.doubt or case.body

    def _for_comparing(self, made: TransitPrediction, bare: BareField, sid_mm: int) -> Predicted:
        facts, dose, coarse = made.facts, made.expected(bare.dose.grid), bare.coarse_grid
        whole_gy = np.maximum(made.expected(coarse).gy, 1e-6 * dose.gy.max())
        primary_share = made.primary(coarse).gy / whole_gy

        def shifted(mm: Floats) -> Floats:
            factor = made.shift_factor(coarse, (mm[0], mm[1], mm[2]))
            return np.asarray(np.log(np.maximum(1 + primary_share * (factor - 1), 1e-3)))

        used = PredictionUsed(
            key=facts.origin.key,
            files=tuple(self._hashes.values()),
            standing=facts.standing,
            network_share=facts.network_share,
            couch=facts.couch,
            doubts=tuple(doubt.code for doubt in facts.doubts),
            notes=facts.notes,
        )
        per_mm = np.maximum(-made.gy_per_mm(coarse) / whole_gy, bare.per_mm / 4)
        # The physical model of scatter is within 1 % of the signal, which is too little to pass for a change.
        shares = (d.values.get("field_percent") for d in facts.doubts if d.code != "physical_scatter")
        is_in_doubt = any(not isinstance(each, float) or each >= _DOUBTED_PERCENT for each in shares)
        whole = made.expected(_PANEL)
        expected = Expected(
            dose, whole, sid_mm, likeness_of(dose, bare), None, used, per_mm, shifted, is_in_doubt
        )
        return Predicted(expected, tuple(_doubts(made)), facts.can_pass)


def _doubts(made: TransitPrediction) -> Iterator[Check]:
    for doubt in made.facts.doubts:
        yield PREDICTION.not_checked(doubt.code, f"in the prediction, {doubt.text}", **doubt.values)
