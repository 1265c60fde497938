"""A simulated iViewGT image to dose by `unet`, beside `unet-paper` at 1024² in eager torch.

Times do not depend on weights, so neither network is trained. An untrained `unet` adds nothing to the
analytic dose, which is checked against the simulator's. The answer of `unet-paper` cannot be checked.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from epidverify.compare.statistics import compare
from epidverify.convert.analytic import AnalyticConverter
from epidverify.convert.cleaning import clean
from epidverify.convert.paper_unet import Frame, PaperSettings, PaperUnetConverter
from epidverify.convert.unet import MODULATION_FILE, MODULATION_GRID, NETWORK_FILE, UnetConverter
from epidverify.core.criteria import GammaCriteria
from epidverify.core.grid import Grid
from epidverify.core.planes import Dose, Signal
from epidverify.core.progress import silent
from epidverify.core.resample import interpolate
from epidverify.formats.images.read import read_image
from epidverify.machine.folder import load_machine
from rows.common import agreed, faster, growth, memory

PIXELS, TENFOLD = 1024, 3238
# glibc would otherwise return each large block to the system, which slows torch by more than half.
KEPT_MEMORY = {"MALLOC_TRIM_THRESHOLD_": 4 * 10**9, "MALLOC_MMAP_THRESHOLD_": 4 * 10**9}


def prepare(setup):
    from safetensors.numpy import save

    from epidverify.formats.images.write import write_image
    from epidverify.learn.export import onnx_of
    from epidverify.learn.unet.network import Corrector, Trunk
    from epidverify.simulate.plans import make_plan
    from epidverify.studies.linacs import commissioned

    linac = commissioned("agility", 1, setup.folder, silent).linac
    delivery = linac.deliver(make_plan(linac, "head-and-neck", "arc").beams[0], (), 1)
    write_image(setup.folder / "image.dcm", delivery.image)
    np.savez(setup.folder / "true.npz", gy=delivery.dose.gy, **vars(delivery.dose.grid))
    (setup.folder / NETWORK_FILE).write_bytes(onnx_of(Corrector(Trunk()), 1))
    (setup.folder / MODULATION_FILE).write_bytes(save({"gains": np.ones(MODULATION_GRID.shape, np.float32)}))


def inputs(folder, pixels=PIXELS):
    model = load_machine(Path(folder, "agility-1")).machine.qualities["6x"]
    image = read_image(Path(folder, "image.dcm"))
    if pixels != PIXELS:
        own = image.signal.grid
        fine = Grid(own.x0_mm, own.y0_mm, *[own.dx_mm * (PIXELS - 1) / (pixels - 1)] * 2, pixels, pixels)
        image = replace(image, signal=Signal(fine, interpolate(image.signal.values, own, fine)))
    return image, AnalyticConverter(model.beam, model.calibration.panel)


def ours(folder, pixels):
    image, analytic = inputs(folder, int(pixels))
    files = {name: Path(folder, name).read_bytes() for name in (NETWORK_FILE, MODULATION_FILE)}
    converter = UnetConverter.from_files(files, analytic)

    def save(dose):
        np.savez(Path(folder, f"ours-{pixels}.npz"), gy=dose.gy, **vars(dose.grid))

    return lambda: converter.dose_of(clean(image), image.acquisition), save


def of_the_paper(folder):
    import torch

    from epidverify.learn.paper.network import PaperUnet

    # This layout makes the peer 1.6 times faster.
    (image, analytic), network = inputs(folder), PaperUnet(0).eval().to(memory_format=torch.channels_last)
    grid = image.signal.grid
    frame = Frame(grid=grid, kept=grid.box.grown(-10), crop_mm=10, sid_mm=image.acquisition.sid_mm)
    settings = PaperSettings(frame=frame, unit_signal=float(image.signal.values.max()), unit_gy=1)
    converter = PaperUnetConverter(network.infer, np.ones(grid.shape, np.float32), settings, analytic.panel)
    return lambda: converter.dose_of(clean(image), image.acquisition), lambda _: None


def stored_dose(file):
    arrays = dict(np.load(file))
    gy = arrays.pop("gy")
    return Dose(Grid(**{name: value.item() for name, value in arrays.items()}), gy)


def lines(setup):
    first = setup.first_run(ours, setup.folder, PIXELS)
    doses = (stored_dose(setup.folder / name) for name in ("true.npz", f"ours-{PIXELS}.npz"))
    percent = compare(*doses, GammaCriteria()).statistics.pass_rate_percent
    answers = agreed(percent >= 95, f"ours passes {percent:.1f} % against the true dose")
    large = setup.time(ours, setup.folder, TENFOLD, repeats=3, **KEPT_MEMORY)
    own = setup.time(ours, setup.folder, PIXELS, repeats=15, **KEPT_MEMORY)
    peer = setup.time(of_the_paper, setup.folder, **KEPT_MEMORY)
    yield (
        "`unet`, 1024² image to dose",
        "`unet-paper` in eager torch",
        answers,
        *faster(own.seconds, peer.seconds),
        memory(own, peer),
        growth(own.seconds, large.seconds, large.mb),
        first,
    )
    single = KEPT_MEMORY | {f"{name}_NUM_THREADS": 1 for name in ("NUMBA", "OMP", "MKL")}
    own = setup.time(ours, setup.folder, PIXELS, repeats=15, **single)
    peer = setup.time(of_the_paper, setup.folder, **single)
    figures = *faster(own.seconds, peer.seconds), memory(own, peer)
    yield "The same, on one thread", "The same, on one thread", "", *figures, "", ""
