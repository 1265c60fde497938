"""The API for the record-and-verify system."""

from typing import Annotated

from fastapi import APIRouter, Query

from epidverify.clinic.exchange import courier
from epidverify.clinic.review import listings
from epidverify.clinic.store.tables import Transfer
from epidverify.clinic.web.gate import TheStore, View, Who
from epidverify.clinic.web.schemas import Listed, TransferRow
from epidverify.core.criteria import Record

router = APIRouter()


class FetchRequest(Record):
    patient_id: str
    with_ct: bool = False


@router.get("/transfers")
def list_transfers(paging: Annotated[listings.Paging, Query()], session: View) -> Listed[TransferRow]:
    return Listed[TransferRow].model_validate(listings.page_of(session, Transfer, [], paging.page))


@router.post("/transfers", status_code=202)
def fetch(wanted: FetchRequest, store: TheStore, user: Who) -> dict[str, int]:
    return {"transfer": courier.ask_to_fetch(store, wanted.patient_id, wanted.with_ct, user.name)}


@router.post("/transfers/{transfer}/retry", status_code=204)
def try_now(transfer: int, store: TheStore) -> None:
    courier.try_now(store, transfer)
