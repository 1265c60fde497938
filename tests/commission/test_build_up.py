import numpy as np
import pytest
from builders import SIX_MV, make_beam
from patients import box, placed, prism, structure_set

from epidverify.commission.beam_data.build_up import with_build_up
from epidverify.commission.beam_data.tank import Tank
from epidverify.core.source import SourceFile
from epidverify.core.structures import BodyOptions
from epidverify.formats.beam_data import BeamData, DepthDose, OpenField
from epidverify.patient.body import body_of
from epidverify.patient.engine import BeamInPatient, dose_at
from epidverify.predict.generic import generic_model


def test_a_measured_build_up_reaches_the_dose_in_a_body_unless_its_surface_is_misplaced():
    model, field, depths_mm = generic_model(SIX_MV), OpenField(40, 40), np.r_[0:50:2.0, 50, 100]
    tank = Tank(model, SIX_MV, (), 2.0, quick=True)
    values = np.array([tank.axis_gy_per_mu(field, mm, 950) for mm in depths_mm])

    def fitted(loss):
        measured = values * (1 - loss * np.exp(-depths_mm / 10))
        scan = DepthDose(
            source=SourceFile(""),
            quality=SIX_MV,
            ssd_mm=950,
            field=field,
            depth_mm=depths_mm,
            values=measured,
        )
        return with_build_up(model, BeamData((scan,)), tank)

    assert fitted(0.9) is model
    outline = prism("Body", "EXTERNAL", [box((-50, 50), (-50, 50))])
    density = body_of(structure_set(outline), None, BodyOptions()).density
    beam, points_mm = (
        placed(make_beam(jaws_x=(-20, 20), jaws_y=(-20, 20))),
        np.array([[0, -40, 0], [0, 20, 0]]),
    )
    before, after = (
        dose_at(points_mm, [BeamInPatient(beam, each, density)]) for each in (model, fitted(0.2))
    )
    assert after / before == pytest.approx([1 - 0.2 / np.e, 1], abs=0.005)
