from dataclasses import replace
from datetime import datetime, timedelta

import pytest
from builders import make_beam
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter

from epidverify.core.errors import InputError
from epidverify.core.grid import Grid
from epidverify.core.image import Acquisition, PanelType, StoredImage
from epidverify.core.plan import ExcludedBeam, Patient, Plan
from epidverify.core.planes import Dose
from epidverify.core.quality import BeamQuality
from epidverify.core.source import SourceFile
from epidverify.formats.discovery import Problem, discover
from epidverify.match import ContentSimilarity, match_images

GRID = Grid.centred(100, 2)
PANEL = PanelType(101, 101, 2.0, "CU")


def at(minute):
    return None if minute is None else datetime(2024, 5, 6, 12) + timedelta(minutes=minute)


def plan_of(*beams, uid="1", patient="P1", excluded=()):
    return Plan(SourceFile(f"plan {uid}"), uid, uid, Patient(patient), "", beams, excluded)


def predict(beam):
    x, y = GRID.x_mm, GRID.y_mm[:, None]
    steps = zip(beam.step_mu, beam.jaws_x_mm, beam.jaws_y_mm, strict=False)
    mu = sum(
        mu * ((x > left) & (x < right) & (y > low) & (y < high)) for mu, (left, right), (low, high) in steps
    )
    return Dose(GRID, gaussian_filter(mu, 1))


def measure(image):
    return image.load()


def image(name, minute=0, shows=None, **facts):
    """An image with no references. Its `load` gives the dose of the beam that it shows."""

    def load():
        if shows is None:
            raise InputError(f"{name}: saturated")
        return predict(shows).shifted(1.5, -2)

    facts = {"patient": Patient("P1"), "taken_at": at(minute)} | facts
    return StoredImage(Acquisition(SourceFile(name), name, PANEL, 1000, **facts), load)


def varian(name, minute=0, beam=1, mu=100.0, **facts):
    facts = {"plan_uid": "1", "meterset_trusted": mu is not None} | facts
    return image(name, minute, beam_number=beam, meterset_mu=mu, **facts)


def codes(match):
    return {check.code: check.values.get("file") for check in match.checks if check.outcome != "passed"}


def names(images):
    return [each.acquisition.source.name for each in images]


def matched(plan, *images, absolute=True, **options):
    similarity = ContentSimilarity(predict, measure, absolute)
    return match_images([plan], images, similarity=similarity, **options).plans[0].beams


A = make_beam()
B = make_beam(jaws_x=(-80, -20), number=2)
C = make_beam(jaws_y=(20, 70), number=3)
ONE, TWO = plan_of(A), plan_of(A, B)


def test_a_reference_matches_whatever_else_the_header_says():
    odd = varian("a", mu=50, jaws_x_mm=(-80, -20), gantry_deg=90, collimator_deg=5)
    first, second = matched(TWO, varian("b", beam=2, mu=None), odd)
    assert (names(first.images), names(second.images)) == (["a"], ["b"])
    assert (first.method, first.reason, first.doubts) == ("header", None, ())


def test_content_never_overrides_a_reference():
    first, second = matched(TWO, varian("a", shows=B), varian("b", beam=2, shows=A))
    assert (names(first.images), names(second.images)) == (["a"], ["b"])
    first, second = matched(TWO, varian("a", shows=B))
    assert (names(first.images), second.latest) == (["a"], None)


def test_two_images_under_one_number_are_sorted_by_content_but_doubted():
    first, second = matched(TWO, varian("a", shows=A), varian("b", 1, shows=B))
    assert (names(first.images), names(second.images)) == (["a"], ["b"])
    assert codes(second) == {"wrong_beam_number": "b"} and first.doubts


def test_beam_number_0_is_a_number_where_the_plan_has_it_and_else_a_placeholder():
    zero, _ = matched(plan_of(replace(A, number=0), B), varian("a", beam=0))
    assert (names(zero.images), zero.method) == (["a"], "header")
    _, second = matched(TWO, varian("b", beam=0, shows=B))
    assert (names(second.images), second.method, second.notes) == (["b"], "content", ("b references beam 0",))


@pytest.mark.parametrize(
    ("metersets", "judged"),
    [
        ((100, 100), "b"),
        ((60, 40), "ab"),
        ((30, 30, 40), "abc"),
        ((100, 60, 40), "bc"),
        ((60, 100), "b"),
        ((100, 60), "b"),
        ((100, 0.5), "b"),
        ((60, 30), "b"),
        ((60, 60), "b"),
    ],
)
def test_images_are_added_only_when_they_make_up_one_delivery(metersets, judged):
    images = [varian("abc"[minute], minute, mu=mu) for minute, mu in enumerate(metersets)]
    (match,) = matched(ONE, *images[::-1])
    assert names(match.images) == list(judged)
    assert len(match.earlier) == len(metersets) - len(judged) == len(match.repeats) - 1


def test_two_exports_of_one_half_are_not_added():
    half = varian("a", mu=50)
    again = replace(half, acquisition=replace(half.acquisition, source=SourceFile("b")))
    assert matched(ONE, half, again)[0].latest is None


def test_halves_from_different_days_are_not_added():
    (match,) = matched(ONE, varian("a", mu=50), varian("b", 24 * 60, mu=50))
    assert names(match.images) == ["b"]


def test_parts_without_mu_or_references_are_added_by_content():
    left, right = make_beam(jaws_x=(-50, -31)), make_beam(jaws_x=(-31, 50))
    stepped = make_beam(mu=[0, 100, 100, 200], jaws_x=[(-50, -31)] * 2 + [(-31, 50)] * 2)
    images = image("a", 0, left), image("b", 1, right), image("c", 2, B), image("d", 3, B)
    first, second = matched(plan_of(stepped, B), *images)
    assert (names(first.images), names(second.images)) == (["a", "b"], ["d"])
    assert not first.doubts
    # No stop of a still field leaves only its left side.
    assert names(matched(TWO, *images)[0].images) == ["b"]


def test_trusted_mu_keep_two_weak_deliveries_apart():
    weak = make_beam(mu=50)
    (match,) = matched(ONE, varian("a", shows=weak), varian("b", 1, shows=weak))
    assert names(match.images) == ["b"]


@pytest.mark.parametrize("minutes", [(0, 0), (0, None), (None, None)])
def test_repeats_of_unknown_order_are_not_judged(minutes):
    (match,) = matched(ONE, varian("a", minutes[0]), varian("b", minutes[1]))
    assert codes(match) == {"order_unknown": None}
    assert (match.images, len(match.repeats)) == ((), 2)


def test_panel_positions_are_joined_only_for_a_field_that_needs_them():
    places = {"a": (-40, 0), "b": (40, 0), "c": (-40, 0)}
    images = [varian(name, i, panel_centre_mm=place) for i, (name, place) in enumerate(places.items())]
    (wide,) = matched(plan_of(make_beam(jaws_x=(-120, 120))), *images)
    assert [names(parts) for parts in wide.latest.positions] == [["b"], ["c"]]
    assert names(matched(ONE, *images)[0].images) == ["c"]


@pytest.mark.parametrize(
    ("facts", "cause"),
    [
        ({"patient": Patient("P2")}, "P2"),
        ({"plan_uid": "2"}, "not among the files"),
        ({"quality": BeamQuality(10, False)}, "10x"),
        ({"quality": BeamQuality(6, True)}, "6fff"),
    ],
)
def test_a_foreign_image_is_never_taken(facts, cause):
    similarity = ContentSimilarity(predict, measure)
    found = match_images([ONE], [varian("a", shows=A, **facts)], similarity=similarity)
    assert found.plans[0].beams[0].latest is None
    assert cause in found.unmatched[0].reason


def test_a_later_delivery_at_the_wrong_energy_blocks_the_earlier():
    (match,) = matched(ONE, varian("a"), varian("b", 1, quality=BeamQuality(10, False)))
    assert match.latest is None and codes(match) == {"later_file_unusable": "b"}


@pytest.mark.parametrize(
    ("facts", "blocked"),
    [
        ({}, [True, True]),
        ({"taken_at": at(5), "plan_uid": "1", "beam_number": 2}, [False, True]),
        ({"taken_at": at(5), "beam_number": 0}, [True, True]),
        ({"taken_at": at(-5)}, [False, False]),
        ({"plan_uid": "2"}, [False, False]),
        ({"patient_id": "P2"}, [False, False]),
        ({"beam_number": 9}, [False, False]),
        ({"may_be_delivery": False}, [False, False]),
    ],
)
def test_an_unusable_file_blocks_the_beams_that_it_may_have_repeated(facts, blocked):
    plan = plan_of(A, B, excluded=(ExcludedBeam(9, "Setup", "setup", True),))
    matches = matched(
        plan, varian("a"), varian("b", beam=2), problems=[Problem("x", "cut", "image", **facts)]
    )
    assert [match.latest is None for match in matches] == blocked
    assert [bool(match.doubts) for match in matches] == [facts.get("taken_at") == at(-5)] * 2


def test_a_missing_image_gives_the_cause_of_its_refusal():
    (match,) = matched(ONE, problems=[Problem("x", "no scale factor", "image")])
    assert codes(match) == {"no_usable_image": "x"} and "no scale factor" in match.reason


def test_a_later_image_that_cannot_be_placed_keeps_an_earlier_from_passing():
    (match,) = matched(ONE, image("a", 0, A), image("b", 1))
    assert codes(match) == {"later_file_unusable": "b"} and "saturated" in match.reason
    (match,) = matched(ONE, image("a", 0, A), image("b", 1, B))
    assert match.doubts and codes(match) == {"later_file_unplaced": "b"}
    (match,) = matched(ONE, image("a", 0, A), image("b", 1, make_beam(mu=80)))
    assert names(match.images) == ["b"]


def test_two_plans_with_one_uid_are_not_judged():
    found = match_images([ONE, plan_of(make_beam(mu=105))], [varian("a")])
    assert [(plan.beams[0].latest, *codes(plan.beams[0])) for plan in found.plans] == [
        (None, "plans_share_uid")
    ] * 2


@given(st.permutations(range(4)))
def test_shuffled_images_without_references_find_their_beams_across_plans(order):
    beams = [A, B, C, make_beam(mu=110, number=4)]
    images = [image(str(index), minute, beams[index]) for minute, index in enumerate(order)]
    plans = [plan_of(*beams[:2]), plan_of(*beams[2:], uid="2")]
    found = match_images(plans, images, similarity=ContentSimilarity(predict, measure))
    matches = [match for plan in found.plans for match in plan.beams]
    assert [names(match.images) for match in matches] == [["0"], ["1"], ["2"], ["3"]]
    assert all(match.method == "content" and match.margin > 0.05 and not match.doubts for match in matches)


def test_a_beam_delivered_as_another_is_not_hidden():
    stronger = make_beam(mu=105, number=2)
    first, _ = matched(plan_of(A, stronger), image("a", 0, stronger), image("b", 1, stronger))
    assert first.latest is None
    images = image("a", 0, A), image("b", 1, stronger), image("a again", 2, stronger)
    assert matched(plan_of(A, stronger), *images)[0].doubts


def test_a_tie_is_not_evaluated_until_an_angle_or_the_user_settles_it():
    plan = plan_of(A, make_beam(number=2, gantry=90))
    images = image("a", 0, A), image("b", 1, A)
    assert all("equally like" in match.reason for match in matched(plan, *images))
    paired = matched(plan, *images, pairings={"A": 2, "b": 1})
    assert [(names(match.images), match.method) for match in paired] == [(["b"], "user"), (["a"], "user")]
    angled = matched(plan, image("a", 0, A, gantry_deg=90), image("b", 1, A, gantry_deg=359.9))
    assert [names(match.images) for match in angled] == [["b"], ["a"]]


def test_a_pairing_must_name_an_image_and_cannot_cross_patients():
    with pytest.raises(InputError, match="names no image"):
        matched(ONE, image("a"), pairings={"b": 1})
    assert matched(ONE, image("a", patient=Patient("P2")), pairings={"a": 1})[0].latest is None


def test_commissioning_takes_an_mu_series_in_order_of_time_at_any_scale():
    series = plan_of(*(make_beam(mu=mu, number=mu) for mu in (10, 50, 200)))
    images = [image(str(mu), minute, make_beam(mu=7e3 * mu)) for minute, mu in enumerate((10, 50, 200))]
    matches = matched(series, *images[::-1], absolute=False, equal_in_order=True)
    assert [names(match.images) for match in matches] == [["10"], ["50"], ["200"]]
    assert all(match.reason for match in matched(series, *images[1:], absolute=False, equal_in_order=True))


def test_a_repeat_or_a_missed_step_does_not_shift_an_mu_series():
    series = [make_beam(mu=mu, number=mu) for mu in (10, 50, 200)]
    shown = [B, series[2], series[0], series[0]]
    images = [
        image(str(minute), minute, replace(beam, cumulative_mu=7e3 * beam.cumulative_mu))
        for minute, beam in enumerate(shown)
    ]
    matches = matched(plan_of(*series, B), *images, absolute=False, equal_in_order=True)
    repeats = [[name for each in match.repeats for name in names(each.images)] for match in matches]
    assert repeats == [["2", "3"], [], ["1"], ["0"]]


def test_commissioning_does_not_guess_between_qualities():
    plans = [ONE, plan_of(make_beam(quality=BeamQuality(10, False)), uid="2")]
    similarity = ContentSimilarity(predict, measure, absolute=False)
    assert match_images(plans, [image("a", 0, A)], similarity=similarity, equal_in_order=True).unmatched


def real_matching(folder):
    found = discover([folder])
    return match_images(found.plans, found.images, found.problems)


def test_the_real_wrong_beam_number_is_corrected_and_shown(real_data):
    arc, field = real_matching(real_data / "images/as1000-arc").plans[0].beams
    assert [name[-8:] for name in names(arc.images + field.images)] == ["RI.0.dcm", "RI.1.dcm"]
    assert "references beam 0" in field.notes[0]


@pytest.mark.parametrize("quality", ["6x", "6fff"])
def test_real_commissioning_folders(real_data, quality):
    found = real_matching(real_data / "truebeam" / quality / "commission")
    assert [name[-12:] for name in names(u.image for u in found.unmatched)] == [
        "open-100.dcm",
        "open-150.dcm",
    ]
    for plan in found.plans:
        for match in plan.beams:
            assert names(match.images)[0].endswith(f"{plan.plan.label}.{match.beam.number}.dcm")
