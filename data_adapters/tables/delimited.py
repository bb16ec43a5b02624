"""Delimited text with any separator, decimal commas, title rows and trailing notes."""

import csv
import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

from bs4 import UnicodeDammit

from water_core.errors import SurveyError

_SEPARATORS = "\t;|, "
"""In order of preference: a space or a comma may also occur inside a cell."""
_SAMPLE_LINE_COUNT = 300
_UNITS_M = {
    "m": 1.0, "meter": 1.0, "meters": 1.0, "metre": 1.0, "metres": 1.0, "cm": 0.01, "mm": 0.001,
    "ft": 0.3048, "ift": 0.3048, "feet": 0.3048, "foot": 0.3048, "inches": 0.0254, "centimetres": 0.01,
    "usft": 1200 / 3937, "ftus": 1200 / 3937, "sft": 1200 / 3937, "centimeters": 0.01,
}  # fmt: skip
_PLAIN_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?")
_GROUPED_NUMBER = re.compile(r"([+-]?\d{1,3}([ ,.'])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,](\d*))?")
_NUMBER_WITH_UNIT = re.compile(rf"(.*\d) ?({'|'.join(_UNITS_M)})", re.IGNORECASE)
_ANGLE = re.compile(
    r"""([NSEW+-]?) ?(\d{1,3}(?:\.\d+)?) ?[°od]?"""
    r"""(?: ?(?<=[°od ])(\d\d?(?:\.\d+)?) ?'?(?: ?(?<=[' ])(\d\d?(?:\.\d+)?) ?(?:"|'')?)?)? ?([NSEW]?)"""
)
_VALUE_LIKE = re.compile(r"^[+-]?\d(?!\d*_)| [+-]?\d+[.,]\d+$")
_TIME_FORMAT = re.compile(r"\b(?:yy|yyyy|mm|dd|hh)(?:[-/.: T]?(?:yy|yyyy|mm|dd|hh|ss))+\b", re.IGNORECASE)
# A unit after punctuation or "in", but not in a rate, in Ft Myers, or before one value as in "Altitude (m): 12".
_UNIT_DECLARATION = re.compile(
    r"""(?:[,;:=(\[\t]|(?<=\b[ie]n) )[ "]*(?!ft\.? (?-i:[A-Z][a-z]))((?:u\.?s\.? (?:survey )?)?"""
    rf"""(?:{"|".join(_UNITS_M)}))\b(?!/| per |[)\]" ]*[:=,;\t][ "]*-?\d)""",
    re.IGNORECASE,
)
_UNIT_LABELS = {"unit", "units", "einheit", "unite", "unidad", "eenheid"}
_QUANTITY_WORDS = {
    "plan": "horizontal eastings? northings? x y",
    "height": "vertical z heights? elevations? levels? tides? stage altitude hohen? wasserstand pegel hauteur",
    "depth": "vertical depths? soundings tiefen?",
    "other": "antenna accuracy offset zero wave wind flow proj",
}
_WRAPPED_CELL = re.compile(r'(?<![^,;\t\n])"[^",;\t\n][^"\n]*(?:\n[^"\n]*){1,5}"(?![^,;\t\n])[^\n]*')
_TYPOGRAPHY = str.maketrans("\u2212\u2013\u2019\u2032\u201d\u00ba", "--''\"°")


@dataclass(frozen=True)
class Row:
    line_number: int
    """1-based."""
    cells: tuple[str, ...]

    def __getitem__(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


@dataclass(frozen=True)
class Table:
    path: Path
    preamble: tuple[str, ...]
    """The lines above the data, the header included."""
    headers: tuple[Row, ...]
    """Those lines split into cells, the nearest to the data first."""
    rows: tuple[Row, ...]
    """Every line from the first data line on, except empty lines and comments."""
    separator: str

    def describe_column(self, header: Row, column: int) -> str:
        """The heading, its cells in rows such as units below it, and the legend's entry if the heading is a code."""
        index, code_words = self.headers.index(header), set(split_words(header[column]))
        numeric = [i for i, cell in enumerate(self.rows[0].cells) if parse_number(cell) is not None]
        texts = [header[column]]
        for row in self.headers[:index]:
            if len(row.cells) == len(header.cells) or (self.separator != " " and len(row.cells) > 1):
                texts.append(row[column])
            elif self.separator == " " and len(row.cells) == len(numeric) and column in numeric:
                texts.append(row[numeric.index(column)])  # Spaces leave no empty cells for the columns of text.
        legend = [line for line in self.preamble[: -1 - index] if code_words <= set(split_words(line))]
        return " ".join(texts + (legend[-1:] if re.fullmatch(r"\w*\d\d\w*", header[column]) else [])).strip()

    def find_unit_m(self, header: Row | None, row: Row, column: int, quantity: str) -> float | None:
        """From the cell, a column of units, the heading or the lines above. `quantity` is plan, height or depth."""
        texts = [row[column]]
        if header:
            texts += [
                row[i]
                for i, heading in enumerate(header.cells)
                if is_unit_label(heading) and _applies_to(heading, quantity)
            ]
            texts.append(self.describe_column(header, column))
        preamble = self.preamble[: -1 - self.headers.index(header) if header else None]
        lines = [_TIME_FORMAT.sub("", line) for line in preamble if '["' not in line]  # WKT is left to PROJ.
        pairs = [pair for line in lines for pair in batched(_UNIT_DECLARATION.split(line)[:-1], 2, strict=True)]
        names = [name for subject, name in pairs if _find_quantities(subject) and _applies_to(subject, quantity)]
        names = names or [name for subject, name in pairs if _applies_to(subject, quantity)]
        unit_m = next(filter(None, map(parse_unit_m, texts)), None)
        if unit_m is None and len(set(map(parse_unit_m, names))) > 1:
            cause = f"the lines above the data give the {quantity} in {' and '.join(names)}"
            raise SurveyError(self.path, cause, "put the unit in the column's heading, as in 'Height (m)'")
        return unit_m or parse_unit_m(" ".join(names))

    def create_error(self, row: Row, cause: str, remedy: str = "correct or delete the line") -> SurveyError:
        return SurveyError(f"{self.path}, line {row.line_number}", cause, remedy)


@contextmanager
def translate_os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SurveyError(error.filename or path, f"cannot be read ({error.strerror})", "check the path") from error


def read_text(path: Path, max_megabytes: int = 50) -> str:
    """A text file in UTF-8, UTF-16 or Windows-1252."""
    with translate_os_errors(path):
        if path.stat().st_size > max_megabytes * 1e6:
            raise SurveyError(path, f"is larger than {max_megabytes} MB", "keep only what this survey needs")
        content = path.read_bytes()
    text = UnicodeDammit(content or b"\n", user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    if "\0" in text:
        raise SurveyError(path, "is not a text file", "save it as CSV or plain text in UTF-8")
    return text


def split_words(heading: str) -> list[str]:
    """Lower-case words without accents or punctuation: `EllipsoidHöhe_(m)` is ellipsoid, hohe, m."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", heading)
    ascii_text = unicodedata.normalize("NFKD", spaced).encode("ascii", "ignore").decode().lower()
    return re.findall(r"[a-z]+|\d+", re.sub(r"u\.?s\.?[ _-]*(survey)?[ _-]*(ft|feet|foot)", "usft", ascii_text))


def parse_unit_m(text: str) -> float | None:
    """The unit of length that a heading or a cell names, in metres."""
    names = [word for word in reversed(split_words(_TIME_FORMAT.sub("", text))) if word in _UNITS_M]
    return _UNITS_M[min(names, key="m".__eq__)] if names else None  # The m of "ft a.m.s.l." is no unit.


def is_unit_label(text: str) -> bool:
    return not _UNIT_LABELS.isdisjoint(split_words(text)) and not parse_unit_m(text)


def _find_quantities(text: str) -> set[str]:
    words = " ".join(split_words(text))
    return {name for name, names in _QUANTITY_WORDS.items() if re.search(rf"\b({names.replace(' ', '|')})\b", words)}


def _applies_to(subject: str, quantity: str) -> bool:
    """Whether the unit that follows `subject` is that of `quantity`, or of all lengths."""
    if quantities := _find_quantities(subject):
        return quantity in quantities and "other" not in quantities
    return not {*_UNIT_LABELS, "all", "values", "coordinates", "points"}.isdisjoint(split_words(subject))


def normalize_text(text: str) -> str:
    return unicodedata.normalize("NFKC", text.translate(_TYPOGRAPHY)).strip()


def parse_number(cell: str) -> float | None:
    """A cell's value, without any unit. A lone comma or point is the decimal mark."""
    if _PLAIN_NUMBER.fullmatch(plain := cell.replace(",", ".")):
        return float(plain)
    cell = normalize_text(cell).lstrip("'")
    cell = match[1] if (match := _NUMBER_WITH_UNIT.fullmatch(cell)) else cell
    if _PLAIN_NUMBER.fullmatch(plain := cell.replace(",", ".")):
        return float(plain)
    match = _GROUPED_NUMBER.fullmatch(cell)
    return float(f"{match[1].replace(match[2], '')}.{match[3] or 0}") if match else None


def parse_coordinate(cell: str) -> float | None:
    """A number, or an angle such as 44°57'48.8"N, in degrees."""
    if (value := parse_number(cell)) is not None:
        return value
    match = _ANGLE.fullmatch(normalize_text(cell).replace(",", "."))
    if not match or not (match[3] or "°" in cell or "." in match[2]):  # "N1" and "W12" are names.
        return None
    degrees, minutes, seconds = (float(part or 0) for part in match.group(2, 3, 4))
    if max(minutes, seconds) >= 60:
        return None
    return (degrees + minutes / 60 + seconds / 3600) * (-1 if set(match[1] + match[5]) & set("-SW") else 1)


def _split_line(line: str, separator: str) -> tuple[str, ...]:
    # Line by line, so that a stray quotation mark cannot consume the following rows.
    line = " ".join(line.split()) if separator == " " else line
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True)) if '"' in line else None
    return tuple(cell.strip() for cell in cells or line.split(separator))


def _split_header(line: str, separator: str, column_count: int) -> tuple[str, ...]:
    cells = _split_line(line := line.lstrip("#/ "), separator)
    is_oversplit = separator == " " and len(cells) > column_count  # Text in brackets belongs to the heading before it.
    return tuple(re.findall(r"[^\s(\[]+(?:\s*[(\[][^)\]]*[)\]])*", line)) if is_oversplit else cells


def _find_value_columns(line: str, separator: str) -> set[int]:
    return {column for column, cell in enumerate(_split_line(line, separator)) if _VALUE_LIKE.search(cell)}


def _is_comment(line: str) -> bool:
    """A point's name such as #5, at the start of a row of values, is not a comment."""
    return bool(re.match(r'[ \t"]*(//|#(?!\d{1,4}"?[\t;|, ].*\d[.,]\d))', line))


def read_table(path: Path, is_data: Callable[[tuple[str, ...]], bool], row_description: str) -> Table:
    """Split by the separator that gives most rows for which `is_data` holds. Errors quote `row_description`."""
    text = "\n".join(read_text(path).splitlines())
    # A spreadsheet's cell may span several lines. Its line breaks move to the row's end, to preserve line numbers.
    text = _WRAPPED_CELL.sub(lambda row: row[0].replace("\n", " ") + "\n" * row[0].count("\n"), text)
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip(_SEPARATORS + '"')]
    if any(len(line) > 20_000 for _, line in lines):
        raise SurveyError(path, "has a line of more than 20,000 characters", f"give {row_description} on each line")
    sample = [(index, line) for index, (_, line) in enumerate(lines[:_SAMPLE_LINE_COUNT]) if not _is_comment(line)]
    data_indices = {s: [index for index, line in sample if is_data(_split_line(line, s))] for s in _SEPARATORS}
    separator = max(_SEPARATORS, key=lambda candidate: len(data_indices[candidate]))
    if not data_indices[separator]:
        raise SurveyError(path, f"no line holds {row_description}", "give one per line, separated by commas or tabs")
    start = data_indices[separator][0]
    value_columns = _find_value_columns(lines[start][1], separator)
    # A malformed first row has values in most of the same columns. It must be reported, not skipped as a title.
    while start and not _is_comment(previous_line := lines[start - 1][1]):
        if 2 * len(_find_value_columns(previous_line, separator) & value_columns) <= len(value_columns):
            break
        start -= 1
    rows = [Row(number, _split_line(line, separator)) for number, line in lines[start:] if not _is_comment(line)]
    headers = [Row(number, _split_header(line, separator, len(rows[0].cells))) for number, line in lines[:start]]
    return Table(path, tuple(line for _, line in lines[:start]), tuple(headers[::-1]), tuple(rows), separator)
