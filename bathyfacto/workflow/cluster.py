"""Dask workers, local or at a remote scheduler, each given one task at a time."""

import logging
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from distributed import Client, Future, KilledWorker, LocalCluster, Security

from water_core.errors import OutputError, RunError

_LOOPBACK = "127.0.0.1"
_CONNECT_TIMEOUT_S, _MAX_RESTARTS = 15, 3
_DISCONNECTED = "the scheduler", "is no longer reachable", "repeat the command to resume"


@dataclass
class _LocalWorker:
    """Replaces Dask's nanny, which would import the caller's script again and tune malloc in a way that slows torch."""

    command: list[str]
    environment: dict[str, str]
    log_path: Path
    exit_count: int = 0  # Since a task last finished.
    process: subprocess.Popen[bytes] | None = None

    def ensure_running(self) -> None:
        if self.process and self.process.poll() is None:
            return
        self.exit_count += self.process is not None
        if self.exit_count > _MAX_RESTARTS:
            cause = f"a worker died {self.exit_count} times, possibly out of memory"
            raise RunError(self.log_path, cause, "close other programs or give `workers=1`, and run it again")
        try:
            self.log_path.parent.mkdir(parents=True, exist_ok=True)
            log = self.log_path.open("ab")
        except OSError as error:
            raise OutputError.from_os_error(self.log_path, error) from error
        with log:  # A new session keeps Ctrl-C from the worker. If this process is killed, the worker times out.
            self.process = subprocess.Popen(
                self.command, env=self.environment, stdout=log, stderr=log, start_new_session=True
            )

    def kill_process(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()


@dataclass
class Cluster:
    client: Client
    local_workers: list[_LocalWorker] = field(default_factory=list)

    def run_tasks(self, tasks: Mapping[Path, Callable[[], None]], report_completed: Callable[[int], None]) -> None:
        """Run `tasks` in order. Their keys name them in errors.

        Only as many are submitted as there are workers, so that a worker's death counts against no other task.
        """
        pending, running = list(tasks)[::-1], dict[Future, Path]()
        try:
            while pending or running:
                if self.client.status != "running":
                    raise RunError(*_DISCONNECTED)
                for worker in self.local_workers:
                    worker.ensure_running()
                while pending and len(running) < max(len(self.client.nthreads()), 1):
                    name = pending.pop()
                    running[self.client.submit(tasks[name], pure=False)] = name
                time.sleep(0.1)
                for future in [future for future in running if future.done()]:
                    self._check_result(future, running.pop(future))
                report_completed(len(tasks) - len(pending) - len(running))
        except OSError as error:
            raise RunError(*_DISCONNECTED) from error

    def _check_result(self, future: Future, name: Path) -> None:
        if future.cancelled():
            raise RunError(*_DISCONNECTED)
        try:
            future.result()
        except KilledWorker as error:
            remedy = "give each more memory, or use fewer, and run it again"
            raise RunError(name, "its workers died, possibly out of memory", remedy) from error
        for worker in self.local_workers:
            worker.exit_count = 0


@contextmanager
def connect_to_scheduler(address: str) -> Iterator[Cluster]:
    """Certificates for a tls:// address come from Dask's own configuration."""
    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, TypeError, ValueError) as error:
        remedy = "give the address that it printed, as in tls://HOST:8786"
        raise RunError("`scheduler`", f"no scheduler answers at {address!r}", remedy) from error
    with client:
        yield Cluster(client)


@contextmanager
def start_local_cluster(devices: Sequence[str], thread_count: int, log_directory: Path) -> Iterator[Cluster]:
    """Start a worker for each of `devices`, which are values of CUDA_VISIBLE_DEVICES.

    A scheduler runs any code that it is sent, so even on loopback it requires a TLS key generated for this run.
    """
    with ExitStack() as stack:
        scratch, security = Path(stack.enter_context(tempfile.TemporaryDirectory())), Security.temporary()
        (key := scratch / "key.pem").write_text(security.tls_worker_key)
        (certificate := scratch / "certificate.pem").write_text(security.tls_worker_cert)
        settings: dict[str, Any] = {"host": _LOOPBACK, "security": security, "silence_logs": logging.CRITICAL}
        scheduler = {"dashboard": False, "dashboard_address": f"{_LOOPBACK}:0", "local_directory": scratch}
        local = stack.enter_context(LocalCluster(n_workers=0, scheduler_kwargs=scheduler, **settings))
        cluster = Cluster(stack.enter_context(Client(local, set_as_default=False)))
        command = [sys.executable, "-m", "distributed.cli.dask_worker", local.scheduler_address, "--no-nanny"]
        command += [f"--tls-ca-file={certificate}", f"--tls-cert={certificate}", f"--tls-key={key}"]
        command += [f"--host={_LOOPBACK}", "--no-dashboard", f"--dashboard-address={_LOOPBACK}:0"]
        command += [f"--nthreads={thread_count}", "--memory-limit=0", f"--local-directory={scratch}"]
        command += [f"--death-timeout={_CONNECT_TIMEOUT_S}"]
        for index, device in enumerate(devices):
            environment = os.environ | {"CUDA_VISIBLE_DEVICES": device, "PYTHONPATH": os.pathsep.join(sys.path)}
            cluster.local_workers.append(_LocalWorker(command, environment, log_directory / f"worker-{index}.log"))
            stack.callback(cluster.local_workers[-1].kill_process)
        yield cluster
