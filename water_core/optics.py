"""How water changes the light that reaches a camera, for NumPy arrays and torch tensors."""

from dataclasses import dataclass

from array_api_compat import array_namespace

from water_core.arrays import Array


@dataclass(frozen=True)
class Optics:
    """Coefficients for red, green and blue, in linear light. Per unit of length if a survey has no scale."""

    attenuation_per_m: tuple[float, float, float]
    backscatter_per_m: tuple[float, float, float]
    veiling_light: tuple[float, float, float]


def decode_srgb(srgb: Array) -> Array:
    xp = array_namespace(srgb)
    is_linear = srgb < 0.04045
    return xp.where(is_linear, srgb / 12.92, xp.exp(2.4 * xp.log((xp.where(is_linear, 1.0, srgb) + 0.055) / 1.055)))


def encode_srgb(light: Array) -> Array:
    xp = array_namespace(light)
    is_linear = light < 0.0031308
    # The power's gradient is infinite at zero, even in the branch that is not taken.
    return xp.where(is_linear, light * 12.92, 1.055 * xp.exp(xp.log(xp.where(is_linear, 1.0, light)) / 2.4) - 0.055)


def apply_water_optics(
    radiance: Array, path_m: Array, attenuation_per_m: Array, backscatter_per_m: Array, veiling_light: Array
) -> Array:
    """Linear light after a path through water (Akkaynak and Treibitz 2018). Coefficients are per channel."""
    xp = array_namespace(radiance)
    return radiance * xp.exp(-attenuation_per_m * path_m) + veiling_light * (1 - xp.exp(-backscatter_per_m * path_m))


def compute_fresnel_reflectance(cos_air: Array, cos_water: Array, refractive_index: float) -> Array:
    """The fraction of unpolarised light that the surface reflects."""
    s_amplitude = (cos_air - refractive_index * cos_water) / (cos_air + refractive_index * cos_water)
    p_amplitude = (refractive_index * cos_air - cos_water) / (refractive_index * cos_air + cos_water)
    return (s_amplitude * s_amplitude + p_amplitude * p_amplitude) / 2
