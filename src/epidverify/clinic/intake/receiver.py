"""The DICOM storage service. docs/dicom.md has its conformance statement."""

import ipaddress
import socket
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, cast

from pydicom import uid
from pynetdicom import AE, evt, register_uid
from pynetdicom.service_class import StorageServiceClass

from epidverify.clinic.intake.files import LARGEST_BYTES, Origin, take
from epidverify.clinic.logs import log
from epidverify.clinic.store.database import DISK_ERRORS, Store, cause_of
from epidverify.clinic.store.tables import LogEntry
from epidverify.core.errors import InputError
from epidverify.formats.kinds import HALCYON_PLAN_CLASS, KINDS

TITLE = "EPIDVERIFY"
_VERIFICATION = "1.2.840.10008.1.1"
# Enhanced images cannot be judged, but one that was turned away would leave an earlier pass standing.
_CLASSES = tuple(sop_class for kind in KINDS.values() for sop_class in kind.classes)
# Explicit first: it keeps the type of Elekta's private scale factor.
_SYNTAXES: list[str] = [
    uid.ExplicitVRLittleEndian,
    uid.ImplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
    uid.DeflatedExplicitVRLittleEndian,
    uid.RLELossless,
    uid.JPEGLosslessSV1,
    uid.JPEGLossless,
]
SUCCESS, OUT_OF_RESOURCES, FAULT = 0x0000, 0xA700, 0xC211


@dataclass(frozen=True)
class Sender:
    """An address or network that may send, under any title or under one."""

    network: ipaddress.IPv4Network | ipaddress.IPv6Network
    title: str = ""

    @classmethod
    def parse(cls, text: str) -> "Sender":
        title, _, address = text.rpartition("@")
        try:
            return cls(ipaddress.ip_network(address.strip()), title.strip())
        except ValueError:
            raise InputError(f"'{text}' is not a sender: write an IP address, or TITLE@ADDRESS") from None

    def admits(self, title: str, address: str) -> bool:
        return self.title in ("", title.strip()) and ipaddress.ip_address(address) in self.network


THIS_COMPUTER = (Sender.parse("127.0.0.0/8"), Sender.parse("::1"))


@dataclass(frozen=True)
class _LateHandshake:
    """pynetdicom shakes hands in its listening thread, where one silent caller would block all others."""

    context: ssl.SSLContext

    def wrap_socket(self, connection: socket.socket, server_side: bool) -> ssl.SSLSocket:
        connection.settimeout(60)
        return self.context.wrap_socket(connection, server_side, do_handshake_on_connect=False)


@contextmanager
def receiving(
    store: Store, host: str, port: int, senders: Sequence[Sender], tls: ssl.SSLContext | None = None
) -> Iterator[int]:
    """Listen while the block runs, and yield the port."""
    # pynetdicom accepts a class that it does not know, and aborts the association when a file of it comes.
    register_uid(HALCYON_PLAN_CLASS, "HalcyonRTPlanStorage", StorageServiceClass)
    entity = AE(TITLE)
    entity.require_called_aet = True
    entity.maximum_pdu_size = 2**20
    entity.maximum_associations = 20
    for sop_class in (_VERIFICATION, *_CLASSES):
        entity.add_supported_context(sop_class, _SYNTAXES)
    handlers: list[Any] = [
        (evt.EVT_REQUESTED, _check_sender, [senders]),
        (evt.EVT_C_STORE, _store, [store]),
    ]
    context = cast(ssl.SSLContext, _LateHandshake(tls)) if tls else None
    try:
        server = entity.start_server((host, port), block=False, ssl_context=context, evt_handlers=handlers)
    except OSError as error:
        raise InputError(
            f"cannot listen on {host} port {port}: {error.strerror}: try --dicom-port"
        ) from error
    try:
        yield server.server_address[1] if server else port
    finally:
        entity.shutdown()


def _check_sender(event: evt.Event, senders: Sequence[Sender]) -> None:
    """pynetdicom carries on if this raises, so the refusal does not depend on getting to the end."""
    association, allowed = event.assoc, False
    address = association.requestor.address
    try:
        title = getattr(association.requestor.primitive, "calling_ae_title", "")
        allowed = any(sender.admits(title, address) for sender in senders)
    finally:
        if not allowed:
            log.warning("refused a DICOM sender at %s, as its address or title is not allowed", address)
            association.acse.send_reject(0x01, 0x01, 0x03)  # for good, by the user: caller not recognised
            association.kill()


def _store(event: evt.Event, store: Store) -> int:
    requestor, content = event.assoc.requestor, event.encoded_dataset()
    instance, sender = (
        str(event.file_meta.MediaStorageSOPInstanceUID),
        f"{requestor.ae_title} at {requestor.address}",
    )
    status, cause = OUT_OF_RESOURCES, f"it is past the limit of {LARGEST_BYTES // 2**20} MiB"
    if len(content) <= LARGEST_BYTES:
        try:
            take(store, content, "", Origin(sender, uid=instance))
        except DISK_ERRORS as error:
            cause = cause_of(error)
        except Exception:
            log.exception("a file could not be taken in")
            status, cause = FAULT, "epidverify itself failed"
        else:
            return SUCCESS
    store.refusals.add(instance, sender, cause)
    log.error("refused a file from %s: %s", requestor.address, cause)
    with suppress(*DISK_ERRORS), store.writing() as session:
        session.add(LogEntry(action="refused a file", detail=f"from {sender}: {cause}"))
    return status
