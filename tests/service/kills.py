"""Killing the real service at random moments, and counting what was lost or doubled."""

import random
import shutil
import sqlite3
import threading
import time
from collections import Counter
from contextlib import closing, suppress

from clinic import Clinic
from pydicom import dcmread
from service.harness import SQUARE, STRIP, Server, association
from service.ward import BEAMS, FIRST_DAY, Ward

from epidverify.clinic.intake.files import Origin, take
from epidverify.clinic.review.treatment import NewStage, set_stage
from epidverify.clinic.store.database import Store
from epidverify.clinic.store.folder import DataFolder
from epidverify.core.plan import Patient


def survive_kills(folder, kills, seed, with_course=False):
    """Each round sends a new plan of two beams, what is still unacknowledged, and two files a second time.

    Even rounds are killed within 0.1 s of the start of a file's transfer. Odd rounds are killed within
    2 s of the start of an analysis, which is by turns the worker's first and the one after it. `with_course`
    adds a fraction of one further plan to each round.
    """
    chance, clinic, data = random.Random(seed), Clinic(folder / "linac"), DataFolder(folder / "data")
    with Store(data.root) as store:
        shutil.copytree(clinic.folder, data.machines / "one")
        if with_course:
            ward = Ward(
                None, clinic, folder, clinic.plan(folder, BEAMS, patient=Patient("T", "Test^Treated"))
            )
            take(store, (folder / "plan.dcm").read_bytes(), "plan.dcm", Origin("the test"))
            set_stage(store, 1, NewStage(stage="under_treatment", treated_from=FIRST_DAY), "")
    files, acknowledged, counts = [], set(), Counter(lost=0)

    def rows(query):
        with closing(sqlite3.connect(data.database)) as database:
            return database.execute(query).fetchall()

    def send_all(server, batch, before_each=lambda index: None):
        with suppress(RuntimeError), association(server.dicom_port) as link:
            link.dimse_timeout = link.acse_timeout = 20
            for index, path in enumerate(batch):
                before_each(index)
                if link.send_c_store(dcmread(path)).get("Status") != 0:
                    return link.abort()
                acknowledged.add(path)

    def count_lost():
        stored = {uid: data.file(sha256) for uid, sha256 in rows("SELECT uid, sha256 FROM files")}
        for sent in map(dcmread, acknowledged):
            kept = stored.get(sent.SOPInstanceUID)
            counts["lost"] += not (kept and kept.is_file() and dcmread(kept) == sent)

    for turn in range(kills):
        clinic.case(folder / str(turn), [SQUARE, STRIP], patient=Patient(f"P{turn}", "Test^Phantom"))
        files += sorted((folder / str(turn)).iterdir())
        files += ward.images(turn + 1) if with_course else []
        batch = [path for path in files if path not in acknowledged] + chance.choices(files, k=2)
        chance.shuffle(batch)
        with Server(data.root) as server:
            at = None if turn % 2 else chance.randrange(len(batch))
            killer = threading.Timer(chance.uniform(0, 2 if turn % 2 else 0.1), server.process.kill)
            send_all(server, batch, lambda index, at=at, killer=killer: index == at and killer.start())
            if at is None:
                server.printed(r"(?s)analysing.*(analysing|: pass)" if turn % 4 == 3 else "analysing")
                killer.start()
            killer.join()
        counts["kills with files unacknowledged"] += not acknowledged.issuperset(files)
        counts["kills with analyses due"] += bool(rows("SELECT id FROM cases WHERE status = 'queued'"))
        counts["kills inside an analysis"] += any(path.is_dir() for path in data.unfinished.iterdir())
        count_lost()
    with Server(data.root) as server:
        send_all(server, [path for path in files if path not in acknowledged])
        for number in range(1 + with_course, kills + 1 + with_course):
            if rows(f"SELECT status FROM cases WHERE id = {number}") != [("pass",)]:
                server.printed(f"case {number}: pass", 600)
        # No file comes any more, so the course is judged whole once it has left the queue.
        while rows("SELECT id FROM courses WHERE status = 'queued'"):
            assert server.process.poll() is None
            time.sleep(0.5)
    count_lost()
    if with_course:
        judged = "SELECT number FROM fractions WHERE status IN ('pass', 'baseline') AND NOT needs_a_look"
        counts["fractions judged"] = len(set(rows(judged)))
        counts["fractions doubled"] = len(rows("SELECT id FROM fractions")) - kills
    versions = Counter(dict(rows("SELECT case_id, count(*) FROM results WHERE verdict = 'pass' GROUP BY 1")))
    counts["acknowledged"] = len(acknowledged)
    counts["plans that passed"] = len(versions)
    counts["doubled"] = len(rows("SELECT id FROM results")) - len(versions)
    counts["trend points"] = len(rows("SELECT id FROM trend_points"))
    counts["results without maps"] = sum(
        len(list(data.pictures(name).glob("*.npz"))) != 2 for (name,) in rows("SELECT pictures FROM results")
    )
    assert rows("PRAGMA integrity_check") == [("ok",)]
    return counts
