import gc
import os
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings
from typer.main import get_command

# Idle BLAS threads spin, which starves parallel workers. This must come before numpy is imported.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# So do those of torch.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
if "PYTEST_XDIST_WORKER" in os.environ:
    # The other cores belong to the other workers. tests/core/test_threads.py uses several threads.
    os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

REAL_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def pytest_collection_modifyitems(items):
    """The first worker makes the slow shared fixtures at once, so that no other has to wait for them."""
    for fixture in ("demo_folder", "truebeam_machine"):
        if first := next((item for item in items if fixture in item.fixturenames), None):
            items.remove(first)
            items.insert(0, first)


def pytest_collection_finish():
    """Collecting imports torch and every test, which each later search for garbage would go through."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000, 20, 50)
    bytes(30 * 2**20)  # see `lasting_imports`


@pytest.fixture(scope="session", autouse=True)
def crash_logs_stay_in_the_tests(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session", autouse=True)
def nothing_is_made_twice():
    from remembered import ORIGINALS, PLACES, remembering

    with pytest.MonkeyPatch.context() as patch:
        for place, most in PLACES.items():
            patch.setattr(place, remembering(ORIGINALS[place], most))
        # Typer would build every command again for each call.
        patch.setattr("typer.testing._get_command", cache(get_command), raising=False)
        yield


@pytest.fixture
def afresh(monkeypatch):
    """Every call is computed, as outside the tests: see remembered.py."""
    from remembered import ORIGINALS

    for place, function in ORIGINALS.items():
        monkeypatch.setattr(place, function)


@pytest.fixture(scope="session")
def real_data():
    if not REAL_DATA.is_dir():
        pytest.skip("the public data set is not at ../shared/data")
    return REAL_DATA


def made_once(tmp_path_factory, name, make):
    """Parallel workers share their parent folder, so that only one of them calls `make(folder)`."""
    from filelock import FileLock

    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / name
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            make(folder)
    return folder


@pytest.fixture(scope="session")
def truebeam_machine(real_data, tmp_path_factory):
    """The real TrueBeam, commissioned in both qualities. Tests must not change it."""
    from epidverify.api.commission import commission

    inputs = [real_data / "truebeam" / quality / "commission" for quality in ("6x", "6fff")]
    return made_once(tmp_path_factory, "truebeam", lambda folder: commission(inputs, folder))


@pytest.fixture(scope="session")
def demo_folder(tmp_path_factory):
    """A demo, run in a folder that held a file `machine`. What it printed is in `printed.txt` beside it."""
    from clinic import run

    def make(folder):
        folder.mkdir()
        (folder / "machine").write_text("the user's own")
        shown = run("demo", folder)
        assert shown.exit_code == 0
        (folder / "printed.txt").write_text(shown.stdout, "utf-8")

    return made_once(tmp_path_factory, "demo", make) / "demo-2"
