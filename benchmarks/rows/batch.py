"""An archive on two single-threaded Dask workers, beside one, and again with a worker killed.

The plans have one sliding window each, on a made-up 280×260 panel. Times are always by the clock.
"""

import json
import logging
import os
import re
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import distributed
from clinic import Clinic
from inputs import sweep
from measuring import EPIDVERIFY, cost_of

from epidverify.core.plan import Patient
from rows.common import agreed, faster, growth


def prepare(setup):
    """Every fifth delivery is 5 % low, so that the verdicts differ."""
    clinic = Clinic(setup.folder / "linac")
    for index in range(setup.plans):
        folder, beam = setup.folder / "archive" / str(index), sweep(index + 1)
        plan, factor = clinic.plan(folder, [beam], patient=Patient(str(index))), 0.95 if index % 5 == 4 else 1
        clinic.deliver(folder / "image.dcm", plan, beam, lambda values, _, factor=factor: factor * values)


def results_of(cost):
    return [{**json.loads(line), "verified_at": None} for line in cost.output.splitlines()]


def kill_a_busy_worker(client, after_s):
    """Its nanny starts another, as on a real cluster."""
    pids = client.run(os.getpid)
    time.sleep(after_s)
    for _ in range(1000):
        if busy := [worker for worker, tasks in client.processing().items() if tasks]:
            return os.kill(pids[busy[0]], signal.SIGKILL)
        time.sleep(0.02)
    raise SystemExit("No worker was busy, so none was killed")


def lines(setup):
    if not (setup.folder / "archive" / str(setup.plans - 1)).exists():
        shutil.rmtree(setup.folder / "archive")
        prepare(setup)
    cluster = distributed.LocalCluster(
        n_workers=1,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        silence_logs=logging.CRITICAL,
    )

    def verify(plans):
        folders = (setup.folder / "archive" / str(index) for index in range(plans))
        options = "--machine", setup.folder / "linac", "--json", "--scheduler", cluster.scheduler_address
        return cost_of(*EPIDVERIFY, "verify", *folders, *options)

    with cluster, distributed.Client(cluster) as client, ThreadPoolExecutor(1) as beside:
        verify(5)  # so that the worker has imported and compiled
        one = verify(setup.plans)
        cluster.scale(2)
        client.wait_for_workers(2)
        verify(5)
        few, two = verify(max(2, setup.plans // 10)), verify(setup.plans)
        # getrusage would give the peak of this process, which started the workers.
        statuses = client.run(Path("/proc/self/status").read_text).values()
        worker_mb = max(int(re.search(r"VmHWM:\s*(\d+)", status)[1]) for status in statuses) / 1024
        killing = beside.submit(kill_a_busy_worker, client, two.wall_s / 2)
        killed = verify(setup.plans)
        killing.result()
    expected = results_of(one)
    evaluated = [result for result in expected if result["verdict"] != "not_evaluated"]
    holds = len(evaluated) == setup.plans and expected == results_of(two) == results_of(killed)
    yield (
        f"{setup.plans} plans on two Dask workers",
        "One worker",
        agreed(holds, f"identical, also with a worker killed ({killed.wall_s:.0f} s)"),
        *faster(two.wall_s, one.wall_s),
        f"{two.mb:.0f} MB, and {worker_mb:.0f} MB a worker",
        f"from {len(results_of(few))} plans: {growth(few.wall_s, two.wall_s, two.mb)}",
        "",
    )
