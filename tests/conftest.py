import os
from pathlib import Path

import pytest
from hypothesis import settings

# Idle BLAS threads spin, which starves parallel workers. This must come before numpy is imported.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

REAL_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def real_data():
    if not REAL_DATA.is_dir():
        pytest.skip("the public data set is not at ../shared/data")
    return REAL_DATA


@pytest.fixture(scope="session")
def truebeam_machine(real_data, tmp_path_factory):
    """The real TrueBeam, commissioned in both qualities. Tests must not change it."""
    from filelock import FileLock

    from epidverify.api.commission import commission

    base = tmp_path_factory.getbasetemp()
    # Parallel workers share their parent folder, so that only one of them does the fit.
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "truebeam"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            commission(
                [real_data / "truebeam" / quality / "commission" for quality in ("6x", "6fff")], folder
            )
    return folder
