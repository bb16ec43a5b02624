"""Each command's job, as command-line arguments and as a Python call, on held-out simulated inputs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bathyfacto.workflow.adapt import Adaptation, adapt_network
from bathyfacto.workflow.assess import assess_cloud
from bathyfacto.workflow.demo import run_demo
from bathyfacto.workflow.evaluate import Protocol, evaluate_network
from bathyfacto.workflow.export import export
from bathyfacto.workflow.inspect import inspect_source
from bathyfacto.workflow.options import TrainOptions
from bathyfacto.workflow.reconstruct import reconstruct
from bathyfacto.workflow.run import run
from bathyfacto.workflow.simulate import simulate_scenes
from benchmarks.simulation.dive_files import write_dive, write_video
from data_adapters.prepare import prepare
from data_adapters.simulator.dive import Dive
from data_adapters.simulator.flight import Flight
from data_adapters.simulator.flight_files import write_survey
from data_adapters.simulator.site import Site

_ENCODER, _FIELD_STEPS, _SPLAT_STEPS = "facebook/dinov2-small", 300, 100


class Job(NamedTuple):
    arguments: list[Any]
    call: Callable[[Path], Any]
    """Takes the output directory."""
    has_output: bool = True


@dataclass(frozen=True)
class InputSize:
    flight: Flight
    dive: Dive
    scenes: int
    """Simulated, trained on for half as many steps, and evaluated."""
    check_points: int


_DIVE = Dive(seed=907, frame_count=12, width=240, height=180, path="transect", noise=1.0, step=0.12)
SIZES = {
    "small": InputSize(Flight(Site(seed=905, size_m=7.0), 10.0, 3, 4, 256), _DIVE, 10, 100),
    "larger": InputSize(
        Flight(Site(seed=906, size_m=12.0), 16.0, 5, 5, 400),
        replace(_DIVE, seed=908, frame_count=30, width=320, height=240),
        50,
        100_000,
    ),
}


@dataclass(frozen=True)
class JobFactory:
    """Creates each job's inputs in `directory` on first use, and reuses the outputs of earlier jobs."""

    size: InputSize
    directory: Path

    def _get_or_create(self, name: str, create: Callable[[Path], Any]) -> Path:
        if not (path := self.directory / name).exists():
            create(path)
        return path

    def build_job(self, name: str) -> Job:
        return getattr(self, f"build_{name}_job")()

    def get_output(self, job: str) -> Path:
        return self._get_or_create(job, lambda path: self.build_job(job).call(path))

    def _get_flight(self) -> Path:
        return self._get_or_create("flight", lambda path: write_survey(self.size.flight, path))

    def _write_check_points(self, path: Path) -> None:
        flight = self.size.flight
        x_m, y_m = np.random.default_rng(0).uniform(-0.6, 0.6, (2, self.size.check_points)) * flight.site.size_m
        points = flight.frames.to_crs(np.column_stack([x_m, y_m, flight.site.sample_height_m(x_m, y_m)]))
        np.savetxt(path, points, "%.3f", ",", header="x,y,z", comments="")

    def build_demo_job(self) -> Job:
        return Job(["demo"], run_demo)

    def build_inspect_job(self) -> Job:
        flight = self._get_flight()
        return Job(["inspect", flight], lambda _: inspect_source(flight), has_output=False)

    def build_prepare_job(self) -> Job:
        flight = self._get_flight()
        return Job(["prepare", flight], lambda output: prepare(flight, output))

    def build_run_job(self) -> Job:
        survey, options = self.get_output("prepare"), TrainOptions(steps=_FIELD_STEPS)
        return Job(["run", survey, "--steps", options.steps], lambda output: run(survey, output, training=options))

    def build_export_job(self) -> Job:
        run_directory = self.get_output("run")
        return Job(["export", run_directory], lambda output: export(run_directory, output))

    def build_assess_job(self) -> Job:
        run_directory, points = self.get_output("run"), self._get_or_create("checks.csv", self._write_check_points)
        return Job(
            ["assess", run_directory, "--reference", points],
            lambda _: assess_cloud(run_directory, points),
            has_output=False,
        )

    def build_reconstruct_job(self) -> Job:
        dive = replace(self.size.dive, frame_count=4 * self.size.dive.frame_count, step=self.size.dive.step / 4)
        video = self._get_or_create("dive.mp4", lambda path: write_video(dive, path))
        return Job(["reconstruct", video], lambda output: reconstruct(video, output))

    def build_splat_job(self) -> Job:
        dive = self._get_or_create("dive", lambda path: write_dive(self.size.dive, path))
        options = TrainOptions("water-splat", steps=_SPLAT_STEPS)
        arguments = ["run", dive, "--method", options.method, "--steps", options.steps]
        return Job(arguments, lambda output: run(dive, output, training=options))

    def build_simulate_job(self) -> Job:
        return Job(["simulate", "--scenes", self.size.scenes], lambda output: simulate_scenes(output, self.size.scenes))

    def build_adapt_job(self) -> Job:
        scenes, steps = self.get_output("simulate"), self.size.scenes // 2
        adaptation = Adaptation(_ENCODER, "wat3r-xu", (scenes,), overrides={"supervised_steps": steps})
        arguments = ["adapt", "--weights", _ENCODER, "--recipe", "wat3r-xu", "--in-air", scenes]
        return Job([*arguments, "--supervised-steps", steps], lambda output: adapt_network(adaptation, output))

    def build_evaluate_job(self) -> Job:
        scenes, model = self.get_output("simulate"), self.get_output("adapt")
        arguments = ["evaluate", scenes, "--weights", model, "--frames", 4]
        return Job(arguments, lambda _: evaluate_network([scenes], model, Protocol(4)), has_output=False)
