from datetime import datetime, timedelta

import pytest

from data_adapters.tables.tides import read_tide
from water_core.errors import SurveyError

NOON_S = 1718280000
"""2024-06-13 12:00 UTC."""


def parse_tide_text(tmp_path, text):
    (tmp_path / "tide.csv").write_text(text, "utf-8")
    return read_tide(tmp_path / "tide.csv")[:2]


@pytest.mark.parametrize(
    "text",
    [
        "time,level\n2024-06-13T12:00:00Z,1.25\n2024-06-13T13:00:00Z,-0.5",
        "2024-06-13T15:00+02:00 -0.5\n2024-06-13T14:00+02:00 1.25",
        "Pegel Nord\n\nDatum;Zeit (MESZ);Wasserstand [cm]\n13.06.2024;14:00;125\n13.06.2024;15:00;-50,0\n",
        "Time (UTC-4)\tHeight\n6/13/2024 8:00 AM\t1.25 m\n6/13/2024 9:00 AM\t\u22120.5 m",
        "Date,Time (GMT),Predicted (m),Verified (m)\n"
        "2024/06/13,12:00,1.1,1.25\n2024/06/13,12:30,0.4,-\n2024/06/13,13:00,0,-0.5",
        "Date Time, Water Level, Sigma\n"
        "2024-06-13 12:00,1.25,0.01\n2024-06-13 12:30,-999,0\n2024-06-13 13:00,-0.5,0.01",
        "13 Jun 2024 12:00,1.25\n13 Jun 2024 13:00,-0.5",
    ],
)
def test_tide_tables_of_any_layout_give_the_same_levels(tmp_path, text):
    times_s, levels_m = parse_tide_text(tmp_path, text)
    assert times_s.tolist() == [NOON_S, NOON_S + 3600] and levels_m == pytest.approx([1.25, -0.5])


def format_rows(template, utc_offset_h=0):
    """The levels 1.25 m at noon UTC and -0.5 m an hour later."""
    rows = []
    for hour, level_m in ((12, 1.25), (13, -0.5)):
        time = datetime(2024, 6, 13, hour) + timedelta(hours=utc_offset_h)
        fields = {"date": f"{time:%Y-%m-%d}", "clock": f"{time:%H:%M}", "time": f"{time:%Y-%m-%d %H:%M}"}
        rows.append(template.format(m=level_m, ft=level_m / 0.3048, cm=level_m * 100, **fields) + "\n")
    return "".join(rows)


TABLES = {
    "flag that mentions verified": "Date Time, Water Level, Sigma, O or I (for verified), F\n"
    + format_rows("{time},{m},0.01,3,0"),
    "flag headed verified": "time,level,verified\n" + format_rows("{time},{m},1"),
    "preliminary after verified": "Time,Predicted,Preliminary,Verified\n"
    "2024-06-13 12:00,1,1.2,1.25\n2024-06-13 13:00,0,-0.5,-\n2024-06-13 14:00,0,-,-",
    "measured after predicted": "Time,Predicted level,Measured level\n" + format_rows("{time},0.7,{m}"),
    "qualifier in brackets": "Time,Level (predicted),Level (observed)\n" + format_rows("{time},0.7,{m}"),
    "observed temperature": "Time,Observed temperature,Level\n" + format_rows("{time},14.2,{m}"),
    "one level in two units": "Time,Level (ft),Level (m)\n" + format_rows("{time},{ft},{m}"),
    "parameter codes": "# retrieved: 2024-07-01 09:30:00 EDT\n#  71  00060  Discharge, cubic feet per second\n"
    "#  72  00065  Gage height, feet\n#  73  00010  Temperature, water, degrees Celsius\n"
    "agency_cd\tsite_no\tdatetime\ttz_cd\t71_00060\t71_00060_cd\t72_00065\t72_00065_cd\t73_00010\n"
    "5s\t15s\t20d\t6s\t14n\t10s\t14n\t10s\t14n\n" + format_rows("USGS\t0123\t{time}\tMDT\t620\tP\t{ft}\tP\t14.5", -6),
    "zone column": "Date,Time,Level,Zone\n" + format_rows("{date},{clock},{m},PDT", -7),
    "zone after the time": format_rows("{time} EDT {m}", -4),
    "typographic minus": "Time (UTC\u22125),Level\n" + format_rows("{time},{m}", -5),
    "spaced offset": "Time (UTC - 5),Level\n" + format_rows("{time},{m}", -5),
    "decimal offset": "Time (UTC+9.5),Level\n" + format_rows("{time},{m}", 9.5),
    "offset with minutes": '"#","Date Time, GMT+05:45","Water Level, feet"\n' + format_rows("7,{time},{ft}", 5.75),
    "download time": "Downloaded 2024-06-14 08:00 UTC\nTime (CEST),Level\n" + format_rows("{time},{m}", 2),
    "zone above the headings": "Station,Ft Ash\nTime_zone,PST\nObs_date,SLEV(metres)\n"
    + format_rows("{time},{m},", -8),
    "time format": "Date Time (hh:mm UTC-5) Level\n" + format_rows("{time} {m}", -5),
    "unit above the headings": "Einheit: cm\nDatum;Wasserstand\n" + format_rows("{time};{cm}"),
    "unit of each channel": "LEVEL\nUNIT: ft\nOffset: 0.0 m\nTEMPERATURE\nUNIT: C\nDate,Time,ms,LEVEL,TEMPERATURE\n"
    + format_rows("{date},{clock},0,{ft},14.5"),
    "title": "Tide heights in feet\nDate Time Level\n" + format_rows("{time} {ft}"),
    "title with as many words as columns": "Harbour water level\nDate Time Water level ft\n"
    + format_rows("{time} {ft}"),
    "place and datum are no units": "Water level, Ft Myers\nZero elevation (ft): 3\nTime,Level\n"
    + format_rows("{time},{m}"),
    "row of units": "time,sea_level,battery\nCET,cm,V\n" + format_rows("{time},{cm},12.5", 1),
    "column of units": "Time,Value,Unit\n" + format_rows("{time},{ft},ft"),
    "abbreviated datum": "Time,Level (ft a.m.s.l.)\n" + format_rows("{time},{ft}"),
}  # fmt: skip


@pytest.mark.parametrize("name", TABLES)
def test_the_declared_column_unit_and_zone_are_used(tmp_path, name):
    times_s, levels_m = parse_tide_text(tmp_path, TABLES[name])
    assert times_s.tolist() == [NOON_S, NOON_S + 3600] and levels_m == pytest.approx([1.25, -0.5])


def test_the_zone_of_a_download_time_is_not_the_tables(tmp_path):
    (tmp_path / "tide.csv").write_text("Downloaded 2024-06-14 08:00 UTC\nTime,Level\n" + format_rows("{time},{m}"))
    with pytest.raises(SurveyError, match="names no time zone"):
        read_tide(tmp_path / "tide.csv", require_zone=True)


def test_the_varying_date_field_is_the_day(tmp_path):
    for text in ("01/02/2024 23:00,1\n02/02/2024 01:00,2", "02/01/2024 23:00,1\n02/02/2024 01:00,2"):
        assert parse_tide_text(tmp_path, text)[0].tolist() == [1706828400, 1706835600]


@pytest.mark.parametrize(
    "text, message",
    [
        ("01/02/2024 10:00,1\n01/02/2024 11:00,2", "day or the month first"),
        ("2024-06-13 12:00,1\n2024-06-13 12:00,2", "two different levels"),
        ("2024-06-13 12:00,1\n2024-06-31 13:00,2", "line 2"),
        ("2024-06-13 12:00,1\n2024-06-13 13:00,1.2.5", "line 2"),
        ("2024-06-13 12:00 AEST,1\n2024-06-13 13:00 AEST,2", "zone AEST"),
        ("Time (NZDT),level\n2024-06-13 12:00,1\n2024-06-13 13:00,2", "zone NZDT"),
        ("2024-06-13 12:00,1,25\n2024-06-13 13:00,2,5", "2 columns hold numbers"),
        ("time,level\n2024-06-13 12:00,1,25\n2024-06-13 13:00,2,5", "2 columns hold numbers"),
        ("time,level\n2024-06-13 12:00,about 1.5\n2024-06-13 13:00,2\n2024-06-13 14:00,2", "line 2"),
        ("12:00,1\n13:00,2", "no line holds a date"),
        ("2024-06-13 12:00,1", "fewer than two"),
        ("Time (CET/CEST),Level\n" + format_rows("{time},{m}"), r"UTC\+1 or UTC\+2"),
        ("time_utc_5,level\n" + format_rows("{time},{m}"), "utc_5 has no sign"),
        ("Time,Zone,Level\n" + format_rows("{time},CST,{m}"), "zone CST"),
        ("Date,Local,UTC,Level\n" + format_rows("{date},{clock},03:00,{m}"), "two times of day"),
        ("Time,Level CD,Level ODN\n" + format_rows("{time},{m},3.5"), "'Level CD' and 'Level ODN'"),
        ("Time,Discharge\n" + format_rows("{time},{m}"), "not a water level"),
        ("Date Time Water Level Sigma\n" + format_rows("{time} {m} 0.01"), "2 columns hold numbers"),
        ("Levels in feet\nLevels in cm\nTime,Level\n" + format_rows("{time},{m}"), "in feet and cm"),
    ],
)
def test_ambiguous_or_invalid_tide_tables_are_refused(tmp_path, text, message):
    with pytest.raises(SurveyError, match=message):
        parse_tide_text(tmp_path, text)
