"""Inference: from 8-bit frames to a `Prediction`."""

from dataclasses import dataclass

import torch
from jaxtyping import UInt8
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from water_core.errors import BathyfactoError
from water_recon.architecture import compute_frame_size
from water_recon.geometry import Images, compute_typical_depth, decode_cameras, fit_intrinsics, to_first_camera_frame
from water_recon.nets.factory import Network
from water_recon.nets.pi3 import Pi3Output, Wat3RXu
from water_recon.nets.wat3r import Wat3ROutput
from water_recon.prediction import Prediction


def resize_frames(frames: UInt8[Tensor, "S H W 3"], long_side: int) -> Images:
    size = compute_frame_size(frames.shape[1], frames.shape[2], long_side)
    return functional.interpolate(frames.permute(0, 3, 1, 2), size, mode="bicubic", antialias=True) / 255


def _to_prediction(output: Wat3ROutput | Pi3Output) -> Prediction:
    if isinstance(output, Wat3ROutput):
        poses, intrinsics = decode_cameras(output.pose_codes[-1, 0], *output.depth.shape[-2:])
        return Prediction(to_first_camera_frame(poses), intrinsics, output.depth[0], output.depth_confidence[0])
    poses = to_first_camera_frame(output.world_from_cameras[0])
    depth = output.points[0, ..., 2].contiguous()
    confidence = output.confidence_logits[0].sigmoid().clamp(min=1e-6)
    prediction = Prediction(poses, fit_intrinsics(output.points[0], confidence), depth, confidence)
    if output.restored is None or output.water is None:
        return prediction
    water = torch.cat([output.water[0, :, :2] / compute_typical_depth(depth), output.water[0, :, 2:]], 1)
    return prediction._replace(restored=output.restored[0], water=water)


@dataclass(frozen=True)
class Reconstructor:
    network: Network
    device: torch.device
    use_bfloat16: bool
    has_trained_restorer: bool = False

    @property
    def window(self) -> int:
        """The number of frames to give `predict` at once."""
        return self.network.arch.window

    @torch.no_grad()
    def predict(self, frames: UInt8[Tensor, "S H W 3"] | NDArray) -> Prediction:
        """`frames` are sRGB, of any one size."""
        frames = torch.as_tensor(frames)
        if frames.dtype != torch.uint8 or frames.ndim != 4 or frames.shape[-1] != 3 or not frames.numel():
            cause = f"are {frames.dtype} of shape {tuple(frames.shape)}"
            raise BathyfactoError("frames", cause, "give 8-bit RGB as [frames, height, width, 3]")
        images = resize_frames(frames, self.network.arch.long_side).to(self.device)[None]
        options = {"with_water": self.has_trained_restorer} if isinstance(self.network, Wat3RXu) else {}
        try:
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.use_bfloat16):
                output = self.network(images, **options)
        except torch.OutOfMemoryError as error:
            cause = f"has too little memory for {len(frames)} frames at once"
            raise BathyfactoError(str(self.device), cause, "give fewer frames per call") from error
        prediction = _to_prediction(output)
        if not all(tensor is None or tensor.isfinite().all() for tensor in prediction):
            raise BathyfactoError("the network", "predicted non-finite values", "check its weights")
        return Prediction._make(tensor if tensor is None else tensor.cpu() for tensor in prediction)
