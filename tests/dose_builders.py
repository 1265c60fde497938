"""Arrays' files and planning systems' doses, written as their vendors lay them out."""

from dataclasses import replace

import numpy as np
import pydicom
from clinic import PATIENT, edit_dicom, new_uid
from dicom_builders import dataset, edited

from epidverify.core.grid import Grid
from epidverify.core.planes import Dose
from epidverify.formats.doses.read import write_dose

TENS = np.arange(-130.0, 131, 10)


def slope(x_mm, y_mm):
    """A dose in Gy that shows every flip and turn."""
    return 1 + 0.001 * x_mm + 0.003 * y_mm


def mcc(gy_at=slope, rows=None, **changes):
    """`rows` maps each y to its x, both as the file counts them."""
    header = {"TASK_NAME": "DOSE", "INPLANE_AXIS_DIR": "TARGET_GUN", "CROSSPLANE_AXIS_DIR": "LEFT_RIGHT"}
    header |= {"DETECTOR": "OCTAVIUS_729", "SCAN_CURVETYPE": "CROSSPLANE_PROFILE", "SCAN_DEPTH": "0.00"}
    header |= {"MEAS_UNIT": "GY"} | changes
    lines = ["BEGIN_SCAN_DATA"]
    for number, (y_mm, xs_mm) in enumerate((rows or dict.fromkeys(TENS, TENS)).items(), 1):
        lines += [f"\tBEGIN_SCAN  {number}", *(f"\t\t{key}={value}" for key, value in header.items())]
        lines += [f"\t\tSCAN_OFFAXIS_INPLANE={y_mm:.2f}", "\t\tBEGIN_DATA"]
        lines += [f"\t\t\t{x_mm:.2f}\t\t{gy_at(x_mm, y_mm):.5E}\t\t#1" for x_mm in xs_mm]
        lines += ["\t\tEND_DATA", f"\tEND_SCAN  {number}"]
    return "\n".join([*lines, "END_SCAN_DATA", ""])


def chequerboard(gy_at=slope):
    rows = {y_mm: TENS if y_mm % 10 == 0 else TENS[:-1] + 5 for y_mm in np.arange(-130.0, 131, 5)}
    return mcc(gy_at, rows, DETECTOR="OCTAVIUS_1500")


def mapcheck(gy_at=slope, per_count=0.01, device="1177 MapCHECK 2", **changes):
    """A small chequerboard of 9 rows and 7 columns, whose first row is at +y."""
    x_cm, y_cm = np.meshgrid(np.arange(-1.5, 1.6, 0.5), np.arange(2, -2.1, -0.5))
    diodes = (x_cm + y_cm) % 1 == 0
    cgy = 100 * gy_at(10 * x_cm, 10 * y_cm)
    header = {"Overrange Error": 0, "Dose per Count": per_count, "Orientation": 0, "Rows": 9, "Cols": 7}
    lines = ["** WARNING! Editing this file", "", "6.2", "Measured File", "Sun Nuclear Corporation", device]
    lines += [f"{key}:\t{value}" for key, value in (header | changes).items()]
    for title, values in {
        "Corrected Counts": diodes * cgy * 100,
        "Dose Counts": diodes * cgy * (per_count > 0),
        "Data Flags": 68 + diodes,
        "Dose Interpolated": 0.9 * cgy,
    }.items():
        lines += ["", title, "Ycm\tROW"]
        lines += ["\t".join(f"{v:g}" for v in (y_cm[row, 0], 9 - row, *values[row])) for row in range(9)]
        lines += ["\tCOL\t1\t2\t3\t4\t5\t6\t7", "\tXcm\t" + "\t".join(f"{cm:.1f}" for cm in x_cm[0])]
    return "\n".join([*lines, ""])


def opg(gy_at=slope, y_step=1, pitch_cm=0.7619, **changes):
    """In cm, and in half mGy."""
    cm = pitch_cm * (np.arange(32) - 15.5)
    header = {"Separator": "[Tab]", "Data Type": "Abs. Dose", "Data Factor": "0.500", "Data Unit": "mGy"}
    header |= {"Length Unit": "cm", "Plane": "XY", "SSD": "95.0 cm", "SID": "100.0 cm"} | changes
    lines = ["", "<opimrtascii>", "<asciiheader>", *(f"{key}:  {value}" for key, value in header.items())]
    lines += ["</asciiheader>", "<asciibody>", "X[cm] \t" + " \t".join(f"{x:.5f}" for x in cm), "Y[cm]"]
    lines += ["\t".join(f"{v:.5f}" for v in (y, *2000 * gy_at(10 * cm, 10 * y))) for y in cm[::y_step]]
    return "\n".join([*lines, "</asciibody>", "</opimrtascii>", ""])


def monaco(dose, **changes):
    grid = dose.grid
    header = {"PatientID": PATIENT.id, "PlaneDesc": "C: 0.00 cm", "DoseUnits": " cGy, (100%) , -1.0 cGy, Abs"}
    header |= {"QAssd": "-1.0", "QAdepth": "-1.0", "Upperleft": f"{grid.x0_mm},{grid.y_mm[-1]}"}
    header |= {"DosePtsxy": f"{grid.nx},{grid.ny}"} | changes | {"DoseResmm": grid.dx_mm}
    rows = (",".join(f"{100 * gy:.2f}" for gy in row) for row in dose.gy[::-1])
    return "\n".join(["0001108e", *(f"{key},{value}" for key, value in header.items()), *rows, ""])


def sloping_dose(grid=Grid(-30, -20, 2, 2, 41, 26)):  # noqa: B008  (frozen)
    return Dose(grid, slope(grid.x_mm, grid.y_mm[:, None]))


def saved(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def phantom_plan(clinic, folder, beams, isocentre=(0, 0, 0), position="HFS", fractions=1, **first_point):
    """The beams' copies at gantry zero, in a plan of their own. `first_point` sets tags, such as the SSD."""
    level = [replace(beam, gantry_deg=0 * beam.gantry_deg) for beam in beams]
    plan = clinic.plan(folder, level, label="Phantom", name=f"RP.{new_uid()}.dcm")

    def change(content):
        content.PatientSetupSequence = [dataset(PatientSetupNumber=1, PatientPosition=position)]
        content.FractionGroupSequence[0].NumberOfFractionsPlanned = fractions
        for beam in content.BeamSequence:
            edited(beam.ControlPointSequence[0], IsocenterPosition=list(isocentre), **first_point)

    edit_dicom(folder / plan.source.name, change)
    return plan


def planning_dose(path, dose, plan, number, y_mm=0.0, slices=None, **tags):
    """A vendor's RT Dose, with `dose` in the patient's x and z. `slices` maps each y to its share of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_dose(path, dose, patient=plan.patient, plan_uid=plan.uid, beam_number=number)
    content = edited(pydicom.dcmread(path), **{"Manufacturer": "Vendor", "DoseSummationType": "BEAM"} | tags)
    content.ImagePositionPatient[1] = y_mm
    if slices:
        # Axial frames, as planning systems write them.
        ys_mm, shares, grid = list(slices), np.array(list(slices.values())), dose.grid
        volume = dose.gy[:, None, :] * shares[:, None]
        edited(
            content,
            ImageOrientationPatient=[1, 0, 0, 0, 1, 0],
            ImagePositionPatient=[grid.x0_mm, ys_mm[0], grid.y0_mm],
            PixelSpacing=[ys_mm[1] - ys_mm[0], grid.dx_mm],
            Rows=len(ys_mm),
            NumberOfFrames=grid.ny,
            GridFrameOffsetVector=list(grid.y_mm - grid.y0_mm),
            DoseGridScaling=f"{volume.max() / 65000:.8e}",
            PixelData=np.rint(volume.clip(0) * 65000 / volume.max()).astype("<u2").tobytes(),
        )
    content.save_as(path)
    return path
