"""The time to load a training step's clips: `python -m benchmarks.clips`."""

import tempfile
import time
from pathlib import Path

from bathyfacto.workflow.simulate import simulate_scenes
from benchmarks.simulation.dive_files import write_dive, write_video
from data_adapters.clips.sources import open_clips
from data_adapters.simulator.dive import Dive

FRAMES, SIZE, DRAWS = 4, (224, 168), 20


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch_directory:
        directory, dive = Path(scratch_directory), Dive(frame_count=24, step=0.03, noise=2)
        start_time = time.perf_counter()
        sources = {"simulated set": simulate_scenes(directory / "set", 10, 12, SIZE, ["II"])}
        print(f"simulating: {(time.perf_counter() - start_time) / 10:.2f} s a scene")
        sources |= {
            "JPEG frames": write_dive(dive, directory / "dive"),
            "H.264": write_video(dive, directory / "dive.mp4"),
        }
        for name, source in sources.items():
            for megabytes in (0, 1000):
                clips = open_clips([source], megabytes)
                for _ in range(2):  # The first pass fills the cache.
                    start_time = time.perf_counter()
                    for step in range(DRAWS):
                        clips.draw(step, FRAMES, SIZE)
                clip_ms = 1000 * (time.perf_counter() - start_time) / DRAWS
                print(f"{name}, {'cached' if megabytes else 'read'}: {clip_ms:.1f} ms a clip")


if __name__ == "__main__":
    main()
