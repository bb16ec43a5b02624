"""Shared helpers: run the command in a subprocess, score its cloud, and print a table."""

import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

Metrics = dict[str, Any]


def score_cloud(scorer: Path, cloud: Path, truth: Path) -> Metrics:
    result = subprocess.run([sys.executable, scorer, cloud, truth], capture_output=True, text=True, check=False)
    return json.loads(result.stdout) if result.returncode == 0 else {"bed_points": 0}


def measure_process(command: list[Any]) -> Metrics:
    """Wall time, and peak resident memory summed over the process tree, sampled at 10 Hz.

    Shared pages count once per process, so the sum is an upper bound.
    """
    start_time, peak_bytes = time.perf_counter(), 0
    process = psutil.Popen(command, stdout=sys.stderr)
    while process.poll() is None:
        # A process may exit between being listed and being queried.
        with suppress(psutil.NoSuchProcess):
            peak_bytes = max(
                peak_bytes, sum(member.memory_info().rss for member in (process, *process.children(recursive=True)))
            )
        time.sleep(0.1)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return {"run_s": time.perf_counter() - start_time, "peak_memory_gb": peak_bytes / 1e9}


def read_stage_seconds(run: Path) -> Metrics:
    return {f"{stage}_s": value for stage, value in json.loads((run / "report.json").read_text())["seconds"].items()}


def run_command(survey: Path, output: Path, *options: str) -> Metrics:
    """`bathyfacto run` in a subprocess."""
    command = [Path(sys.executable).with_name("bathyfacto"), "run", survey, "--output", output, *options]
    return measure_process(command) | read_stage_seconds(output)


def run_or_reuse(survey: Path, output: Path, *options: str) -> Metrics:
    """`run_command`, unless `output` is a finished run. A run made elsewhere has only its stage times."""
    measurement_path = output.with_name(f"{output.name}.measured.json")
    if not (output / "report.json").exists():
        is_resumed, metrics = output.exists(), run_command(survey, output, *options)
        # The time of a resumed run is not that of the whole job.
        measurement_path.write_text(json.dumps({} if is_resumed else metrics))
    stages = read_stage_seconds(output)
    return (
        {"run_s": sum(stages.values())}
        | (json.loads(measurement_path.read_text()) if measurement_path.exists() else {})
        | stages
    )


def print_table(columns: dict[str, Metrics]) -> None:
    def format_cell(value: Any) -> str:
        if value is None or isinstance(value, str):
            return value or ""
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.4g}"

    print(f"| figure | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for name in dict.fromkeys(name for metrics in columns.values() for name in metrics):
        print(f"| {name} | {' | '.join(format_cell(metrics.get(name)) for metrics in columns.values())} |")
