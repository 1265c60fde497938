"""The service with 50,000 made-up beams stored: its pages' times, then four DICOM senders at once.

python benchmarks/clinic_load.py [BEAMS_IN_A_PLAN]
"""

import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import datetime, timedelta
from itertools import product
from multiprocessing import get_context
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from clinic import Clinic
from courses import Treatment
from service.harness import PASSWORD, SQUARE, STRIP, Server, send
from sqlalchemy import insert, update

from epidverify.clinic.accounts.users import add_account
from epidverify.clinic.store.case_files import search_text_of
from epidverify.clinic.store.database import Store
from epidverify.clinic.store.tables import (
    Case,
    Course,
    Effect,
    File,
    Fraction,
    FractionVersion,
    LogEntry,
    Result,
    Series,
    TrendPoint,
)
from epidverify.core.grid import Grid
from epidverify.core.plan import Patient

BEAMS, SENDERS, PLANS_A_SENDER, REPEATS = 50_000, 4, 2, 15
COURSES, UNDER_TREATMENT, FRACTIONS = 2000, 200, 35
PAGES = (
    "/",
    "/?show=all&page=100",
    "/?q=name+77",
    "/?show=all&status=fail&linac=Linac&since=2021-01-01",
    "/?show=all&sort=patient&page=100",
    "/?show=all&sort=status",
    "/plans/50",
    "/courses",
    "/courses?show=all&page=20",
    "/courses?q=name+77",
    "/courses/60",
    "/trends",
    "/files",
    "/files?show=all",
    "/files/149",
    "/log",
    "/log?q=name+77",
    "/log?user=pat&action=received&page=100",
    "/machines",
    "/machines/one",
)


def store_history(store, beams_in_a_plan, document):
    """All in one series, which is the worst case for the trend page. One plan in fifty is undecided."""
    chance, start = random.Random(0), datetime(2020, 1, 1)
    rows = {table: [] for table in (Case, Result, File, LogEntry, Effect, TrendPoint)}
    for number in range(1, BEAMS // beams_in_a_plan + 1):
        when = start + timedelta(hours=number * beams_in_a_plan)
        verdict = chance.choices(["pass", "review", "fail"], [94, 5, 1])[0]
        who = {"plan_uid": f"1.2.{number}", "patient_key": f"h{number}", "patient_id": f"H{number}"}
        rows[Case].append(
            {
                **who,
                "patient_name": f"Name^{number}",
                "search_text": search_text_of(f"H{number}", f"Name^{number}", "Plan"),
                "linac": "Linac",
                "status": verdict,
                "decision": "approved" if number % 50 else None,
                "last_file_at": when.timestamp(),
                "result_id": number,
                "machine": "one",
            }
        )
        texts = {"verdict": verdict, "pictures": "none", "request": "", "document": document}
        rows[Result].append({"case_id": number, "version": 1, **texts})
        for beam in range(beams_in_a_plan + 1):
            names = {"sha256": f"{number}-{beam}", "name": "", "source": ""}
            rows[File].append({**who, **names, "kind": "image" if beam else "plan", "placed_case_id": number})
            entry = {
                "user": "pat",
                "action": "received",
                "file_id": len(rows[File]),
                "detail": "from an upload",
            }
            rows[LogEntry].append({**entry, "case_id": number})
            rows[Effect].append({"entry_id": len(rows[LogEntry]), "case_id": number})
        rows[TrendPoint] += [
            {
                "series_id": 1,
                "case_id": number,
                "beam": beam,
                "image_sha256": "",
                "delivered_at": when,
                "verdict": verdict,
                "pass_rate_percent": 100 - chance.expovariate(1),
                "mean_gamma": chance.gauss(0.3, 0.05),
                "dose_ratio": chance.gauss(1, 0.005),
                "output_percent": chance.gauss(0, 0.5),
                "leaf_gap_mm": chance.gauss(0, 0.1),
            }
            for beam in range(beams_in_a_plan)
        ]
    with store.writing() as session:
        session.add(Series(machine="one", quality="6x", criteria="made up", simulated=True))
        for table, values in rows.items():
            session.execute(insert(table), values)
    return len(rows[Case])


def store_courses(store, result):
    """The first plans are under treatment, and one fraction in a hundred of theirs needs a look."""
    chance, start, rows = random.Random(0), datetime(2025, 1, 1), []
    for plan, number in product(range(1, COURSES + 1), range(1, FRACTIONS + 1)):
        is_held = plan <= UNDER_TREATMENT and chance.random() < 0.01
        state = {"status": "review" if is_held else "pass", "needs_a_look": is_held, "version": 1}
        rows.append({"case_id": plan, "number": number, "started_at": start + timedelta(number), **state})
    # Only the course whose page is opened needs its results.
    versions = [
        {
            "fraction_id": place,
            "version": 1,
            **dict.fromkeys(("status", "summary", "pictures"), "pass"),
            "document": result.model_copy(update={"fraction": row["number"]}).model_dump_json(),
        }
        for place, row in enumerate(rows, 1)
        if row["case_id"] == 60
    ]
    with store.writing() as session:
        session.execute(update(Case).where(Case.id <= COURSES).values(treated_from=start))
        ended = Case.id.between(UNDER_TREATMENT + 1, COURSES)
        session.execute(update(Case).where(ended).values(treated_until=start + timedelta(60)))
        session.execute(insert(Course), [{"id": plan + 1, "status": "done"} for plan in range(COURSES)])
        session.execute(insert(Fraction), rows)
        session.execute(insert(FractionVersion), versions)


def seconds_for(client, page):
    start = time.perf_counter()
    client.get(page).raise_for_status()
    return time.perf_counter() - start


def cpu_seconds(server):
    """The service's own, which other work on the computer hardly changes. Only Linux tells it so."""
    if sys.platform != "linux":
        return 0.0
    fields = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def timed_send(port, paths):
    return time.time(), send(port, paths), time.time()


def main(folder, beams_in_a_plan):
    # An aS1200's pixels, so that each image is as large as a real one.
    linac = Clinic(folder / "linac", pixels=Grid(-594.5, -594.5, 1, 1, 1190, 1190))
    for plan in range(SENDERS * PLANS_A_SENDER):
        linac.case(
            folder / f"in/{plan % SENDERS}/{plan}", [SQUARE, STRIP], patient=Patient(f"P{plan}", "New")
        )
    with Store(folder / "data") as store:
        shutil.copytree(linac.folder, store.folder.machines / "one")
        add_account(store, "pat", PASSWORD, "physicist", "benchmark")
        plans = store_history(store, beams_in_a_plan, linac.verify(folder / "in/0/0").model_dump_json())
        store_courses(store, Treatment(folder / "treated").give(1).give(2).judge()[-1])
    print(f"{BEAMS:,} beams in {plans:,} plans, and {COURSES * FRACTIONS:,} fractions in {COURSES:,} courses")
    with Server(folder / "data") as server, server.client("pat") as client:
        for page in PAGES:
            before_s, times = cpu_seconds(server), [seconds_for(client, page) for _ in range(REPEATS)]
            cpu = f", CPU {(cpu_seconds(server) - before_s) / REPEATS:.3f} s" * (sys.platform == "linux")
            print(f"{page:52} median {statistics.median(times):.3f} s, slowest {max(times):.3f} s{cpu}")
        batches = [sorted(folder.glob(f"in/{sender}/*/*.dcm")) for sender in range(SENDERS)]
        with ProcessPoolExecutor(SENDERS, get_context("spawn")) as senders:
            list(senders.map(time.sleep, [5] * SENDERS))  # all have started before any sends
            starts, statuses, ends = zip(
                *senders.map(timed_send, [server.dicom_port] * SENDERS, batches), strict=True
            )
        stored = sum(each.count(0) for each in statuses)
        megabytes = sum(path.stat().st_size for batch in batches for path in batch) / 1e6
        print(
            f"{SENDERS} senders, all connected at once for {min(ends) - max(starts):.1f} s: {stored} of "
            f"{sum(map(len, batches))} files stored, {megabytes:.0f} MB in {max(ends) - min(starts):.1f} s"
        )
        busy = [seconds_for(client, page) for page in ("/", "/trends") for _ in range(REPEATS)]
        print(f"worklist and trends while analysing: slowest {max(busy):.3f} s")
        for plan in range(SENDERS * PLANS_A_SENDER):
            server.printed(f"case {plans + plan + 1}: pass", 600)
        print(f"all their plans passed, {time.time() - min(starts):.0f} s after the first file")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), int(sys.argv[1]) if len(sys.argv) > 1 else 2)
