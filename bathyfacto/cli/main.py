"""The `bathyfacto` command."""

import atexit
import gc
import multiprocessing
import os
import sys
import warnings
from collections.abc import Sequence
from pkgutil import resolve_name

import tyro

from bathyfacto.cli.display import print_to_stderr
from water_core.errors import BathyfactoError

_SHARED_MODULES = dict.fromkeys(("demo", "run", "prepare", "export", "view"), "commands")
_NAMES = "demo", "run", "prepare", "reconstruct", "export", "assess", "view", "inspect", "adapt", "evaluate", "simulate"
COMMANDS = {name: f"bathyfacto.cli.{_SHARED_MODULES.get(name, name)}:{name}" for name in _NAMES}


def _discard_output(file_descriptor: int) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), file_descriptor)


def _configure_process() -> None:
    # Users cannot act on Nerfstudio's deprecated torch calls, or on what compiling its source reports.
    warnings.filterwarnings("ignore", category=FutureWarning, module="torch|nerfstudio")
    warnings.filterwarnings("ignore", category=SyntaxWarning)
    # Under forkserver, the default, numba creates a lock that starts a resource tracker process.
    multiprocessing.set_start_method("spawn", force=True)
    # Scanning torch's million objects for garbage, during import and again at exit, takes two seconds.
    gc.set_threshold(gc.get_threshold()[0], 10, 100)
    atexit.register(gc.freeze)
    atexit.register(_discard_output, 2)  # After the other exit handlers: nanobind reports frozen objects as leaks.


def main(arguments: Sequence[str] | None = None) -> int:
    """Without `arguments`, run as the process's own command."""
    if arguments is None:
        _configure_process()
        arguments = sys.argv[1:]
    # Only the requested command is imported, which keeps start-up short.
    names = [name for name in COMMANDS if name in arguments[:1]] or COMMANDS
    commands = {name: resolve_name(COMMANDS[name]) for name in names}
    description = "Map the ground under water from photographs."
    try:
        tyro.extras.subcommand_cli_from_dict(commands, prog="bathyfacto", description=description, args=arguments)
        sys.stdout.flush()
    except BathyfactoError as error:
        print_to_stderr(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        print_to_stderr("Stopped.")
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has closed standard output.
        _discard_output(sys.stdout.fileno())
        return 141
    return 0
