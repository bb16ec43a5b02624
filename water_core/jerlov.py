"""Jerlov's water types as a camera sees them. Every array is red, green and blue, per metre.

The spectra are from the `jerlov` package: Williamson and Hollins (2022), "Measured IOPs of Jerlov water types",
Applied Optics 61, 9951-9961. © Crown copyright 2022, Dstl, under the Open Government Licence v3.0.
"""

from functools import cache

import jerlov
import numpy as np

from water_core.arrays import Float64
from water_core.optics import Optics

JERLOV_TYPES = ("IB", "II", "III", "1C", "3C", "5C")
"""The measured types, from clear ocean to turbid coast."""
_WAVELENGTHS_NM = np.arange(415.0, 701.0, 5.0)
_PEAKS_NM, _WIDTH_NM = (610, 535, 465), 25
"""A typical camera's channels, as Gaussians."""
_PATH_M = 3.0
"""A wide band's effective coefficient falls with path length, so it is evaluated at this one."""
_SCATTERING_LOSS = 0.1
"""The fraction of scattered light that an image loses. The rest is deflected too little to leave a uniform patch.

It is fitted to Jerlov's own diffuse coefficients, which define the types, and matches them to 14 % rms.
"""


def integrate_channels(spectrum_per_m: Float64) -> Float64:
    """The coefficients [3] that transmit as much white light as `spectrum_per_m`, sampled at `_WAVELENGTHS_NM`."""
    responses = np.exp(-(np.subtract.outer(_PEAKS_NM, _WAVELENGTHS_NM) ** 2) / (2 * _WIDTH_NM**2))
    return -np.log(responses @ np.exp(-spectrum_per_m * _PATH_M) / responses.sum(1)) / _PATH_M


@cache
def _load_spectra(name: str) -> tuple[Float64, Float64]:
    water = jerlov.water(name, source="williamson2022")
    return water.a(_WAVELENGTHS_NM), water.b(_WAVELENGTHS_NM)


def compute_absorption_and_scattering(name: str) -> tuple[Float64, Float64]:
    """The measured a and b. Their sum is the beam attenuation."""
    absorption, scattering = _load_spectra(name)
    return integrate_channels(absorption), integrate_channels(scattering)


def compute_jerlov_optics(name: str, veiling_light: tuple[float, float, float]) -> Optics:
    """Attenuation is a + 0.1 b. Along a level path, backscatter builds up at that same rate.

    The veiling light depends on the daylight and the exposure, not on the type alone.
    """
    absorption, scattering = _load_spectra(name)
    red, green, blue = integrate_channels(absorption + _SCATTERING_LOSS * scattering).tolist()
    return Optics((red, green, blue), (red, green, blue), veiling_light)


def find_nearest_jerlov_type(optics: Optics) -> str:
    """Compares the logarithms of the attenuations, which must be per metre."""
    references = [compute_jerlov_optics(name, optics.veiling_light).attenuation_per_m for name in JERLOV_TYPES]
    return JERLOV_TYPES[(np.log(np.maximum(optics.attenuation_per_m, 1e-3) / references) ** 2).sum(1).argmin()]
