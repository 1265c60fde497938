"""Read every real log beside pylinac and pymedphys, and time reading and checking a 3 MB trajectory log.

python benchmarks/logs.py DATA --pylinac PYTHON --pymedphys PYTHON

Each PYTHON is that of an environment with the peer. Times are of the CPU, as the median of several runs.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

TIMED = "logs/truebeam/QA_PFRAHD_T1.1_PF_RA_20181220133453.bin"
ITS_PLAN = "truebeam/6x/commission/RP.arc-fence.dcm"
AGREES_WITHIN = 0.01


def cpu_s(work, runs=9):
    times = []
    for _ in range(runs + 1):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return statistics.median(times[1:])


def by_pylinac(file):
    """In this program's units and frame. pylinac gives cm, positive outward, and Varian's angles."""
    from pylinac import load_log

    log = load_log(file)
    axes, tracks = log.axis_data, {}
    is_dynalog, leaves = file.endswith(".dlg"), axes.mlc.leaf_axes
    for side in ("actual", "expected"):
        banks = np.array([getattr(leaves[leaf], side) for leaf in sorted(leaves)]).T.reshape(
            -1, 2, len(leaves) // 2
        )
        tracks[f"{side} leaves_mm"] = 10 * banks[:, ::-1] * [[-1], [1]]
    for side in ("actual",) if is_dynalog else ("actual", "expected"):
        for name in ("gantry", "collimator"):
            tracks[f"{side} {name}_deg"] = 180 - getattr(getattr(axes, name), side)
        for axis in "xy":
            jaws = [getattr(getattr(axes.jaws, f"{axis}{number}"), side) for number in (1, 2)]
            tracks[f"{side} jaws_{axis}_mm"] = 10 * np.transpose(jaws) * [-1, 1]
    if not is_dynalog:
        tracks |= {"mu": axes.mu.actual, "actual couch_deg": 180 - axes.couch.rotn.actual}
    return tracks


def by_pymedphys(file):
    import pymedphys

    delivery = pymedphys.Delivery.from_trf(file)
    return {
        "mu": np.array(delivery.monitor_units),
        "actual gantry_deg": np.array(delivery.gantry),
        "actual collimator_deg": np.array(delivery.collimator),
        "actual jaws_y_mm": np.array(delivery.jaw)[:, ::-1] * [-1, 1],
        "actual leaves_mm": np.array(delivery.mlc)[:, ::-1, ::-1].transpose(0, 2, 1) * [[-1], [1]],
    }


def as_peer(folder, *files):
    """This part runs in the peer's environment."""
    for index, file in enumerate(files):
        np.savez(
            Path(folder, f"{index}.npz"), **(by_pymedphys if file.endswith(".trf") else by_pylinac)(file)
        )
    if timed := [file for file in files if Path(file).name == Path(TIMED).name]:
        from pylinac import TrajectoryLog

        print(json.dumps(cpu_s(lambda: TrajectoryLog(timed[0]), 3)))


def own_tracks(file):
    from epidverify.formats.files import InputFile
    from epidverify.formats.logs.read import read_logs

    files = [file, file.with_name("B" + file.name[1:])] if file.suffix == ".dlg" else [file]
    logs = read_logs([InputFile(each) for each in files])
    starts_mu = np.cumsum([0, *(log.delivered for log in logs)])
    tracks = {"mu": np.concatenate([mu + log.meter for mu, log in zip(starts_mu, logs, strict=False)])}
    for side in ("actual", "expected"):
        for name in logs[0].actual.tracks():
            tracks[f"{side} {name}"] = np.concatenate([getattr(getattr(log, side), name) for log in logs])
    return tracks


def compared(python, files, worst):
    """Adds each unit's largest difference to `worst`, and returns what the peer printed."""
    with tempfile.TemporaryDirectory() as folder:
        words = [python, __file__, "--as-peer", folder, *map(str, files)]
        printed = subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout
        for index, file in enumerate(files):
            own = own_tracks(file)
            for name, theirs in np.load(Path(folder, f"{index}.npz")).items():
                unit, apart = name.rpartition("_")[2], own[name] - theirs
                apart = (apart + 180) % 360 - 180 if unit == "deg" else apart
                worst[unit] = max(worst.get(unit, 0), float(np.abs(apart).max()))
    return printed


def main():
    from epidverify.api.logs import check_logs
    from epidverify.formats.files import InputFile
    from epidverify.formats.logs.read import read_logs

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the public data set")
    parser.add_argument("--pylinac", default=sys.executable)
    parser.add_argument("--pymedphys", default=sys.executable)
    given, worst = parser.parse_args(), {}
    varian = [*sorted(given.data.glob("logs/*/*.bin")), *sorted(given.data.glob("logs/*/A*.dlg"))]
    elekta = sorted(given.data.glob("logs/*/*.trf"))
    pylinac_s = json.loads(compared(given.pylinac, varian, worst).splitlines()[-1])
    compared(given.pymedphys, elekta, worst)
    print(f"{len(varian) + len(elekta)} logs. The largest differences from the peers:")
    print(", ".join(f"{apart:.5f} {unit}" for unit, apart in worst.items()))
    log, plan = given.data / TIMED, given.data / ITS_PLAN
    read_s, checked_s = cpu_s(lambda: read_logs([InputFile(log)])), cpu_s(lambda: check_logs([log, plan]))
    print(f"A log of {log.stat().st_size / 1e6:.1f} MB is read in {1000 * read_s:.0f} ms, ", end="")
    print(f"and by pylinac in {1000 * pylinac_s:.0f} ms: {pylinac_s / read_s:.0f} times as long.")
    print(f"With its plan it is read, matched and checked in {1000 * checked_s:.0f} ms.")
    sys.exit(max(worst.values()) > AGREES_WITHIN)


if __name__ == "__main__":
    as_peer(*sys.argv[2:]) if sys.argv[1:2] == ["--as-peer"] else main()
