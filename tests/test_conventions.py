"""Project-wide rules that no linter checks."""

import ast
import re
from pathlib import Path
from pkgutil import resolve_name

from bathyfacto.cli.main import COMMANDS
from docs.generate_options import OPTIONS_PATH, format_options, list_arguments

ROOT = Path(__file__).parents[1]
SOURCE_PATHS = [path for package in ROOT.glob("*/__init__.py") for path in package.parent.rglob("*.py")]
SOURCE_PATHS = [path for path in SOURCE_PATHS if path.relative_to(ROOT).parts[0] not in ("tests", "benchmarks")]


def list_flags():
    usages = (usage for reference in COMMANDS.values() for usage, _ in list_arguments(resolve_name(reference)))
    return {flag for usage in usages for flag in re.findall(r"--[a-z-]+", usage)}


def list_string_literals(path):
    """Without docstrings."""
    nodes = list(ast.walk(ast.parse(path.read_text("utf8"))))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    return [str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]


def test_the_option_reference_is_current():
    assert OPTIONS_PATH.read_text("utf8") == format_options(), "run `python docs/generate_options.py`"


def test_messages_outside_the_cli_name_real_options_and_no_flags():
    flags = list_flags()
    violations = []
    for path in SOURCE_PATHS:
        if "cli" in path.relative_to(ROOT).parts or path.name == "frames.py":  # Its migration reads a stored flag.
            continue
        for text in list_string_literals(path):
            field_names = re.findall(r"`([a-z][a-z0-9_]*)[`=]", text)
            violations += [(path.name, name) for name in field_names if f"--{name.replace('_', '-')}" not in flags]
            violations += [(path.name, flag) for flag in re.findall(r"--[a-z-]+", text) if flag in flags]
    assert not violations


def test_links_in_the_manual_resolve():
    broken_links = []
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")):
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf8")):
            target = page.parent / name if name else page
            headings = re.findall(r"^#+ (.*)", target.read_text("utf8"), re.MULTILINE) if anchor else []
            anchors = {"", *(re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings)}
            if not target.exists() or anchor not in anchors:
                broken_links.append((page.name, name, anchor))
    assert not broken_links
