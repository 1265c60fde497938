"""The service for tests and benchmarks: in this process, or as the real command on free loopback ports."""

import re
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from io import BytesIO

import httpx2
from builders import make_beam
from fastapi.testclient import TestClient
from pydicom import dcmread, uid
from pynetdicom import AE
from pypdf import PdfReader

from epidverify.clinic.accounts.users import add_account
from epidverify.clinic.analysis.analyst import Analyst
from epidverify.clinic.store.database import Store
from epidverify.clinic.web.app import create_app
from epidverify.verify.result import PlanResult

PASSWORD = "a long test password"
WHY = "measured again with a chamber"
SQUARE = make_beam(jaws_x=(-25, 25), jaws_y=(-25, 25))
STRIP = make_beam(jaws_x=(0, 20), jaws_y=(-35, 35), number=2)


def overdose(values, grid):
    return values * 1.15


def log_in(client, name, password=PASSWORD):
    answer = client.post(
        "/api/login", json={"name": name, "password": password}, headers={"X-CSRF-Token": "-"}
    )
    if answer.is_success:
        client.headers["X-CSRF-Token"] = answer.json()["csrf_token"]
    return answer


class Desk:
    """A physicist, logged in to a service whose analyses run only when `work` is called."""

    def __init__(self, data, machine=None, name="pat", app=None):
        self.store = Store(data)
        if machine:
            shutil.copytree(machine, self.store.folder.machines / "one")
        self.app, self.analyst = app or create_app(self.store), Analyst(self.store)
        self.app.state.store = self.store
        self.client = self.account(name, "physicist")

    def start_from(self, folder):
        """As after a restart on a copy of this data folder, with the sessions that it holds."""
        self.store.engine.dispose()
        shutil.rmtree(self.store.folder.root)
        shutil.copytree(folder, self.store.folder.root)
        self.store.troubles.clear()
        self.store.destinations, self.store.can_fetch = (), False
        self.app.state.store, self.analyst = self.store, Analyst(self.store)

    def stranger(self):
        return TestClient(self.app, base_url="http://localhost", follow_redirects=False)

    def account(self, name, role):
        add_account(self.store, name, PASSWORD, role, "test")
        log_in(client := self.stranger(), name).raise_for_status()
        return client

    def get(self, path, **query):
        return self.client.get(f"/api/{path}", params=query).raise_for_status().json()

    def post(self, path, by=None, **body):
        return (by or self.client).post(f"/api/{path}", json=body)

    def do(self, path, by=None, **body):
        answer = self.post(path, by, **body)
        assert answer.is_success, answer.text
        self.work()

    def upload(self, *paths, **form):
        """The files' numbers."""
        files = [file for path in paths for file in (sorted(path.iterdir()) if path.is_dir() else [path])]
        parts = [("files", (file.name, file.read_bytes())) for file in files]
        return [
            each["file_id"]
            for each in self.client.post("/api/files", files=parts, data=form).raise_for_status().json()
        ]

    def work(self):
        self.analyst.drain()

    def state(self, plan=1):
        """The status, the decision and the number of versions, which the worklist must agree with."""
        detail = self.get(f"plans/{plan}")
        (row,) = [row for row in self.get("plans", show="all")["rows"] if row["id"] == plan]
        assert (row["status"], row["decision"]) == (detail["status"], detail["decision"])
        return detail["status"], detail["decision"], len(detail["versions"])

    def decide(self, version=1, plan=1, decision="approved", comment="", by=None, seen=None, **more):
        path = f"plans/{plan}/versions/{version}/decision" + ("" if seen is None else f"?seen={seen}")
        return self.post(path, by, decision=decision, comment=comment, **more)

    def result(self, version=1, plan=1):
        return PlanResult.model_validate(self.get(f"plans/{plan}/versions/{version}"))

    def pdf_text(self, version=1, plan=1):
        """Of the first page."""
        pdf = self.client.get(f"/api/plans/{plan}/versions/{version}/report.pdf").raise_for_status().content
        return " ".join(PdfReader(BytesIO(pdf)).pages[0].extract_text().split())

    def notices(self):
        return [notice["code"] for notice in self.get("plans")["notices"]]

    def actions(self, **wanted):
        """Who did what, the newest first."""
        return [(row["user"], row["action"]) for row in self.get("log", **wanted)["rows"]]

    def commission(self, key, *paths, **form):
        """The finished job."""
        files = [
            ("files", (file.name, file.read_bytes())) for path in paths for file in sorted(path.iterdir())
        ]
        answer = self.client.post("/api/commissionings", data={"machine": key, **form}, files=files)
        self.work()
        return self.get(f"jobs/{answer.raise_for_status().json()['job']}")


class Server:
    """`epidverify serve`, with all that it and its worker print in `lines`."""

    def __init__(self, data, *options):
        command = [sys.executable, "-c", "from epidverify.cli.main import app; app()", "serve"]
        command += [
            "--data",
            str(data),
            "--port",
            "0",
            "--dicom-port",
            "0",
            "--settle",
            "0",
            *map(str, options),
        ]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        self.lines, self._printed, self._ended = [], threading.Condition(), False
        threading.Thread(target=self._listen, daemon=True).start()

    def __enter__(self):
        try:
            self.url = self.printed(r"Pages: +(\S+)")[1]
            self.dicom_port = int(self.printed(r"DICOM: .* port (\d+)")[1])
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.wait_for_end()

    def wait_for_end(self):
        """The output closes only once the worker has ended too."""
        self.process.wait(60)
        with self._printed:
            assert self._printed.wait_for(lambda: self._ended, 60), "a process outlived the service"

    def _listen(self):
        with self.process.stdout as stream:
            for line in stream:
                with self._printed:
                    self.lines.append(line)
                    self._printed.notify_all()
        with self._printed:
            self._ended = True
            self._printed.notify_all()

    def printed(self, pattern, timeout_s=180):
        def search():
            return re.search(pattern, "".join(self.lines))

        with self._printed:
            self._printed.wait_for(lambda: search() or self._ended, timeout_s)
            assert search(), f"{pattern} is not in:\n{''.join(self.lines)}"
            return search()

    @contextmanager
    def client(self, name):
        with httpx2.Client(base_url=self.url, trust_env=False, timeout=60) as client:
            log_in(client, name).raise_for_status()
            yield client


@contextmanager
def association(
    port, title="LINAC", called="EPIDVERIFY", classes=(uid.RTPlanStorage, uid.RTImageStorage), **options
):
    entity = AE(title)
    for sop_class in ("1.2.840.10008.1.1", *classes):
        for syntax in (uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian):
            entity.add_requested_context(sop_class, syntax)
    link = entity.associate("127.0.0.1", port, ae_title=called, **options)
    try:
        yield link
    finally:
        link.release()


def send(port, paths, **options):
    """Each file's status."""
    with association(port, **options) as link:
        return [link.send_c_store(dcmread(path)).get("Status") for path in paths]
