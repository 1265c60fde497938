import pytest
from builders import l_shaped_beam
from clinic import Clinic

from epidverify.core.threads import pool_size, thread_pool


@pytest.mark.parametrize(
    ("cores", "stated", "size"), [(16, "", 16), (16, "6,1", 6), (2, "8", 2), (3, "0", 3), (16, "1", 1)]
)
def test_every_pool_obeys_the_cores_and_the_stated_number(monkeypatch, cores, stated, size):
    monkeypatch.setattr("numba.core.config.NUMBA_NUM_THREADS", cores)
    monkeypatch.setenv("OMP_NUM_THREADS", stated)
    assert pool_size() == thread_pool(compiled=True)._max_workers == size
    assert thread_pool()._max_workers == min(size, 4)


def test_a_repeat_on_several_threads_gives_the_same_result(tmp_path, monkeypatch, afresh):
    clinic = Clinic(tmp_path / "linac")
    plan = clinic.plan(tmp_path / "case", [l_shaped_beam()])
    clinic.deliver(tmp_path / "case/1.dcm", plan, l_shaped_beam(collimator=32))

    def verified(threads):
        monkeypatch.setattr("epidverify.core.threads.pool_size", lambda: threads)
        return clinic.verify(tmp_path / "case").beams[0]

    alone = verified(1)
    assert alone.findings and verified(3) == alone
