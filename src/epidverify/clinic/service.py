"""Starting and stopping the whole service: pages, receiver, watched folder, worker and courier."""

import ipaddress
import secrets
import shutil
import socket
import ssl
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import uvicorn
from filelock import FileLock, Timeout

from epidverify.clinic.accounts.users import has_accounts
from epidverify.clinic.analysis.analyst import SUPERVISION, Analyst
from epidverify.clinic.exchange.courier import Courier, Links
from epidverify.clinic.exchange.peer import Peer
from epidverify.clinic.intake.receiver import THIS_COMPUTER, TITLE, Sender, receiving
from epidverify.clinic.intake.watcher import Watcher
from epidverify.clinic.logs import log
from epidverify.clinic.store.database import DISK_ERRORS, Store, cause_of
from epidverify.clinic.web.app import Inlets, create_app
from epidverify.clinic.web.gate import LOOPBACK_NAMES
from epidverify.core.errors import InputError
from epidverify.jobs.executor import Executor, Stopped

_RETRY_S = 5.0


@dataclass(frozen=True)
class Settings:
    """`names` are those by which browsers on other computers reach this one. Port 0 is any free port."""

    data: Path
    host: str = "127.0.0.1"
    port: int = 8080
    names: Sequence[str] = ()
    certificate: Path | None = None
    key: Path | None = None
    dicom_host: str = "127.0.0.1"
    dicom_port: int = 11112
    dicom_unencrypted: bool = False
    senders: Sequence[str] = ()
    watch: Path | None = None
    quiet_s: float = 3.0
    fetch_from: str | None = None
    send_reports_to: str | None = None
    report_folder: Path | None = None
    peer_certificate: Path | None = None


@dataclass(frozen=True)
class Running:
    """`setup_url` is present until there is an account. `serve_pages` returns at Ctrl+C or `stop`."""

    store: Store
    url: str
    setup_url: str | None
    dicom_port: int
    watched: Path
    serve_pages: Callable[[], None]
    stop: Callable[[], None]


@contextmanager
def running(settings: Settings) -> Iterator[Running]:
    tls, senders = _tls(settings), [*THIS_COMPUTER, *map(Sender.parse, settings.senders)]
    dicom_is_open = not _is_loopback(settings.dicom_host)
    _check(settings, senders, dicom_is_open)
    links = _links(settings, dicom_is_open)
    with ExitStack() as stack:
        store = stack.enter_context(exclusive(settings.data))
        watched = settings.watch or store.folder.root / "inbox"
        if not settings.watch:
            watched.mkdir(exist_ok=True)
        listener = stack.enter_context(_listener(settings))
        dicom_tls = tls if dicom_is_open and not settings.dicom_unencrypted else None
        dicom_port = stack.enter_context(
            receiving(store, settings.dicom_host, settings.dicom_port, senders, dicom_tls)
        )
        with store.reading() as session:
            setup_code = None if has_accounts(session) else secrets.token_urlsafe(24)
        own_name = f"[{settings.host}]" if ":" in settings.host else settings.host
        names = [*settings.names, own_name, *LOOPBACK_NAMES]
        config = uvicorn.Config(
            create_app(store, names, setup_code, Inlets(TITLE, dicom_port, watched)),
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            ws="none",
            lifespan="off",
            timeout_graceful_shutdown=10,
            ssl_certfile=settings.certificate,
            ssl_keyfile=settings.key,
        )
        server, executor = uvicorn.Server(config), Executor(1, supervision=SUPERVISION)
        analyst = Analyst(store, executor, settings.quiet_s)
        watcher = Watcher(store, watched, settings.quiet_s)
        stack.enter_context(_repeating(store, "The watched folder", watcher.scan, 1.0))
        stack.enter_context(_repeating(store, "Analysis", analyst.step, 0.25))
        if links != Links():
            stack.enter_context(_repeating(store, "The exchange of files", Courier(store, links).step, 0.5))
        stack.callback(executor.stop)
        url = f"{'https' if tls else 'http'}://{names[0]}:{listener.getsockname()[1]}"
        yield Running(
            store,
            url,
            setup_code and f"{url}/setup#{setup_code}",
            dicom_port,
            watched,
            lambda: server.run([listener]),
            lambda: setattr(server, "should_exit", True),
        )


@contextmanager
def exclusive(data: Path) -> Iterator[Store]:
    """The data folder, for the one process that may analyse in it, cleared of unfinished work."""
    with Store(data) as store:
        lock = FileLock(store.folder.root / ".lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise InputError(f"{data}: a service is already running on it: stop that one first") from None
        try:
            shutil.rmtree(store.folder.unfinished, ignore_errors=True)
            store.folder.unfinished.mkdir(exist_ok=True)
            yield store
        finally:
            lock.release()


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        raise InputError(
            f"'{host}' is not an IP address of this computer: give one, or 0.0.0.0 for all"
        ) from None


def _check(settings: Settings, senders: Sequence[Sender], dicom_is_open: bool) -> None:
    tls = "give --tls-certificate and --tls-key"
    if not _is_loopback(settings.host) and not settings.certificate:
        raise InputError(f"pages on {settings.host} can be reached from other computers, and need TLS: {tls}")
    if not _is_loopback(settings.host) and not settings.names:
        raise InputError("give --name, the name in the certificate by which browsers reach this computer")
    if dicom_is_open and not settings.senders:
        raise InputError(f"DICOM on {settings.dicom_host} needs the senders' addresses: give --allow-sender")
    if dicom_is_open and not (settings.certificate or settings.dicom_unencrypted):
        raise InputError(f"DICOM on {settings.dicom_host} needs TLS: {tls}, or else --dicom-unencrypted")
    if not dicom_is_open and not all(sender.network.is_loopback for sender in senders):
        raise InputError("a sender on another computer cannot reach this one's loopback: give --dicom-host")
    if settings.watch:
        watch, data = settings.watch.resolve(), settings.data.resolve()
        if not watch.is_dir():
            raise InputError(f"{settings.watch}: there is no such folder to watch")
        if data.is_relative_to(watch):
            raise InputError(f"{settings.watch}: it holds the data folder: watch another")


def _links(settings: Settings, dicom_is_open: bool) -> Links:
    """Patient data goes to another computer only over TLS, unless the user says otherwise."""

    def peer(text: str | None) -> Peer | None:
        found = Peer.parse(text, TITLE) if text else None
        if not found or found.host in LOOPBACK_NAMES or found.host == "::1" or settings.dicom_unencrypted:
            return found
        try:
            context = ssl.create_default_context(cafile=settings.peer_certificate)
            if settings.certificate:
                context.load_cert_chain(settings.certificate, settings.key)
        except OSError as error:
            raise InputError(f"{settings.peer_certificate}: cannot be loaded: give a PEM file") from error
        return replace(found, tls=context)

    links = Links(peer(settings.fetch_from), peer(settings.send_reports_to), settings.report_folder)
    if links.archive and links.archive.host not in (*LOOPBACK_NAMES, "::1") and not dicom_is_open:
        raise InputError(f"{links.archive} cannot send to this computer's loopback: give --dicom-host")
    if (
        links.report_folder
        and settings.watch
        and links.report_folder.resolve().is_relative_to(settings.watch.resolve())
    ):
        raise InputError(f"{links.report_folder}: it is in the watched folder: name another for the reports")
    return links


def _tls(settings: Settings) -> ssl.SSLContext | None:
    if settings.certificate is None:
        if settings.key:
            raise InputError("--tls-key needs --tls-certificate")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.certificate, settings.key, password="")
    except OSError as error:
        raise InputError(
            f"{settings.certificate}: cannot be loaded with its key: give PEM files that have no password"
        ) from error
    return context


def _listener(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        raise InputError(
            f"cannot listen on {settings.host} port {settings.port}: {error.strerror}: try --port"
        ) from error


@contextmanager
def _repeating(store: Store, name: str, step: Callable[[], bool | None], pause_s: float) -> Iterator[None]:
    """Call `step` in a thread, pausing unless it did something. A failure is shown, and tried again."""
    stopping = threading.Event()

    def repeat() -> None:
        while not stopping.is_set():
            try:
                wait_s = 0.0 if step() else pause_s
                store.troubles.pop(name, None)
            except Stopped:
                return
            except Exception as error:
                cause = cause_of(error) if isinstance(error, DISK_ERRORS) else "see service.log"
                if name not in store.troubles:
                    log.exception("%s is held up", name)
                store.troubles[name], wait_s = f"{name} is held up: {cause}.", _RETRY_S
            stopping.wait(wait_s)

    thread = threading.Thread(target=repeat, name=name, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join(30)
