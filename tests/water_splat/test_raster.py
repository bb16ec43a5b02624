import numpy as np
import pytest
import torch
from gsplat.cuda import _torch_impl, _wrapper
from torch.testing import assert_close

from water_splat.raster import backend
from water_splat.raster.backend import Splats, rasterize_splats

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]


def rasterize_densely(splats, channels, width, height):
    """Every Gaussian at every pixel, in float64. Also returns the offsets, which keep their per-pixel gradients."""
    order = splats.depths.argsort()
    v, u = torch.meshgrid(torch.arange(height) + 0.5, torch.arange(width) + 0.5, indexing="ij")
    offsets = splats.centres_px.double()[..., None, None] - torch.stack([u, v])[:, None]
    offsets.retain_grad()
    (du, dv), (uu, uv, vv) = offsets, splats.conics.double()[..., None, None]
    alpha = splats.opacities[:, None, None] * torch.exp(-(uu * du * du + vv * dv * dv) / 2 - uv * du * dv)
    alpha = (alpha.clamp(max=0.999) * (alpha >= 1 / 255))[order]
    transmittance = (1 - alpha).cumprod(0)
    weights = transmittance / (1 - alpha) * alpha * (transmittance > 1e-4)
    return torch.einsum("cn,nhw->chw", channels.double()[:, order], weights), weights.sum(0), offsets


def make_scene(seed, count, channels, width, height):
    torch.manual_seed(seed)
    axes = torch.randn(count, 2, 2) * torch.rand(count, 1, 1) * 6
    conics = torch.linalg.inv(axes @ axes.mT + 0.3 * torch.eye(2)).flatten(1).T[[0, 1, 3]]
    centres = (torch.rand(2, count) * 1.4 - 0.2) * torch.tensor([[width], [height]])
    opacities = (torch.rand(count) * 1.3).clamp(max=1)
    return [centres, conics, opacities, torch.rand(count) + 1, torch.randn(channels, count)]


def to_leaf_tensors(scene, device="cpu"):
    leaves = [values.clone().to(device).requires_grad_() for values in scene]
    return Splats(*leaves[:4]), leaves[4]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("seed", "count", "channels", "size"), [(0, 40, 3, (37, 21)), (1, 700, 7, (70, 35)), (2, 1, 1, (3, 2))]
)
def test_values_and_gradients_match_a_dense_reference(device, seed, count, channels, size):
    scene = make_scene(seed, count, channels, *size)
    image_gradient = torch.randn(channels + 1, *size[::-1])
    inputs, reference_inputs = to_leaf_tensors(scene, device), to_leaf_tensors(scene)
    raster = rasterize_splats(*inputs, *size)
    image, alpha, offsets = rasterize_densely(*reference_inputs, *size)
    actual, expected = torch.cat([raster.image, raster.alpha[None]]).cpu(), torch.cat([image, alpha[None]])
    assert_close(actual, expected.float(), atol=2e-5, rtol=0)
    (actual * image_gradient).sum().backward()
    if device == "cuda":
        # gsplat's backward pass recovers the final transmittance as 1 - float32(alpha). At a transmittance of 1e-4,
        # that scales all of a pixel's gradients by up to 1 ± 3e-4, which shows wherever their sum nearly cancels.
        image_gradient = image_gradient * ((1 - alpha.float().double()) / (1 - alpha)).detach()
    (expected * image_gradient).sum().backward()
    leaves = ([*splats[:3], colours] for splats, colours in (inputs, reference_inputs))
    for leaf, reference in zip(*leaves, strict=True):
        assert_close(leaf.grad.cpu(), reference.grad, atol=1e-3 * float(reference.grad.abs().mean()), rtol=1e-3)
    assert_close(raster.get_absolute_gradients().cpu(), offsets.grad.abs().sum((2, 3)).float(), atol=1e-3, rtol=1e-3)


def test_gaussians_that_are_off_screen_transparent_or_nan_are_skipped():
    scene = make_scene(3, 30, 3, 40, 20)
    expected = rasterize_splats(*to_leaf_tensors([values[..., 4:] for values in scene]), 40, 20).image
    scene[0][0, 0], scene[0][1, 1], scene[1][0, 2], scene[2][3] = torch.nan, 1e30, torch.nan, 0
    assert torch.equal(rasterize_splats(*to_leaf_tensors(scene), 40, 20).image, expected)
    assert not rasterize_splats(*to_leaf_tensors([values[..., :0] for values in scene]), 40, 20).alpha.any()


def test_the_gsplat_backend_passes_correct_arguments(monkeypatch):
    """gsplat's torch reference bins the Gaussians, and the dense reference replaces its CUDA kernels tile by tile."""

    def rasterize_tiles(centres, conics, colours, opacities, _, __, width, height, tile_px, tile_offsets, entries):
        image, pixel_offsets = torch.zeros(colours.shape[2] + 1, height, width), []
        for tile, ids in enumerate(entries.long().tensor_split(tile_offsets.flatten()[1:].long())):
            splats = Splats(centres[0, ids].T, conics[0, ids].T, opacities[0, ids], torch.arange(len(ids)))
            channels, alpha, offsets = rasterize_densely(splats, colours[0, ids].T, width, height)
            top, left = (tile_px * index for index in divmod(tile, tile_offsets.shape[2]))
            window = np.s_[:, top : top + tile_px, left : left + tile_px]
            image[window] = torch.cat([channels, alpha[None]])[window]
            pixel_offsets.append((ids, offsets))
        return image.permute(1, 2, 0)[None], pixel_offsets

    @torch.enable_grad()
    def forward(*args):
        image = rasterize_tiles(*args)[0].detach()
        return image[..., :-1].clone(), image[..., -1:].clone(), torch.empty(0)

    @torch.enable_grad()
    def backward(*args):
        inputs = [values.detach().requires_grad_() for values in args[:4]]
        image, pixel_offsets = rasterize_tiles(*inputs, *args[4:11])
        image.backward(torch.cat(args[13:15], -1))
        absolute_gradients = torch.zeros_like(inputs[0])
        for ids, offsets in pixel_offsets:
            absolute_gradients[0, ids] += offsets.grad.abs().sum((2, 3)).T
        return absolute_gradients, *(values.grad for values in inputs)

    kernels = {
        "isect_tiles": lambda *args: _torch_impl._isect_tiles(*args[:3], *args[6:9]),
        "isect_offset_encode": _torch_impl._isect_offset_encode,
        "rasterize_to_pixels_fwd": forward,
        "rasterize_to_pixels_bwd": backward,
    }
    monkeypatch.setattr(_wrapper, "_make_lazy_cuda_func", kernels.get)
    monkeypatch.setattr(backend, "_rasterize_on_cpu", backend._rasterize_with_gsplat)
    test_values_and_gradients_match_a_dense_reference("cpu", 4, 60, 6, (45, 37))
