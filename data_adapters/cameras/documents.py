"""Reading XML, JSON and zip files within size limits."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError

import msgspec
from defusedxml import DefusedXmlException, ElementTree

from data_adapters.tables.delimited import read_text, translate_os_errors
from water_core.errors import SurveyError

MAX_MEGABYTES = 200
"""Of a camera file, or of an archive's member once unpacked. 100,000 Metashape cameras take about 120."""
_MAX_ELEMENT_COUNT = 2_000_000
_PARSE_ERRORS = (
    *(ArithmeticError, AttributeError, EOFError, LookupError, RuntimeError, TypeError, ValueError),
    *(msgspec.DecodeError, ParseError, zipfile.BadZipFile, zlib.error),
)


@contextmanager
def translate_parse_errors(path: Path, remedy: str) -> Iterator[None]:
    """Convert whatever parsing a malformed file raises to a `SurveyError`."""
    try:
        with translate_os_errors(path):
            yield
    except _PARSE_ERRORS as error:
        detail = f"{error} is missing" if isinstance(error, KeyError) else str(error)[:200]
        raise SurveyError(path, f"is damaged or incomplete ({detail})", remedy) from error


def read_zip_member(path: Path, member: str) -> bytes:
    """Unpacks in memory, so that no name inside an archive becomes a path."""
    with zipfile.ZipFile(path) as archive, archive.open(member) as stream:
        if (size := archive.getinfo(member).file_size) > MAX_MEGABYTES * 1e6:
            raise SurveyError(path, f"its {member} unpacks to more than {MAX_MEGABYTES} MB", "split the survey")
        return stream.read(size)


def read_xml(path: Path) -> Element:
    """An XML file, or the doc.xml of a zip."""
    is_zip = zipfile.is_zipfile(path)
    text = read_zip_member(path, "doc.xml").decode("utf-8-sig") if is_zip else read_text(path, MAX_MEGABYTES)
    # Counted before parsing: a tree takes a hundred times the memory of the shortest tags.
    if text.count("<") - text.count("</") > _MAX_ELEMENT_COUNT:
        raise SurveyError(path, f"has more than {_MAX_ELEMENT_COUNT:,} XML elements", "export the cameras alone")
    try:
        return ElementTree.fromstring(text.lstrip())
    except DefusedXmlException as error:
        raise SurveyError(path, "declares XML entities, which are never expanded", "export it again") from error


def read_json(path: Path, schema: Any = Any, max_megabytes: int = MAX_MEGABYTES) -> Any:
    """Fields that `schema` does not name are skipped without being built."""
    text = read_text(path, max_megabytes)
    try:
        return msgspec.json.decode(text, type=schema, strict=False)
    except msgspec.DecodeError as error:
        if not (match := re.search(r" \(byte (\d+)\)", str(error))):
            raise
        offset = int(match[1])
        error_source = f"{path}, line {text.count('\n', 0, offset) + 1}"
        cause = f"{str(error).replace(match[0], '')} at {text[offset : offset + 12].strip()!r}"
        raise SurveyError(error_source, cause, "correct it, or export the cameras again") from error
