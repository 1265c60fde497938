"""A plan of the service's test linac, and its fractions behind a made-up patient."""

from datetime import datetime, timedelta

from clinic import MORNING
from courses import behind, placed
from service.harness import SQUARE, STRIP, WHY

from epidverify.core.grid import Grid

BEAMS = [placed(SQUARE), placed(STRIP)]
# The day after the check before treatment.
FIRST_DAY = datetime.combine(MORNING.date() + timedelta(days=1), datetime.min.time())
# The linac's panel, moved from 1000 to 1500 mm.
_PIXELS = Grid(-139.5 / 1.5, -129.5 / 1.5, 1 / 1.5, 1 / 1.5, 280, 260)


class Ward:
    """`number` is the plan's in the service."""

    def __init__(self, desk, linac, folder, plan, number=1):
        self.desk, self.linac, self.folder, self.plan, self.number = desk, linac, folder, plan, number

    def images(self, day, beams=None, output=1.0, hours=9.0, bare=False, **header):
        return [
            self.linac.deliver(
                self.folder / f"{self.number}-{day}-{hours}-{beam.number}.dcm",
                self.plan,
                beam,
                behind(output=output) if not bare else None,
                None if bare else _PIXELS,
                taken_at=FIRST_DAY + timedelta(days=day - 1, hours=hours, minutes=2 * beam.number),
                **({} if bare else {"sid_mm": 1500.0}) | header,
            )
            for beam in beams or self.plan.beams
        ]

    def give(self, *days, **how):
        """Send the images, let them be judged, and return their numbers."""
        numbers = self.desk.upload(*(path for day in days for path in self.images(day, **how)))
        self.desk.work()
        return numbers

    def stage(self, stage="under_treatment", **times):
        self.desk.do(
            f"plans/{self.number}/stage", stage=stage, **{k: v.isoformat() for k, v in times.items()}
        )
        return self

    def begin(self):
        return self.stage(treated_from=FIRST_DAY)

    def say(self, files, purpose, comment=WHY):
        self.desk.do(f"plans/{self.number}/purpose", files=files, purpose=purpose, comment=comment)

    def course(self):
        return self.desk.get(f"courses/{self.number}")

    def fractions(self):
        return self.course()["fractions"]

    def states(self):
        """Each fraction's status, with "!" if it needs a look. The list must agree."""
        course = self.course()
        assert course["status"] == "done", course["summary"]
        rows = [
            row for row in self.desk.get("courses", show="look")["rows"] if row["plan"]["id"] == self.number
        ]
        listed = {each["id"] for row in rows for each in row["to_look_at"]}
        assert listed == {each["id"] for each in course["fractions"] if each["needs_a_look"]}
        return [each["status"] + "!" * each["needs_a_look"] for each in course["fractions"]]

    def result(self, place):
        row = self.fractions()[place]
        return self.desk.get(f"fractions/{row['id']}/versions/{row['version']}")

    def objections(self, place):
        return {c["code"] for c in self.result(place)["checks"] if c["outcome"] in ("review", "failed")}

    def review(self, row, by=None, comment=WHY):
        path = f"fractions/{row['id']}/review?seen={row['revision']}"
        return self.desk.post(path, by, reason="setup", comment=comment)
