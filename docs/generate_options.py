"""Writes reference/options.md from the commands' own help. Run `python docs/generate_options.py`."""

import re
from argparse import Action
from pathlib import Path
from pkgutil import resolve_name

import tyro

from bathyfacto.cli.main import COMMANDS

OPTIONS_PATH = Path(__file__).parent / "reference/options.md"


def _format_argument(action: Action) -> str:
    flag = action.option_strings[0] if action.option_strings else action.dest.upper()
    choices = re.sub(r"\{None\}\|?|None,", "", action.metavar or "") if action.option_strings else ""
    description = re.sub(r" ?\((default: (None|False|)|required)\)$", "", " ".join(action.help.split()))
    usage = f"{flag} {choices}".strip()
    return f"- `{usage}`: {description.replace('%%', '%')}"


def format_options() -> str:
    """An argument that several commands share is described under the first of them."""
    sections, first_commands = ["# Options\n\nGenerated from each command's `--help`."], {}
    for name, reference in COMMANDS.items():
        parser = tyro.extras.get_parser(resolve_name(reference))
        lines, shared_flags = [], {}
        for action in parser._actions[1:]:
            line = _format_argument(action)
            if first_commands.setdefault(line, name) == name or not action.option_strings:
                lines.append(line)
            else:
                shared_flags.setdefault(first_commands[line], []).append(f"`{action.option_strings[0]}`")
        lines += [f"- As for `{command}`: {', '.join(flags)}." for command, flags in shared_flags.items()]
        sections += [f"## `bathyfacto {name}`", " ".join(parser.description.split()), "\n".join(lines)]
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    OPTIONS_PATH.write_text(format_options())
