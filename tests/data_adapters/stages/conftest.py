"""One small simulated dive, and a fake network."""

import cv2
import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter

from benchmarks.refinement import perturb_poses
from benchmarks.simulation.dive_files import write_dive
from data_adapters.simulator.dive import Dive
from water_recon.prediction import Prediction


@pytest.fixture(autouse=True)
def hide_cached_weights(monkeypatch):
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *names: None)


@pytest.fixture(scope="session")
def orbit_dive():
    return Dive(5, 10, 256, 192, path="orbit", altitude_m=2.0, pitch_deg=38, field_deg=75, noise=1.0, distortion=-0.05)


@pytest.fixture(scope="session")
def orbit_directory(orbit_dive, tmp_path_factory):
    return write_dive(orbit_dive, tmp_path_factory.mktemp("orbit") / "raw", 2000)


@pytest.fixture(scope="session")
def orbit_truth(orbit_dive):
    """The arguments of `FakeNetwork`."""
    frames = list(map(orbit_dive.render_frame, range(orbit_dive.frame_count)))
    return [frame.photo for frame in frames], [frame.depth_m for frame in frames], orbit_dive.poses, orbit_dive.lens


class FakeNetwork:
    """Returns the ground truth with a real network's errors, in a new frame and unit on each call."""

    window = 6

    def __init__(self, photos, depths_m, poses, lens, optics=None, error_deg=2.0):
        self.photos, self.depths_m, self.poses, self.lens = np.array(photos, float), np.array(depths_m), poses, lens
        self.optics, self.error_deg, self.rng, self.call_count = optics, error_deg, np.random.default_rng(0), 0

    def predict(self, frames):
        self.call_count += 1
        indices = [np.abs(self.photos[:, ::8, ::8] - frame[::8, ::8]).sum((1, 2, 3)).argmin() for frame in frames]
        unit_m, size = self.rng.uniform(2, 6), (98, 70)
        poses = perturb_poses(self.poses[indices], self.error_deg, 0.04, self.call_count)
        poses = np.linalg.inv(poses[0]) @ poses
        poses[:, :3, 3] /= unit_m
        depth = np.array([cv2.resize(m, size, interpolation=cv2.INTER_NEAREST_EXACT) for m in self.depths_m[indices]])
        warp = gaussian_filter(self.rng.normal(size=depth.shape), (0, 20, 20))
        confidence = np.where(depth > 0, 5.0, 1.0)
        depth = np.where(depth > 0, depth, 8) * np.exp(0.06 * warp / warp.std()) / unit_m
        focals = 1.06 * self.lens.fx * np.divide(size, (self.lens.width, self.lens.height))
        parts = [poses, np.tile([*focals, size[0] / 2, size[1] / 2], (len(frames), 1)), depth, confidence]
        if self.optics:
            water = np.array(list(vars(self.optics).values())) * [[unit_m], [unit_m], [1]]
            restored = np.array([cv2.resize(frame, size) for frame in frames]).transpose(0, 3, 1, 2) / 255
            parts += [restored, np.tile(water, (len(frames), 1, 1))]
        return Prediction(*(torch.tensor(part, dtype=torch.float32) for part in parts))


@pytest.fixture
def install_network(monkeypatch):
    def install_fake(*truth, **options):
        network = FakeNetwork(*truth, **options)
        monkeypatch.setattr("water_recon.loading.load_reconstructor", lambda weights, announce: network)
        return network

    return install_fake
