import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import wait

import pytest
from batch_jobs import act

from epidverify.core.errors import EpidVerifyError, InputError
from epidverify.jobs import cluster
from epidverify.jobs.executor import Executor, JobError, Stopped, Supervision


def outcomes_of(executor, jobs, marker=None):
    with executor:
        outcomes = list(executor.run(act, {job: (job, marker if "once" in job else None) for job in jobs}))
    assert sorted(outcome.key for outcome in outcomes) == sorted(jobs)
    return {outcome.key: outcome for outcome in outcomes}


def test_one_worker_is_this_process_and_errors_stop_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    outcomes = outcomes_of(Executor(1), ["refuse", "bug", "pid"])
    assert outcomes["pid"].result() == os.getpid()
    with pytest.raises(InputError, match="damaged"):
        outcomes["refuse"].result()
    (log,) = tmp_path.rglob("*.log")
    assert str(outcomes["bug"].error).endswith(f"(ZeroDivisionError): the details are in {log}")
    assert "return 1 / 0" in log.read_text()


def test_progress_counts_the_jobs():
    seen = []
    list(Executor(1).run(act, {1: ("a",), 2: ("b",)}, "Acting", lambda *step: seen.append(step)))
    assert seen == [("Acting", 0, 2), ("Acting", 1, 2)]


def test_a_dying_process_costs_only_the_job_that_kills_it_again(tmp_path):
    outcomes = outcomes_of(Executor(2), ["die", "die once", "refuse", "threads", "pid"], tmp_path / "died")
    assert isinstance(outcomes["die"].error, JobError)
    assert isinstance(outcomes["refuse"].error, InputError)
    assert outcomes["threads"].result() == 1
    assert os.getpid() not in (outcomes["pid"].result(), outcomes["die once"].result())


def process_of(executor):
    pid = executor.call(act, "pid")
    (process,) = (child for child in multiprocessing.active_children() if child.pid == pid)
    return process


def test_a_supervised_job_that_hangs_is_killed_and_the_next_one_runs(monkeypatch):
    with Executor(1, supervision=Supervision(longest_s=600)) as executor:
        hung = process_of(executor)
        with monkeypatch.context() as patch, pytest.raises(JobError, match="was stopped"):
            patch.setattr(executor._workers, "_longest_s", 0)
            executor.call(act, "hang")
        assert wait([hung.sentinel], 60)
        assert executor.call(act, "pid") not in (hung.pid, os.getpid())


def test_a_stop_ends_the_running_job_without_an_outcome_and_starts_no_other():
    executor = Executor(1, supervision=Supervision(longest_s=600))
    worker = process_of(executor)
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(executor.call, act, "hang")
        while not executor._workers._busy:
            wait([worker.sentinel], 0.01)
        executor.stop()
        assert isinstance(call.exception(60), Stopped)
    with pytest.raises(Stopped):
        executor.call(act, "pid")


def local_cluster(workers):
    return pytest.importorskip("distributed").LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"allowed_failures": 0, "dashboard_address": "127.0.0.1:0"},
    )


def test_a_dying_dask_worker_loses_no_job(tmp_path):
    with local_cluster(1) as local:
        executor = Executor(scheduler=local.scheduler_address)
        outcomes = outcomes_of(executor, ["die once", "refuse", "pid"], tmp_path / "died")
    assert outcomes["die once"].result() == outcomes["pid"].result() != os.getpid()
    assert isinstance(outcomes["refuse"].error, InputError)


def test_a_cluster_without_workers_is_an_error_and_no_endless_wait(monkeypatch):
    monkeypatch.setattr(cluster, "WITHOUT_WORKERS_S", 0)
    with local_cluster(0) as local, pytest.raises(EpidVerifyError, match="has no worker"):
        outcomes_of(Executor(scheduler=local.scheduler_address), ["pid"])


def test_a_lost_scheduler_is_one_message(caplog):
    with local_cluster(0) as local:
        executor = Executor(scheduler=local.scheduler_address)
    with pytest.raises(EpidVerifyError, match="no longer answers"):
        outcomes_of(executor, ["pid"])
    assert "Traceback" not in caplog.text
