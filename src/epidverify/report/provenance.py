"""What a result rests on, as rows of a table."""

from epidverify.report.content import Fact
from epidverify.verify.checks.dose import rate_text
from epidverify.verify.result import BeamResult, ImageFile, PlanResult, ReferenceUsed

_METHODS = {"header": "by the image's header", "content": "by content", "user": "by hand"}


def of_plan(result: PlanResult) -> list[Fact]:
    facts = []
    if plan := result.plan:
        facts += [Fact("Plan", plan.file), Fact("Plan UID", plan.uid), Fact("Plan SHA-256", plan.sha256)]
        if plan.modulation_complexity is not None:
            facts.append(Fact("Complexity", _complexity(plan.modulation_complexity)))
    if machine := result.machine:
        facts += [
            Fact("Machine", f"{machine.name}, in {machine.folder}"),
            Fact("Machine SHA-256", machine.sha256),
        ]
    for source, names in (
        ("plan", {beam.planned_machine_name for beam in result.beams}),
        ("images", {image.machine_name for beam in result.beams for image in beam.images}),
    ):
        if result.compared_with != "planning_system":
            facts.append(Fact(f"Linac in the {source}", ", ".join(sorted(names - {""})) or "not stated"))
    if result.stated_by_user:
        facts.append(Fact("Stated by the user", "; ".join(result.stated_by_user)))
    when = result.verified_at.isoformat(sep=" ")
    return [*facts, Fact("Software", f"epidverify {result.software_version}, run {when}")]


def of_beam(beam: BeamResult) -> list[Fact]:
    facts = []
    for image in beam.images:
        x_mm, y_mm = image.panel_offset_mm
        facts += [
            Fact("Simulated image" if image.simulated else "Image", _file(image)),
            Fact("Image SHA-256", image.sha256),
            Fact(
                "Panel",
                f"at {image.distance_mm:.0f} mm; offset of x {x_mm:+.2f}, y {y_mm:+.2f} mm taken out; "
                f"{image.repaired_pixels:,} pixels repaired, {image.masked_pixels:,} masked",
            ),
        ]
    if shift_mm := beam.shift_taken_out_mm:
        facts.append(
            Fact("Shift", "a further x {:+.2f}, y {:+.2f} mm was fitted and taken out".format(*shift_mm))
        )
    if beam.match_method:
        margin = (
            "" if beam.match_margin is None else f", with a lead of {beam.match_margin:.2f} in similarity"
        )
        facts.append(Fact("Matched", _METHODS[beam.match_method] + margin))
    if model := beam.model:
        facts += [
            Fact(
                "Header checked for",
                ", ".join(beam.header_checked) or "nothing: it has no trustworthy values",
            ),
            Fact(
                "Model",
                f"{model.quality}, commissioned {model.commissioned_at:%Y-%m-%d}"
                f"{' on simulated images' if model.simulated else ''}; {beam.converter} converter; "
                f"rests on {model.rests_on}",
            ),
            Fact("Model SHA-256", model.sha256),
        ]
    if learned := beam.learned_model:
        facts += [
            Fact(
                "Learned converter",
                f"{learned.name}, trained {learned.trained_at:%Y-%m-%d}. With the analytic one, "
                f"{rate_text(learned.analytic_pass_rate_percent)} % pass and mean γ is "
                f"{learned.analytic_mean_gamma:.2f}. "
                f"They differ by {learned.disagreement_rms_percent:.2f} % rms",
            ),
            Fact("Converter SHA-256", learned.sha256),
        ]
    if reference := beam.reference:
        facts += [Fact("Reference dose", _reference(reference)), Fact("Dose SHA-256", reference.sha256)]
    if drift := beam.drift:
        facts += [
            Fact("Drift correction", f"× {drift.factor:.4f}, from {_file(drift.reference)}"),
            Fact("Reference SHA-256", drift.reference.sha256),
        ]
    if beam.modulation_complexity is not None:
        facts.append(Fact("Complexity", _complexity(beam.modulation_complexity)))
    return facts + [Fact("Earlier image", _file(image)) for image in beam.earlier_images]


def _reference(used: ReferenceUsed) -> str:
    parts = [
        f"{used.file}, {'simulated ' * used.simulated}{used.kind}",
        f"divided by {used.fractions} fractions" if used.fractions > 1 else "",
        f"SSD {used.ssd_mm:g} mm, {used.depth_mm:g} mm deep" + " on the user's word" * used.setup_from_user,
        f"paired by {used.paired_by}, with a likeness of {used.likeness:.3f} to the prediction",
    ]
    return "; ".join(filter(None, parts))


def _file(image: ImageFile) -> str:
    return image.file + (f", taken {image.taken_at:%Y-%m-%d %H:%M:%S}" if image.taken_at else "")


def _complexity(score: float) -> str:
    return f"modulation complexity score {score:.2f}, where an open field has 1"
