"""Image similarity for losses and evaluation. Values range from 0 to 1."""

from collections.abc import Callable

from torch import Tensor


def compute_psnr(rendered: Tensor, photo: Tensor) -> Tensor:
    return -10 * (rendered.detach() - photo).square().mean().log10()


def compute_ssim_terms(a: Tensor, b: Tensor, average: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """The luminance and contrast-structure factors of SSIM (Wang et al. 2004). `average` gives the windows' means."""
    mean_a, mean_b = average(a), average(b)
    bias_sq, means_sq = (mean_a - mean_b).square(), mean_a.square() + mean_b.square()
    difference_variance = average((a - b).square()) - bias_sq
    variance_sum = average(a.square() + b.square()) - means_sq
    return 1 - bias_sq / (means_sq + 0.01**2), 1 - difference_variance / (variance_sum + 0.03**2)


def compute_image_metrics(
    rendered: Tensor, photo: Tensor, mask: Tensor | None = None, lpips: bool = False
) -> dict[str, float]:
    """Compare images [height, width, 3] within `mask` [height, width]. `lpips` downloads a 244 MB network."""
    from torchmetrics.functional import image  # Slow to import.

    rendered = rendered.clamp(0, 1) if mask is None else rendered.clamp(0, 1).where(mask[..., None], photo)
    pair = rendered.permute(2, 0, 1)[None], photo.permute(2, 0, 1)[None]
    ssim, ssim_map = image.structural_similarity_index_measure(*pair, data_range=1.0, return_full_image=True)
    metrics = {"psnr": compute_psnr(*pair), "ssim": ssim}
    if mask is not None:
        metrics = {"psnr": compute_psnr(rendered[mask], photo[mask]), "ssim": ssim_map[0][:, mask].mean()}
    if lpips:
        metrics["lpips"] = image.learned_perceptual_image_patch_similarity(*pair, normalize=True)
    return {name: float(value) for name, value in metrics.items()}  # type: ignore[arg-type]
