from dataclasses import replace

import numpy as np
from builders import l_shaped_beam, make_beam

from epidverify.core.grid import Box
from epidverify.core.openings import open_rectangle


def test_the_nearer_of_jaw_and_leaf_makes_each_edge():
    assert open_rectangle(make_beam(jaws_x=(-10, 30), jaws_y=(5, 20))) == Box(-10, 30, 5, 20)
    beam = make_beam((-20, 70), jaws_x=(-50, 40), jaws_y=(-33, 250))
    assert open_rectangle(beam) == Box(-20, 40, -33, 200)
    along_y = replace(beam, layers=(replace(beam.layers[0], axis="y"),))
    assert open_rectangle(along_y) == Box(-50, 40, -20, 70)


def test_other_fields_are_not_rectangles():
    one_closed_pair = np.where(np.arange(60) == 30, -20, 20)
    for beam in (
        l_shaped_beam(),
        make_beam((-20, one_closed_pair)),
        make_beam(jaws_x=[(-50, 50), (-50, 40)]),
        make_beam(jaws_x=None),
    ):
        assert open_rectangle(beam) is None
