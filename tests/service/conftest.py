import pytest
from argon2 import PasswordHasher, profiles
from clinic import Clinic
from service.harness import SQUARE, Desk

from epidverify.clinic.accounts import users


@pytest.fixture(autouse=True)
def cheap_hashes(monkeypatch):
    monkeypatch.setattr(users, "_hasher", PasswordHasher.from_parameters(profiles.CHEAPEST))


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing takes longer than verifying these small beams. The browser's test has real figures."""
    from matplotlib.figure import Figure

    monkeypatch.setattr("epidverify.report.figure.beam_figure", lambda beam, maps: Figure((0.1, 0.1)))


@pytest.fixture(scope="session")
def linac(tmp_path_factory):
    return Clinic(tmp_path_factory.mktemp("linac"))


@pytest.fixture
def desk(linac, tmp_path, no_figures):
    desk = Desk(tmp_path / "data", linac.folder)
    with desk.store:
        yield desk


@pytest.fixture
def approved(desk, linac, tmp_path):
    """A plan of one beam, in `tmp_path / "in"`, whose version 1 passed and was approved."""
    plan = linac.case(tmp_path / "in", [SQUARE])
    desk.upload(tmp_path / "in")
    desk.work()
    desk.decide().raise_for_status()
    assert desk.state() == ("pass", "approved", 1)
    return plan
