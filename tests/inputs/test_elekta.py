"""An Elekta linac from end to end, through the commands. Its images name no plan, beam, MU or angle."""

import json
import random
import shutil
from dataclasses import replace

import pytest
from clinic import edit_dicom, run

from epidverify.core.image import PanelType
from epidverify.core.plan import Patient
from epidverify.formats.plans.write import write_plan
from epidverify.simulate.catalogue import LINACS
from epidverify.simulate.plans import make_plan

# Coarse pixels and a few of the commissioning plan's beams keep this quick.
COARSE = PanelType(256, 256, 1.6, "elekta-counts")
DELIVERED = ("Gap 10", "Square 100", "Series 50 MU", "Square 30")
PLANS = {"first": ("prostate", "P1"), "replan": ("prostate", "P1"), "faulty": ("brain", "P2")}


def succeed(*words):
    outcome = run(*words)
    assert outcome.exit_code == 0, outcome.output
    return outcome.stdout


def keep_few_beams(plan):
    kept = [beam for beam in plan.BeamSequence if beam.BeamName[3:] in DELIVERED]
    group, numbers = plan.FractionGroupSequence[0], [beam.BeamNumber for beam in kept]
    group.ReferencedBeamSequence = [
        item for item in group.ReferencedBeamSequence if item.ReferencedBeamNumber in numbers
    ]
    plan.BeamSequence, group.NumberOfBeams = kept, len(kept)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Holds `linac`, and under each plan's name its `delivery`."""
    root, linac = tmp_path_factory.mktemp("site"), LINACS["agility"]
    linac = replace(linac, panel=replace(linac.panel, type=COARSE, dead_pixels=4))
    simulate = ("simulate", "--linac", "agility", "--out")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(LINACS, "agility", linac)
        succeed(*simulate, root, "--template")
        succeed("commissioning-plan", root / "template" / "RP.dcm", "--panel", "iViewGT", "--out", root)
        edit_dicom(root / "commissioning-6x.dcm", keep_few_beams)
        succeed(*simulate, root, root / "commissioning-6x.dcm")
        assert "Not used" not in succeed("commission", root / "delivery", "--out", root / "linac")
        for seed, (name, (anatomy, patient)) in enumerate(PLANS.items(), 1):
            plan = make_plan(linac, anatomy, seed=seed, beams=2, segments=5, complexity=0.5)
            (root / name).mkdir()
            write_plan(root / name / "RP.dcm", replace(plan, label=name, patient=Patient(patient)))
            error = ("--error", "output=8,beam=2") if name == "faulty" else ()
            succeed(*simulate, root / name, root / name / "RP.dcm", "--seed", seed, *error)
    return root


def shuffled(site, folder):
    """Copy every plan and image under a meaningless name. Returns the new paths by (plan, old name)."""
    files = [(name, file) for name in PLANS for file in sorted((site / name / "delivery").iterdir())]
    random.Random(0).shuffle(files)
    return {
        (name, file.name): shutil.copy(file, folder / f"{index:08d}")
        for index, (name, file) in enumerate(files)
    }


def results(site, folder):
    lines = run("verify", folder, "--machine", site / "linac", "--json").stdout.splitlines()
    return {result["plan"]["label"]: result for result in map(json.loads, lines)}


def test_a_shuffled_folder_of_three_plans_gives_three_right_results(site, tmp_path):
    paths, found = shuffled(site, tmp_path), results(site, tmp_path)
    verdicts = {name: [beam["verdict"] for beam in result["beams"]] for name, result in found.items()}
    assert verdicts == {"first": ["pass", "pass"], "replan": ["pass", "pass"], "faulty": ["pass", "fail"]}
    assert [found[name]["verdict"] for name in PLANS] == ["pass", "pass", "fail"]
    for name, result in found.items():
        for beam in result["beams"]:
            (image,) = beam["images"]
            assert not beam["notes"] and beam["match_margin"] > 0.02
            assert image["file"] == str(paths[name, f"RI.00{beam['number']}.dcm"])
            assert beam["dose_ratio"] == pytest.approx(1.08 if beam["verdict"] == "fail" else 1, abs=0.02)


@pytest.mark.parametrize(("donor", "with_its_plan"), [("replan", True), ("replan", False)])
def test_an_image_swapped_for_another_plans_never_passes(site, tmp_path, donor, with_its_plan):
    paths = shuffled(site, tmp_path)
    shutil.copy(paths[donor, "RI.001.dcm"], paths["first", "RI.001.dcm"])
    for (name, _), path in paths.items():
        if name != "first" and not (name == donor and with_its_plan):
            path.unlink()
    result = results(site, tmp_path)["first"]
    assert "pass" not in (result["verdict"], result["beams"][0]["verdict"])
