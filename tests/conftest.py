import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

# Idle BLAS threads spin, which starves parallel workers. This must come before numpy is imported.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# So do those of torch.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

REAL_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def pytest_collection_finish():
    """Collecting imports torch and every test, which each later search for garbage would go through."""
    gc.collect()
    gc.freeze()
    bytes(30 * 2**20)  # see `lasting_imports`


@pytest.fixture(scope="session", autouse=True)
def crash_logs_stay_in_the_tests(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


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
