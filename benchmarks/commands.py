"""Every command, timed through the command line and through Python, on a small input and a larger one.

Usage: python -m benchmarks.commands [--only NAME ...] [--output DIR]

The command line's time is a new process's, from start to exit. Python's is that of the call in this process, after the
imports. Run it twice after installing: the first time also compiles the kernels.
"""

import io
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import msgspec
import tyro
from nerfstudio.viewer_legacy.server.viewer_utils import get_free_port
from PIL import Image
from websockets.sync.client import connect

from bathyfacto.cli.main import COMMANDS
from bathyfacto.workflow.view import view_run
from benchmarks.command_jobs import SIZES, Job, JobFactory
from benchmarks.measuring import Metrics, print_table

Name = Literal[
    "help", "inspect", "prepare", "run", "export", "assess", "reconstruct", "splat", "simulate", "adapt", "evaluate",
    "demo", "view",
]  # fmt: skip
_FULL_WIDTH_PX, _TIMEOUT_S = 512, 120
_NADIR_CAMERA = {"wxyz": (0, 1, 0, 0), "position": (0, 0, 25), "look_at": (0, 0, 0), "up_direction": (0, 1, 0)}


def _build_command(*arguments: Any) -> list[str]:
    return [sys.executable, "-m", "bathyfacto", *map(str, arguments)]


def _time_call(function: Callable[[], Any]) -> float:
    start_time = time.perf_counter()
    function()
    return round(time.perf_counter() - start_time, 2)


def _time_command(*arguments: Any) -> float:
    return _time_call(partial(subprocess.run, _build_command(*arguments), check=True, stdout=subprocess.DEVNULL))


def _time_job(job: Job, output: Path) -> Metrics:
    shutil.rmtree(output, ignore_errors=True)
    command_s = _time_command(*job.arguments, *["--output", output] * job.has_output)
    shutil.rmtree(output, ignore_errors=True)
    return {"command line": command_s, "Python": _time_call(partial(job.call, output))}


def time_first_frame(port: int) -> float:
    """Seconds until a starting viewer sends a full-size frame to a headless client."""
    start_time = time.perf_counter()
    while time.perf_counter() - start_time < _TIMEOUT_S:
        try:
            with connect(f"ws://127.0.0.1:{port}", max_size=None, open_timeout=_TIMEOUT_S) as websocket:
                camera = {"type": "ViewerCameraMessage", "fov": 0.7, "aspect": 4 / 3, **_NADIR_CAMERA}
                websocket.send(msgspec.msgpack.encode(camera))
                while True:
                    for message in msgspec.msgpack.decode(websocket.recv(_TIMEOUT_S)):
                        is_frame = message["type"] == "BackgroundImageMessage"
                        if is_frame and Image.open(io.BytesIO(message["rgb_bytes"])).width >= _FULL_WIDTH_PX - 1:
                            return round(time.perf_counter() - start_time, 2)
        except ConnectionRefusedError:
            time.sleep(0.05)
    raise TimeoutError("the viewer did not start")


def _time_viewer(run_directory: Path) -> Metrics:
    with subprocess.Popen(
        _build_command("view", run_directory, "--port", port := get_free_port()), stdout=sys.stderr
    ) as process:
        try:
            command_s = time_first_frame(port)
        finally:
            process.kill()
    threading.Thread(target=view_run, args=(run_directory, port := get_free_port()), daemon=True).start()
    return {"command line": command_s, "Python": time_first_frame(port)}


def main(only: tuple[Name, ...] = get_args(Name), output: Path | None = None) -> None:
    """Print the seconds as a Markdown table.

    Args:
        only: What to time. splat is `run --method water-splat`; adapt and evaluate download an encoder of 88 MB.
        output: A directory for the inputs and outputs, which a later call reuses; by default, a temporary one.
    """
    output, columns = output or Path(tempfile.mkdtemp(prefix="bathyfacto-")), dict[str, Metrics]()

    def record_timings(row: str, size: str, metrics: Metrics) -> None:
        print(row, size, metrics, file=sys.stderr)
        for interface, seconds in metrics.items():
            columns.setdefault(f"{size}, {interface}", {})[row] = seconds

    with redirect_stdout(sys.stderr):
        for name in (name for name in get_args(Name) if name in only):
            if name == "help":
                for arguments in [(), *zip(COMMANDS)]:
                    record_timings(
                        " ".join([*arguments, "--help"]), "small", {"command line": _time_command(*arguments, "--help")}
                    )
                continue
            for size in ["small"] if name == "demo" else SIZES:
                jobs = JobFactory(SIZES[size], output / size)
                jobs.directory.mkdir(parents=True, exist_ok=True)
                if name == "view":
                    record_timings("view, to its first full frame", size, _time_viewer(jobs.get_output("run")))
                else:
                    record_timings(name, size, _time_job(jobs.build_job(name), jobs.directory / name))
    print_table(columns)


if __name__ == "__main__":
    tyro.cli(main)
