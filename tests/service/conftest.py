"""One service for all the tests. Each gets a fresh copy of a prepared data folder under it."""

import shutil
from functools import cache

import PIL.Image
import pytest
from argon2 import PasswordHasher, profiles
from clinic import Clinic
from service.harness import SQUARE, Desk, overdose

from epidverify.clinic.accounts import users


@pytest.fixture(autouse=True)
def cheap_hashes(monkeypatch):
    monkeypatch.setattr(users, "_hasher", PasswordHasher.from_parameters(profiles.CHEAPEST))


@pytest.fixture
def quick_analyses(monkeypatch):
    """Without the figures and the search for the smallest errors, which take most of the time."""
    monkeypatch.setattr("epidverify.report.figure.beam_figure", lambda *_: PIL.Image.new("RGB", (8, 8)))
    monkeypatch.setattr("epidverify.diagnose.diagnosis._detectable", lambda *_, **__: {})


@pytest.fixture(scope="session")
def linac(tmp_path_factory):
    return Clinic(tmp_path_factory.mktemp("linac"))


@pytest.fixture(scope="session")
def prepared(linac, tmp_path_factory):
    """`prepared(name)` gives the desk, a data folder in that state, and the plan with its files' folder."""
    root = tmp_path_factory.mktemp("prepared")

    @cache
    def prepare(name):
        if name == "empty":
            desk, plan = Desk(root / "data", linac.folder), None
            desk.boss, desk.kim = desk.account("boss", "administrator"), desk.account("kim", "physicist")
        else:
            desk, empty, _, _ = prepare("empty")
            desk.start_from(empty)
            plan = linac.plan(root / f"{name}-in", [SQUARE])
            linac.deliver(root / f"{name}-in/1.dcm", plan, SQUARE, overdose if name == "failed" else None)
            desk.upload(root / f"{name}-in")
            desk.work()
        desk.store.engine.dispose()
        return desk, shutil.copytree(root / "data", root / name), plan, root / f"{name}-in"

    return prepare


@pytest.fixture
def desk(prepared, cheap_hashes, quick_analyses):
    """The physicist pat, with the machine `one`. `desk.boss` and `desk.kim` are two others, logged in."""
    desk, folder, _, _ = prepared("empty")
    desk.start_from(folder)
    yield desk
    desk.store.engine.dispose()


def _with_plan(name, desk, prepared, tmp_path):
    _, folder, plan, files = prepared(name)
    desk.start_from(folder)
    shutil.copytree(files, tmp_path / "in")
    return plan


@pytest.fixture
def passed(desk, prepared, tmp_path):
    """A plan of one beam, from `tmp_path / "in"`, whose version 1 passed. Its image is file 1."""
    return _with_plan("passed", desk, prepared, tmp_path)


@pytest.fixture
def failed(desk, prepared, tmp_path):
    return _with_plan("failed", desk, prepared, tmp_path)


@pytest.fixture
def approved(desk, passed):
    desk.decide().raise_for_status()
    return passed


_fits = {}


@pytest.fixture
def quick_fits(monkeypatch):
    """The same images are fitted once, and their report has no plots."""
    from epidverify.api import commission

    def fit_images(pairs, *others, fit=commission.fit_images):
        if (key := tuple(pair.image.acquisition.source.sha256 for pair in pairs)) not in _fits:
            _fits[key] = fit(pairs, *others)
        return _fits[key]

    monkeypatch.setattr(commission, "fit_images", fit_images)
    for plot in ("_residuals", "_panel"):
        monkeypatch.setattr(
            f"epidverify.report.commissioning.{plot}", lambda _: PIL.Image.new("RGB", (80, 8))
        )
