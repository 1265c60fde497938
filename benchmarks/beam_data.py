"""The generic models against public beam data, as Markdown tables.

python benchmarks/beam_data.py DATA_FOLDER
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
import public_beam_data as public


def table(title, header, rows):
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")


def by_size(name, percent, fitted_mm):
    """Held-out values are bold."""
    return [
        name,
        *(f"{percent[mm]:+.1f}" if mm in fitted_mm else f"**{percent[mm]:+.1f}**" for mm in sorted(percent)),
    ]


def agility_outputs(data):
    rows = []
    for series in (public.agility_outputs(data), public.agility_outputs_at_50_mm(data)):
        outputs = public.generic_against(series, "6x", public.AGILITY).outputs
        percent = {series.fields[output.index].x_mm: output.percent for output in outputs}
        rows.append(by_size(f"{series.depth_mm} mm deep", percent, public.AGILITY_OUTPUTS_FITTED_MM))
    header = ["Field, mm", *(f"{mm:g}" for mm in sorted(percent))]
    table("Agility 6 MV output, model minus measured, % (bold: held out)", header, rows)


def monaco(data):
    rows = []
    for quality in ("6x", "10x", "6fff", "10fff"):
        percent = public.monaco_percent(data, quality)
        rows.append(by_size(quality, percent, (100,) if quality == "6x" else public.MONACO_FITTED_MM))
    table(
        "Model minus Monaco, % (bold: held out)", ["Field, mm", *(f"{mm:g}" for mm in sorted(percent))], rows
    )


def scans(data):
    varian, halcyon = public.varian_scans(data), public.halcyon_scans(data)
    others = public.scans(data, "6x", "varian-6x/profiles-100.mcc", "varian-6x/scans-300.mcc")
    radius_mm = public.HALCYON_DETECTOR_RADIUS_MM
    sets = [
        ("Agility 6x", "fitted", public.agility_scans(data), "6x", public.AGILITY),
        ("Agility 6fff", "fitted", public.scans(data, "6fff", "agility-6fff"), "6fff", public.AGILITY),
        ("Varian 6x", "fitted", varian[0], "6x", public.MILLENNIUM),
        ("Varian 6x", "held out", varian[1], "6x", public.MILLENNIUM),
        ("Varian 6x, two other linacs", "held out", others, "6x", public.MILLENNIUM),
        ("Varian 10fff", "fitted", public.scans(data, "10fff", "varian-10fff"), "10fff", public.MILLENNIUM),
        ("Halcyon 6fff", "fitted", halcyon[0], "6fff", public.HALCYON, radius_mm),
        ("Halcyon 6fff", "held out", halcyon[1], "6fff", public.HALCYON, radius_mm),
    ]
    profile_rows, depth_rows, misfits = [], [], []
    for name, use, *arguments in sets:
        found = public.generic_against(*arguments)
        profiles, depth_doses = found.profiles, found.depth_doses
        worst = [
            max(abs(getattr(p, of)) for p in profiles)
            for of in ("field_percent", "penumbra_mm", "tail_percent")
        ]
        profile_rows.append(
            [name, use, _sizes(p.profile for p in profiles), _passed(profiles), *(f"{w:.1f}" for w in worst)]
        )
        misfits += [
            f"{name}, {p}: {p.field_percent:+.1f} %, {p.penumbra_mm:.1f} mm, {p.tail_percent:+.1f} %"
            for p in profiles
            if not p.passed
        ]
        misfits += [f"{name}, {d}: {d.worst_percent:+.1f} %" for d in depth_doses if not d.passed]
        if depth_doses:
            largest = max(abs(d.worst_percent) for d in depth_doses)
            depth_rows.append(
                [name, use, _sizes(d.scan for d in depth_doses), _passed(depth_doses), f"{largest:.1f}"]
            )
    header = ["Beam", "Use", "Fields, mm", "Within tolerance"]
    table(
        "Profiles at every depth, worst point", [*header, "Field, %", "Penumbra, mm", "Tail, %"], profile_rows
    )
    table("Depth doses from 40 to 300 mm", [*header, "Worst, %"], depth_rows)
    print("\nOut of tolerance:\n" + "\n".join(f"- {line}" for line in misfits))


def _sizes(scans):
    return ", ".join(f"{mm:g}" for mm in sorted({scan.field.x_mm for scan in scans}))


def _passed(comparisons):
    return f"{sum(one.passed for one in comparisons)} of {len(comparisons)}"


def main(data):
    agility_outputs(data)
    scans(data)
    monaco(data)
    rows = [[quality, f"{public.eclipse_pass_percent(data, quality):.1f}"] for quality in ("10x", "10fff")]
    table("Eclipse's phantom, 50 mm deep (held out)", ["Beam", "Pass rate at 2 %/2 mm, %"], rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
