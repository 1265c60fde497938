"""Works through the queued transfers. The queue is the database, so a restart loses none."""

import time
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from epidverify.clinic.errors import Conflict
from epidverify.clinic.exchange.peer import Peer
from epidverify.clinic.logs import log
from epidverify.clinic.review.decisions import stands
from epidverify.clinic.review.documents import pdf_report, state_of
from epidverify.clinic.store.database import Store, cause_of, count, found
from epidverify.clinic.store.folder import move_flushed, write_flushed
from epidverify.clinic.store.outbox import BY_DICOM, FETCH, TO_FOLDER, follow_up
from epidverify.clinic.store.tables import DONE, FAILED, QUEUED, Case, File, LogEntry, Result, Transfer
from epidverify.core.errors import EpidVerifyError, InputError
from epidverify.formats.encapsulated_pdf import encapsulated_pdf
from epidverify.formats.files import InputFile
from epidverify.report.text import file_stem

_MODALITIES = ("RTPLAN", "RTIMAGE", "RTDOSE", "RTSTRUCT", "RTRECORD")
# The pause doubles with each try. A report is tried for good; someone is waiting for a fetch.
_FIRST_PAUSE_S, _LONGEST_PAUSE_S, _TRIES_OF_A_FETCH = 15.0, 3600.0, 6
_LONGEST_ID = 64


@dataclass(frozen=True)
class Links:
    """Where files are fetched from, and where reports go. All are off unless given."""

    archive: Peer | None = None
    reports_to: Peer | None = None
    report_folder: Path | None = None


class Courier:
    """A transfer of a kind that is now switched off stays queued."""

    def __init__(self, store: Store, links: Links) -> None:
        self._store, self._links = store, links
        ways = {BY_DICOM: links.reports_to, TO_FOLDER: links.report_folder}
        store.destinations, store.can_fetch = tuple(kind for kind in ways if ways[kind]), bool(links.archive)
        self._kinds = [*store.destinations, *[FETCH] * store.can_fetch]
        with store.writing() as session:
            session.execute(update(Transfer).filter_by(status=QUEUED).values(next_try_at=0))

    def step(self) -> bool:
        """Try the oldest transfer that is due, if there is any."""
        due = select(Transfer).filter_by(status=QUEUED).where(Transfer.kind.in_(self._kinds))
        with self._store.reading() as session:
            queued = session.scalar(
                due.where(Transfer.next_try_at <= time.time()).order_by(Transfer.id).limit(1)
            )
        if queued is None:
            return False
        try:
            note, stood = (self._fetch(queued), False) if queued.kind == FETCH else self._send(queued)
        except EpidVerifyError as error:
            self._postpone(queued, str(error))
        except OSError as error:
            self._postpone(queued, f"it could not be written: {cause_of(error)}")
        except Exception:
            log.exception("transfer %d failed", queued.id)
            self._postpone(queued, "epidverify itself failed: please report it, with service.log")
        else:
            self._finish(queued, note, stood)
        return True

    def _fetch(self, transfer: Transfer) -> str:
        assert self._links.archive
        files = self._links.archive.fetch(transfer.patient_id, [*_MODALITIES, *["CT"] * transfer.with_ct])
        return f"{files or 'no'} files of patient {transfer.patient_id}, from {self._links.archive}"

    def _send(self, transfer: Transfer) -> tuple[str, bool]:
        """What was sent where, and whether that version was the plan's verdict."""
        with self._store.reading() as session:
            version = session.get_one(Result, transfer.result_id)
            case = session.get_one(Case, version.case_id)
            if case.status == QUEUED or case.in_question:
                raise InputError(
                    "the plan is being analysed again, so it is not known how this version stands"
                )
            state, pdf = state_of(session, case, version)[0], pdf_report(session, self._store, case, version)
            plans = select(File.sha256).filter_by(kind="plan", problem="", plan_uid=case.plan_uid)
            plan_sha256 = session.scalars(
                plans.filter_by(patient_key=case.patient_key).order_by(File.id.desc())
            ).first()
        if transfer.kind == BY_DICOM and (place := self._links.reports_to):
            title = f"{state.capitalize()}: portal dose, {case.label}, version {version.version}"
            plan = InputFile(self._store.folder.file(plan_sha256 or ""))
            place.store(encapsulated_pdf(pdf, plan, transfer.uid, title, datetime.now()))
        elif folder := self._links.report_folder:
            # A share that is not mounted must not become a new local folder.
            if not folder.is_dir():
                raise InputError(f"the folder {folder} is not there")
            name = file_stem("report", case.patient_id, case.label, f"version {version.version}", state)
            write_flushed(part := folder / f".{transfer.uid}.part", pdf)
            move_flushed(part, folder / f"{name}_{transfer.uid[-12:]}.pdf")
        to = self._links.reports_to if transfer.kind == BY_DICOM else self._links.report_folder
        return f"version {version.version}, {state.lower()}, to {to}", stands(case, version)

    def _finish(self, queued: Transfer, note: str, stood: bool) -> None:
        with self._store.writing() as session:
            transfer = session.get_one(Transfer, queued.id)
            transfer.status, transfer.note, transfer.tries = DONE, note, transfer.tries + 1
            transfer.stood = stood
            case = session.get_one(Case, transfer.result.case_id) if transfer.result else None
            action = "fetched files" if transfer.kind == FETCH else "sent a report"
            session.add(LogEntry(user=transfer.user, action=action, case_id=case and case.id, detail=note))
            if case:
                # A report that was held up may have come after a later one, and is then the last word.
                same = select(Transfer).filter_by(
                    kind=transfer.kind, result_id=transfer.result_id, status=DONE
                )
                for each in session.scalars(same):
                    each.stood = stood
                follow_up(session, case)  # The plan may have changed while it was on its way.
        log.info("transfer %d: done", queued.id)

    def _postpone(self, queued: Transfer, cause: str) -> None:
        with self._store.writing() as session:
            transfer = session.get_one(Transfer, queued.id)
            pause_s = min(_FIRST_PAUSE_S * 2 ** min(transfer.tries, 20), _LONGEST_PAUSE_S)
            transfer.tries, transfer.note, transfer.next_try_at = (
                transfer.tries + 1,
                cause,
                time.time() + pause_s,
            )
            if transfer.kind == FETCH and transfer.tries >= _TRIES_OF_A_FETCH:
                transfer.status = FAILED
        log.warning("transfer %d: not yet", queued.id)


def ask_to_fetch(store: Store, patient_id: str, with_ct: bool, by: str) -> int:
    """Queue a fetch, and return its number."""
    if not store.can_fetch:
        raise Conflict("there is no system to fetch from: the service was started without one")
    patient_id = patient_id.strip()
    # DICOM takes * and ? for wildcards, which would fetch other patients.
    if (
        not 0 < len(patient_id) <= _LONGEST_ID
        or set(patient_id) & set("*?\\")
        or not patient_id.isprintable()
    ):
        raise InputError("give one patient's whole ID, without * or ?")
    with store.writing() as session:
        wanted = {"kind": FETCH, "status": QUEUED, "patient_id": patient_id, "with_ct": with_ct}
        if not (transfer := session.scalar(select(Transfer).filter_by(**wanted))):
            session.add(transfer := Transfer(user=by, **wanted))
            session.add(LogEntry(user=by, action="asked to fetch files", detail=f"of patient {patient_id}"))
        transfer.next_try_at = 0
    return transfer.id


def try_now(store: Store, transfer_id: int) -> None:
    with store.writing() as session:
        if (transfer := found(session, Transfer, transfer_id)).status != DONE:
            transfer.status, transfer.next_try_at = QUEUED, 0


def reports_held_up(session: Session) -> int:
    return count(session, Transfer, Transfer.status == QUEUED, Transfer.kind != FETCH, Transfer.tries > 0)
