"""From the beam to an imaging panel's calibrated pixels."""

import numpy as np
from scipy import fft, special

from epidverify.core.arrays import Floats
from epidverify.core.grid import Grid
from epidverify.core.planes import Signal
from epidverify.core.resample import interpolate
from epidverify.simulate.detector import Detector, Incident, binned, on_axis, radial_map
from epidverify.simulate.parts import COARSE, FINE, SAD_MM, Panel
from epidverify.simulate.spectrum import RADII_MM, Spectrum

_GHOST_MU = 4.0
_FLOOD_NOISE = 0.001
_DARK_NOISE = 1e-3  # in MU, for each root MU of the beam's duration
# The depths behind the phosphor, scaled to the isocentre, of the arm's rails and of its motor housing.
_RAILS_DEPTH_MM, _HOUSING_DEPTH_MM = 14.0, 40.0
# Single columns drift by this share of what the whole panel does, as on a real aS1200.
_COLUMN_DRIFT_SHARE, _DRIFTING_COLUMNS = 0.5, 16


def pixel_grid(panel: Panel) -> Grid:
    """The panel where its header puts it: centred on the axis."""
    pitch_mm, rows, columns = panel.type.pixel_mm * SAD_MM / panel.sid_mm, panel.type.rows, panel.type.columns
    return Grid(-pitch_mm * (columns - 1) / 2, -pitch_mm * (rows - 1) / 2, pitch_mm, pitch_mm, columns, rows)


def axis_position_mm(panel: Panel, gantry_deg: Floats) -> Floats:
    """Where the beam's axis appears on the sagging panel: x and y for each angle."""
    angle = np.radians(gantry_deg)
    return np.asarray(panel.offset_mm + np.column_stack([np.sin(angle), np.cos(angle)]) * panel.sag_mm)


def _from_the_arm(light: Floats) -> Floats:
    """Backscatter from two rails and a housing. Each point of them shines evenly in all directions."""
    x_mm, y_mm = COARSE.x_mm, COARSE.y_mm[:, None]
    rails = special.expit((y_mm + 10) / 6) * np.exp(-(((np.abs(x_mm) - 55) / 16) ** 4))
    housing = special.expit((y_mm - 45) / 6) * special.expit((85 - np.abs(x_mm)) / 6)
    padded = (2 * COARSE.ny, 2 * COARSE.nx)
    apart_mm = (COARSE.dx_mm * fft.fftfreq(padded[0], 1 / padded[0])).astype(np.float32)
    back = np.zeros(COARSE.shape, np.float32)
    for metal, depth_mm in ((0.5 * rails, _RAILS_DEPTH_MM), (housing, _HOUSING_DEPTH_MM)):
        spread = (depth_mm**2 + apart_mm**2 + apart_mm[:, None] ** 2) ** -1.5
        returned = fft.rfft2((light * metal).astype(np.float32), padded) * fft.rfft2(spread / spread.sum())
        back += fft.irfft2(returned)[: COARSE.ny, : COARSE.nx]
    return back


class Imager:
    """A panel calibrated for one beam quality, from a flood field and 100 mm of open field at 1 MU."""

    def __init__(
        self, panel: Panel, spectrum: Spectrum, flood: Incident, square: Incident, seed: int
    ) -> None:
        self._panel, self._seed, self._grid = panel, seed, pixel_grid(panel)
        self._phosphor = Detector(panel.slab, spectrum, panel.sid_mm / SAD_MM, panel.glare)
        gain = 1 / self._light(flood)
        if panel.type.signal_unit == "CU":
            # Varian's calibration puts back a diagonal profile, measured in water near the dose maximum.
            diagonal = np.diag(Detector("water-15", spectrum).absorbed(flood))
            gain *= radial_map(np.interp(RADII_MM, np.sqrt(2) * FINE.x_mm, diagonal))
        gain /= on_axis(gain * self._light(square)) * self._ghosting(100.0, np.array(100.0))
        # The flood field is taken at gantry 0, so its pattern stays on the pixels as the panel sags.
        x_mm, y_mm = axis_position_mm(panel, np.zeros(1))[0]
        self._gain = interpolate(gain, FINE, self._grid.shifted(-x_mm, -y_mm)).astype(np.float32)

    def _light(self, incident: Incident) -> Floats:
        light = self._phosphor.absorbed(incident)
        if self._panel.arm_backscatter:
            back = _from_the_arm(binned(light))
            light += self._panel.arm_backscatter * interpolate(back, COARSE, FINE)
        return light

    def _ghosting(self, beam_mu: float, pixel_mu: Floats) -> Floats:
        """Charge is lost to empty traps, which depends on the pixel's dose, and to the last frames."""
        return 1 - self._panel.ghosting / 2 * (1 / (1 + beam_mu / _GHOST_MU) + 1 / (1 + pixel_mu / _GHOST_MU))

    def _by_block(self, random: np.random.Generator, sd: float) -> Floats:
        rows, columns = (
            np.arange(pixels) * blocks // pixels
            for pixels, blocks in zip(self._grid.shape, self._panel.blocks, strict=True)
        )
        return random.normal(0, sd, self._panel.blocks).astype(np.float32)[rows][:, columns]

    def _dark_drift(self, day: int) -> Floats:
        """What each column reads with no beam, for each MU, since its dark field was taken."""
        random, columns = np.random.default_rng([self._seed, 8, day]), self._grid.nx
        by_group = random.normal(0, _COLUMN_DRIFT_SHARE, columns // _DRIFTING_COLUMNS + 1)
        drift = random.normal() + by_group[np.arange(columns) // _DRIFTING_COLUMNS]
        return np.asarray(self._panel.dark_drift_sd * drift, np.float32)

    def expected(self, incident: Incident, axis_mm: Floats) -> Signal:
        """The image without noise, ghosting or bad pixels, on pixels that lie where they truly are."""
        grid = self._grid.shifted(-axis_mm[0], -axis_mm[1])
        seen = interpolate(self._light(incident), FINE, grid)
        return Signal(grid, seen * self._gain * self._panel.signal_per_mu)

    def read(
        self, incident: Incident, mu: float, axis_mm: Floats, random: np.random.Generator, day: int
    ) -> Signal:
        """The image of a beam whose axis falls at `axis_mm` on the panel."""
        panel, shape = self._panel, self._grid.shape
        seen = interpolate(self._light(incident), FINE, self._grid.shifted(-axis_mm[0], -axis_mm[1]))
        values = seen * self._gain
        values *= self._ghosting(mu, values)
        variance = values * (100 * panel.noise_at_100_mu**2) + mu * _DARK_NOISE**2
        values += np.sqrt(variance) * random.standard_normal(shape, np.float32)

        own = np.random.default_rng([self._seed, 2])  # what stays the same from image to image
        values *= 1 + self._by_block(own, panel.block_gain_sd) + _FLOOD_NOISE * own.standard_normal(shape)
        values += mu * (self._by_block(random, panel.block_offset_sd) + self._dark_drift(day))
        values.flat[own.integers(values.size, size=panel.dead_pixels)] = 0
        hot = random.integers(values.size, size=random.poisson(panel.hot_pixels))
        values.flat[hot] += random.uniform(0.1, 2.0, len(hot)) * values.max()
        return Signal(self._grid, np.maximum(values, 0) * panel.signal_per_mu)
