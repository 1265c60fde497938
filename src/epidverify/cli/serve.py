"""The `serve` command."""

import signal
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer
from platformdirs import user_data_path

from epidverify.cli.common import clear_errors
from epidverify.cli.output import say

_PAGES, _DICOM = "Pages for other computers", "DICOM from other computers"
_EXCHANGE, _PEER = "The record-and-verify system", "TITLE@HOST:PORT"
DEFAULT_DATA = user_data_path("epidverify", appauthor=False) / "clinic"
Data = Annotated[Path, typer.Option("--data", help="The service's data folder.")]


def serve(
    data: Data = DEFAULT_DATA,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The pages' port.")] = 8080,
    dicom_port: Annotated[int, typer.Option(min=0, max=65535, help="The DICOM receiver's port.")] = 11112,
    watch: Annotated[
        Path | None, typer.Option(help="The folder to watch (default: inbox, in --data).")
    ] = None,
    settle: Annotated[
        float, typer.Option(min=0, max=600, help="Seconds without a new file before a plan is analysed.")
    ] = 3.0,
    host: Annotated[
        str, typer.Option(help="The address to listen on.", rich_help_panel=_PAGES)
    ] = "127.0.0.1",
    name: Annotated[
        list[str] | None,
        typer.Option(help="This computer's name in browsers' addresses.", rich_help_panel=_PAGES),
    ] = None,
    tls_certificate: Annotated[Path | None, typer.Option(help="A PEM file.", rich_help_panel=_PAGES)] = None,
    tls_key: Annotated[Path | None, typer.Option(help="Its key.", rich_help_panel=_PAGES)] = None,
    dicom_host: Annotated[
        str, typer.Option(help="The address to listen on.", rich_help_panel=_DICOM)
    ] = "127.0.0.1",
    allow_sender: Annotated[
        list[str] | None,
        typer.Option(help="ADDRESS or TITLE@ADDRESS. Repeat for more.", rich_help_panel=_DICOM),
    ] = None,
    dicom_unencrypted: Annotated[
        bool, typer.Option("--dicom-unencrypted", help="For systems that lack TLS.", rich_help_panel=_DICOM)
    ] = False,
    fetch_from: Annotated[
        str | None,
        typer.Option(
            metavar=_PEER, help="Let users fetch a patient's files from it.", rich_help_panel=_EXCHANGE
        ),
    ] = None,
    send_reports_to: Annotated[
        str | None,
        typer.Option(metavar=_PEER, help="Send it each decided report, as DICOM.", rich_help_panel=_EXCHANGE),
    ] = None,
    report_folder: Annotated[
        Path | None, typer.Option(help="Write each decided report there, as PDF.", rich_help_panel=_EXCHANGE)
    ] = None,
    peer_certificate: Annotated[
        Path | None,
        typer.Option(help="A PEM file that its certificate is trusted by.", rich_help_panel=_EXCHANGE),
    ] = None,
) -> None:
    """Run the clinic service: receive plans and images, then review, approve and trend them in a browser."""
    from epidverify.clinic.intake.receiver import TITLE
    from epidverify.clinic.logs import keep_logs_private
    from epidverify.clinic.service import Settings, running

    settings = Settings(
        data=data,
        host=host,
        port=port,
        names=name or (),
        certificate=tls_certificate,
        key=tls_key,
        dicom_host=dicom_host,
        dicom_port=dicom_port,
        dicom_unencrypted=dicom_unencrypted,
        senders=allow_sender or (),
        watch=watch,
        quiet_s=settle,
        fetch_from=fetch_from,
        send_reports_to=send_reports_to,
        report_folder=report_folder,
        peer_certificate=peer_certificate,
    )
    keep_logs_private()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), clear_errors(), running(settings) as service:
        keep_logs_private(service.store.folder.root / "service.log")
        say(f"Data folder:    {service.store.folder.root}")
        say(f"Watched folder: {service.watched}")
        say(f"DICOM:          {TITLE} on {dicom_host} port {service.dicom_port}")
        if service.setup_url:
            say(f"First account:  {service.setup_url}", "bold")
        say(f"Pages:          {service.url}")
        say("Press Ctrl+C to stop.")
        service.serve_pages()
