"""Another DICOM system, as the service's only calls to it: C-FIND, C-MOVE and C-STORE."""

import ssl
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pynetdicom import AE
from pynetdicom.association import Association

from epidverify.core.errors import EpidVerifyError, InputError
from epidverify.formats.plans.write import item

_FIND, _MOVE = "1.2.840.10008.5.1.4.1.2.2.1", "1.2.840.10008.5.1.4.1.2.2.2"  # the study root
_PENDING = (0xFF00, 0xFF01)
# Success, and the warnings after which the object is stored all the same (PS3.4 B.2.3).
_STORED = (0x0000, 0xB000, 0xB006, 0xB007)
_UNKNOWN_DESTINATION = 0xA801
_CONNECT_S, _ANSWER_S = 10, 600


class PeerFailed(EpidVerifyError):
    """The other system did not do what it was asked. It may on another try."""


def _uid_in(answer: Any, keyword: str) -> str:
    """An empty key matches everything (PS3.4 C.2.2.2.3), and so would bring other patients' files."""
    if not (uid := str(answer.get(keyword) or "").strip()):
        raise PeerFailed(f"the other system answered without the {keyword}, so no more was fetched")
    return uid


@dataclass(frozen=True)
class Peer:
    """`own_title` is what this service calls itself, and where the peer is to move files to."""

    title: str
    host: str
    port: int
    own_title: str
    tls: ssl.SSLContext | None = None

    @classmethod
    def parse(cls, text: str, own_title: str) -> "Peer":
        title, _, address = text.strip().rpartition("@")
        host, _, port = address.rpartition(":")
        is_title = 0 < len(title) <= 16 and title.isascii() and title.isprintable() and "\\" not in title
        if not (is_title and host and port.isdecimal() and 0 < int(port) < 2**16):
            raise InputError(f"'{text}' is not a DICOM system: write TITLE@HOST:PORT")
        return cls(title, host.strip("[]"), int(port), own_title)

    def __str__(self) -> str:
        return f"{self.title} at {self.host} port {self.port}"

    def store(self, dataset: Any) -> None:
        with self._association(dataset.SOPClassUID) as link:
            if (status := link.send_c_store(dataset).get("Status")) not in _STORED:
                raise self._refusal("the report", status)

    def fetch(self, patient_id: str, modalities: Collection[str]) -> int:
        """Have the patient's series of these modalities sent to the service. Returns how many files came."""
        with self._association(_FIND, _MOVE) as link:
            studies = self._find(link, QueryRetrieveLevel="STUDY", PatientID=patient_id, StudyInstanceUID="")
            # Some systems match a part of an ID, or any case.
            uids = [
                _uid_in(study, "StudyInstanceUID")
                for study in studies
                if str(study.get("PatientID") or "").strip() == patient_id
            ]
            moved = 0
            for study_uid in dict.fromkeys(uids):
                keys = {"QueryRetrieveLevel": "SERIES", "StudyInstanceUID": study_uid}
                for series in self._find(link, **keys, SeriesInstanceUID="", Modality=""):
                    if series.get("Modality") in modalities:
                        moved += self._move(
                            link, **keys, SeriesInstanceUID=_uid_in(series, "SeriesInstanceUID")
                        )
        return moved

    def _find(self, link: Association, **keys: str) -> list[Any]:
        if not all(map(str.isascii, keys.values())):
            keys["SpecificCharacterSet"] = "ISO_IR 192"
        answers = list(link.send_c_find(item(**keys), _FIND))
        if (status := answers[-1][0].get("Status")) != 0:
            raise self._refusal("the query", status)
        return [found for status, found in answers if status.Status in _PENDING and found]

    def _move(self, link: Association, **keys: str) -> int:
        *_, (last, _) = link.send_c_move(item(**keys), self.own_title, _MOVE)
        if last.get("Status") == _UNKNOWN_DESTINATION:
            raise PeerFailed(
                f"{self} does not know {self.own_title}: enter this service there as a destination"
            )
        if last.get("Status") != 0:
            raise self._refusal(f"to send all files to {self.own_title}", last.get("Status"))
        return int(last.get("NumberOfCompletedSuboperations") or 0)

    def _refusal(self, what: str, status: int | None) -> PeerFailed:
        return PeerFailed(
            f"{self} broke off" if status is None else f"{self} refused {what}, with status {status:04X}"
        )

    @contextmanager
    def _association(self, *classes: str) -> Iterator[Association]:
        entity = AE(self.own_title)
        entity.connection_timeout = entity.acse_timeout = _CONNECT_S
        entity.dimse_timeout = entity.network_timeout = _ANSWER_S
        for sop_class in classes:
            entity.add_requested_context(sop_class)
        try:
            link = entity.associate(
                self.host,
                self.port,
                ae_title=self.title,
                tls_args=(self.tls, self.host) if self.tls else None,
            )
        except OSError as error:
            raise PeerFailed(f"{self} cannot be reached: {error.strerror}") from error
        try:
            if link.is_rejected:
                raise PeerFailed(f"{self} rejected {self.own_title}: check both titles there")
            if link.rejected_contexts:
                raise PeerFailed(f"{self} does not offer {link.rejected_contexts[0].abstract_syntax.name}")  # type: ignore[union-attr]
            if not link.is_established:
                raise PeerFailed(f"{self} cannot be reached")
            yield link
        except RuntimeError as error:  # pynetdicom's word for an association that has ended.
            raise self._refusal("", None) from error
        finally:
            link.release()
