"""A tide table or a gauge's record: water levels against time."""

import re
from datetime import UTC, datetime, timedelta, timezone
from functools import lru_cache
from pathlib import Path

import numpy as np
from dateutil import parser

from data_adapters.tables.delimited import (
    Row,
    Table,
    normalize_text,
    parse_number,
    parse_unit_m,
    read_table,
    split_words,
)
from water_core.arrays import Float64
from water_core.errors import SurveyError

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    rf"\d{{4}}[-/.:]\d\d?[-/.:]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{{2,4}}|\d{{8}}T\d{{4}}"
    rf"|\d[-. ]*{_MONTH}[-, ]*\d\d|{_MONTH} \d\d?(?:st|nd|rd|th)?,? \d{{4}}",
    re.IGNORECASE,
)
_CLOCK = re.compile(r"\d:\d\d|\dT\d{4}")
_TIME_PART = re.compile(r"[AP]M|Z|UTC|GMT|[+-]\d\d:\d\d", re.IGNORECASE)
_AMBIGUOUS_DATE = re.compile(r"(?<![\d.:/-])(\d\d?)([-/.])(\d\d?)\2\d{2,4}")
_FULL_DATE = re.compile(r"^(\d\d)[-/.](\d\d)[-/.](\d{4})")
_UTC_OFFSET = re.compile(r"(?:UTC|GMT) ?([+-]) ?(\d\d?)(?:[:.]?(00|30|45)|[.,](50?|75))?(?!\d)", re.IGNORECASE)
_UTC_OFFSETS_H = {"UTC": 0, "GMT": 0, "Z": 0, "CET": 1, "CEST": 2, "MEZ": 1, "MESZ": 2, "BST": 1, "HST": -10}
_UTC_OFFSETS_H |= {"EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7, "AKST": -9, "AKDT": -8}
_ZONE_NAME = re.compile(rf"(?<![A-Za-z])(?:(?i:UTC|GMT)|{'|'.join(_UTC_OFFSETS_H.keys() - {'Z'})})(?![A-Za-z])")
_ZONE_LABEL = re.compile(r"zone|\btz|fuseau", re.IGNORECASE)
_LEVEL_RANKS = {
    "predicted|predictions?|forecast|astronomical|modell?ed|vorhersage": 6, "verified|validated": 0,
    "observed|measured|gemessen": 1, "preliminary|provisional": 4, "level|stage|wl|slev|wasserstand|waterstand": 2,
    "height|tide|elevation|pegel|hauteur": 3, "value|valeur|wert|z|h": 5,
}  # fmt: skip
"""The first entry that a heading contains gives its rank. The lowest rank is preferred."""
_OTHER_QUANTITY = "flag|quality|sigma|error|residual|surge|temp|temperature|pressure|discharge|flow|wave|battery"
_NO_DATA = (-99, -999, -9999, -99.999, -999999, -32767, 9999, 999999999)
ZONE_REMEDY = "name one zone in the heading, as in Time (UTC-4)"
CLOCK_OFFSET_REMEDY = "give `clock_offset`, the hours by which the photos' times are ahead of the table's (0 if none)"


def _is_data_row(cells: tuple[str, ...]) -> bool:
    has_timestamp = any(map(_DATE.search, cells)) and any(map(_CLOCK.search, cells))
    return has_timestamp and any(parse_number(cell) is not None for cell in cells)


def _join_time_cells(row: Row) -> str:
    cells = (cell for cell in row.cells if _DATE.search(cell) or _CLOCK.search(cell) or _TIME_PART.fullmatch(cell))
    return " ".join(cells)


def _contains_word(text: str, pattern: str) -> bool:
    return any(re.fullmatch(pattern, word) for word in split_words(text))


def _find_level_columns(table: Table, rows: list[Row]) -> tuple[Row | None, list[int]]:
    """The header, and the preferred column followed by those that fill its gaps, which predictions never do."""
    sample, width = rows[:: len(rows) // 500 + 1] + rows[-1:], len(rows[0].cells)
    columns = range(max(len(row.cells) for row in sample))
    numeric = [column for column in columns if any(parse_number(row[column]) is not None for row in sample)]
    non_flags = [column for column in numeric if any(row[column] not in ("0", "1", "") for row in sample)] or numeric
    # When split at spaces, headings align with their columns only if the counts agree.
    widths = (width,) if table.separator == " " else range(numeric[-1] + 1, 10_000)
    for header in (headers := [row for row in table.headers[:4] if len(row.cells) in widths]):
        ranked = []
        for column in non_flags:
            # Text in brackets only qualifies a level: "O or I (for verified)" is none.
            main = re.sub(r"\(.*?\)", " ", heading := table.describe_column(header, column))
            if _contains_word(main, "|".join(_LEVEL_RANKS)) and not _contains_word(main, _OTHER_QUANTITY):
                ranked.append((next(r for words, r in _LEVEL_RANKS.items() if _contains_word(heading, words)), column))
        if ranked := sorted(ranked):
            (best, first), *others = ranked
            tied = [column for rank, column in ranked if rank == best and parse_number(rows[0][column]) is not None]
            levels_m = [
                (parse_number(rows[0][c]) or 0) * (table.find_unit_m(header, rows[0], c, "height") or 1) for c in tied
            ]
            if tied and np.ptp(levels_m) > 0.01:
                cause = f"both {header[tied[0]]!r} and {header[tied[-1]]!r} could be the level"
                raise table.create_error(header, cause, "remove or rename the one not to use")
            return header, [first, *(column for rank, column in others if best == 0 and rank in (1, 4))]
    if len(numeric) > 1:
        raise table.create_error(rows[0], f"{len(numeric)} columns hold numbers", "head the one to use 'level'")
    if headers and _contains_word(heading := table.describe_column(headers[0], numeric[0]), _OTHER_QUANTITY):
        raise table.create_error(headers[0], f"{heading!r} is not a water level", "give the heights of the surface")
    return next(iter(headers), None), numeric


def _is_day_first(table: Table, rows: list[Row]) -> bool:
    """For dates like 01/02/2024: from a value above 12, the header, dots as separators, or the field that varies."""
    dates = [(row, match) for row in rows if (match := _AMBIGUOUS_DATE.search(_join_time_cells(row)))]
    first_fields, second_fields = ({int(match[group]) for _, match in dates} for group in (1, 3))
    preamble = " ".join(table.preamble).lower()
    if not dates or max(second_fields) > 12 or re.search(r"mm[-/.]dd[-/.]yy", preamble):
        return False
    row, date = dates[0]
    if max(first_fields) > 12 or date[2] == "." or re.search(r"dd[-/.]mm[-/.]yy", preamble):
        return True
    if (len(first_fields) > 1) != (len(second_fields) > 1) or len(first_fields | second_fields) == 1:
        return len(first_fields) > 1
    raise table.create_error(row, f"{date[0]} may have the day or the month first", "write it as YYYY-MM-DD")


@lru_cache(16)
def _parse_zone(text: str, path: Path) -> timezone | None:
    matches = _UTC_OFFSET.findall(text := normalize_text(text))
    offsets_h = {int(sign + "1") * (float(f"{h}.{fraction}") + int(m or 0) / 60) for sign, h, m, fraction in matches}
    offsets_h |= {_UTC_OFFSETS_H[name.upper()] for name in _ZONE_NAME.findall(_UTC_OFFSET.sub(" ", text))}
    if len(offsets_h) > 1 or any(abs(offset_h) > 14 for offset_h in offsets_h):
        zones = " or ".join(f"UTC{offset_h:+g}" for offset_h in sorted(offsets_h))
        raise SurveyError(path, f"its times may be in {zones}", ZONE_REMEDY)
    if match := re.search(r"(?i)(?:UTC|GMT)[ _]?[1-9]\d?(?![\d.:/-])", text):
        raise SurveyError(path, f"the offset in {match[0]} has no sign", ZONE_REMEDY)
    # NOAA's LST and LDT mean local time, which is how a camera's clock is read too.
    if not offsets_h and (match := re.search(r"(?:^(?=\w+$)|\(|[Zz]one\W+)(?!L[SD]T)([A-Z]{1,2}[SD]T)\b", text)):
        raise SurveyError(path, f"the zone {match[1]} is not known", "write it as in UTC+10")
    return timezone(timedelta(hours=offsets_h.pop())) if offsets_h else None


def _list_zone_texts(table: Table, header: Row | None) -> list[str]:
    """The headings, then the lines above them. The zone of a timestamp, as of a download, is only its own."""
    lines = [t if _ZONE_LABEL.search(t) or not (_DATE.search(t) and _CLOCK.search(t)) else "" for t in table.preamble]
    header_index = -1 - (table.headers.index(header) if header else 0)
    return [" ".join(lines[header_index:]), " ".join(lines[:header_index])]


def _get_utc_offset_s(zone_name: str | None, offset_s: int | None) -> int | None:
    if offset_s is None and zone_name and zone_name not in _UTC_OFFSETS_H:
        raise ValueError(f"the zone {zone_name} is not known")
    return offset_s if offset_s is not None or not zone_name else _UTC_OFFSETS_H[zone_name] * 3600


def _parse_time(text: str, is_day_first: bool) -> datetime:
    if not (_DATE.search(text) and _CLOCK.search(text)):
        raise ValueError("it needs both")
    if len(re.findall(r"(?<![+\d:-])\d\d?:\d\d", text)) > 1:
        raise ValueError("it has two times of day")
    try:  # Much faster than dateutil, for a year of readings.
        return datetime.fromisoformat(_FULL_DATE.sub(r"\3-\2-\1" if is_day_first else r"\3-\1-\2", text))
    except ValueError:
        # dateutil reads EXIF's 2024:06:01 as a time of day, and UTC+2 as two hours west.
        text = re.sub(r"(?:UTC|GMT) ?(?=[+-])", "", re.sub(r"^(\d{4}):(\d\d):(\d\d)", r"\1-\2-\3", text))
        dayfirst = is_day_first and bool(_AMBIGUOUS_DATE.search(text))
        return parser.parse(text, dayfirst=dayfirst, tzinfos=_get_utc_offset_s)


def read_tide(path: Path, default_unit_m: float = 1.0, require_zone: bool = False) -> Float64:
    """[3, n] without gaps: ascending POSIX times, levels in metres, and the UTC offsets of the times in seconds.

    A time without a zone is read as UTC, and its offset is NaN.
    """
    table = read_table(path, _is_data_row, "a date, a time and a level, as in 2024-06-13 12:00, 1.25")
    data_rows = [row for row in table.rows if _is_data_row(row.cells)]
    header, columns = _find_level_columns(table, data_rows)
    is_day_first, zone_texts, first = _is_day_first(table, data_rows), _list_zone_texts(table, header), data_rows[0]
    zone_columns = [i for i, heading in enumerate(header.cells if header else ()) if _ZONE_LABEL.search(heading)]
    zone_columns += [i + 1 for i, cell in enumerate(first.cells) if _CLOCK.search(cell) and first[i + 1].isupper()]
    # Headings that do not align with the columns still give the unit of a single column of numbers.
    if table.headers and len(table.headers[0].cells) != len(header.cells if header else ()):
        default_unit_m = parse_unit_m(table.preamble[-1]) or default_unit_m
    units_m = {column: table.find_unit_m(header, first, column, "height") or default_unit_m for column in columns}
    readings: dict[float, tuple[float, float]] = {}
    for row in table.rows:
        column = next((c for c in columns if parse_number(row[c]) not in (None, *_NO_DATA)), columns[0])
        level, timestamp = parse_number(row[column]), _join_time_cells(row)
        if level is None and timestamp and re.search(r"\d", row[column]):
            raise table.create_error(row, f"{row[column]!r} is not a level")
        if level is None or level in _NO_DATA or not re.search(r"\d", row[0] + timestamp):
            continue  # A gap, or a line of totals.
        try:
            time = _parse_time(timestamp, is_day_first)
        except (ValueError, OverflowError) as error:
            raise table.create_error(row, f"{timestamp or row[0]!r} is not a date and time ({error})") from error
        zones = (_parse_zone(text, path) for text in [*(row[index] for index in zone_columns), *zone_texts])
        offset = time.replace(tzinfo=(zone := time.tzinfo or next(filter(None, zones), None))).utcoffset()
        if require_zone and not zone:
            raise table.create_error(row, f"{timestamp} names no time zone", f"{ZONE_REMEDY}, or {CLOCK_OFFSET_REMEDY}")
        reading = level * units_m[column], np.nan if offset is None else offset.total_seconds()
        if readings.setdefault(time.replace(tzinfo=zone or UTC).timestamp(), reading)[0] != reading[0]:
            raise table.create_error(row, f"{timestamp} has two different levels", "keep one, or give each time a zone")
    if len(readings) < 2:
        raise SurveyError(path, "has fewer than two levels", "give levels from before the flight until after it")
    return np.array([(time_s, *readings[time_s]) for time_s in sorted(readings)]).T
