"""The role of each column in a table of points."""

import re
from dataclasses import dataclass, field

from data_adapters.photos.names import is_photo_name
from data_adapters.tables.delimited import (
    Row,
    Table,
    is_unit_label,
    parse_coordinate,
    parse_number,
    parse_unit_m,
    split_words,
)

_AXES = {
    "east": "e east easting eastings rechts rechtswert rw ost ostwert est este leste oost",
    "north": "n north northing northings hoch hochwert hw nord nordwert norte noord",
    "lon": "lon long lng longitude longitud lange laenge langengrad",
    "lat": "lat latitude latitud breite breitengrad",
    "height": "z h height heights elevation elev el alt altitude level hohe hoehe hgt ht cota cote quota altura "
    "hoogte rl wse msl orthometric ortho ellipsoidal ellipsoid hae ellh zcoord",
    "x": "x xcoord",
    "y": "y ycoord",
}
_AXIS_BY_WORD = {word: axis for axis, names in _AXES.items() for word in names.split()}
_ACCURACY = {"accuracy", "acc", "sigma", "sd", "std", "stdev", "stddev", "rms", "precision", "uncertainty"}
_DERIVED = {"error", "err", "est", "estimated", "residual", "var", "antenna", "ant", "pole", "rod", "instrument"}
_DERIVED |= {"base", "geoid", "undulation", "separation", "delta", "diff", "tilt", "ecef", "offset", "yaw", "ypr"}
_NAMES = ("name", "label", "id", "point", "pt", "marker", "target", "gcp", "punkt", "punktnummer", "nr", "no", "nom")
_ELLIPSOIDAL = {"ellipsoidal", "ellipsoid", "ellipsoidische", "ell", "ellip", "ellh", "hae"}
_ORTHOMETRIC = {"orthometric", "ortho", "msl", "amsl", "asl", "navd", "nap", "nhn", "odn", "ahd", "egm", "ngf"}
_DEPTH = {"depth", "depths", "sounding", "tiefe", "wassertiefe", "profondeur", "profundidad", "diepte"}
_BED, _WATER = {"bed", "bottom", "seabed", "sohle"}, {"water", "wl", "wse", "surf", "tide"}


@dataclass
class Columns:
    header: Row | None
    indices: dict[str, int] = field(default_factory=dict)
    """By role: a key of `_AXES`, ellipsoidal, depth, sigma with or without an axis, name, enabled, kind, crs, image,
    u or v. Beside a depth, a height is that of the water surface."""

    def __contains__(self, role: str) -> bool:
        return role in self.indices

    def get_cell(self, row: Row | None, role: str) -> str:
        return row[self.indices[role]] if row and role in self.indices else ""

    def get_heading(self, role: str) -> str:
        return self.get_cell(self.header, role)

    @property
    def plan_roles(self) -> list[tuple[str, str]]:
        """The pairs of plan coordinates present, in order of preference."""
        return [pair for pair in [("east", "north"), ("x", "y"), ("lon", "lat")] if set(pair) <= self.indices.keys()]

    @property
    def is_orthometric(self) -> bool:
        return not _ORTHOMETRIC.isdisjoint(split_words(self.get_heading("height")))


def _infer_role(heading: str) -> str | None:
    words = split_words(heading)
    word_set = set(words)
    axes = sorted((_AXIS_BY_WORD[word] for word in words if word in _AXIS_BY_WORD), key=list(_AXES).index)
    if "".join(words) in ("csname", "crs", "epsg", "coordinatesystem"):
        return "crs"
    if "".join(words) in ("sx", "sy", "sz", "hrms", "vrms"):
        return {"h": "sigma", "v": "sigma height"}.get(words[0][0]) or f"sigma {_AXIS_BY_WORD[words[0][-1]]}"
    if _ACCURACY & word_set:
        if {"vertical", "vert", "v"} & word_set:
            return "sigma height"
        return f"sigma {axes[0]}" if len(set(axes)) == 1 and "h" not in words else "sigma"
    if words[:1] == ["est"] and axes == ["east"]:  # French and Italian, not Metashape's X_est.
        return "east"
    if _DERIVED & word_set or (axes and {"target", "prism"} & word_set) or is_unit_label(heading):
        return None
    if _DEPTH & word_set:
        return "depth"
    if (nouns := {word for word in words if not parse_unit_m(word)} - {"w", "surface"}) and nouns <= _BED | _WATER:
        return "height"
    if re.fullmatch(r"n ?[°º]", heading.lower()):
        return "name"
    if (_ELLIPSOIDAL & word_set and set(axes) <= {"height"}) or (axes == ["height"] and {"wgs", "global"} & word_set):
        return "ellipsoidal"
    if axes:
        # In "Point N" or "Height (m a.s.l., UTM 33 N)" a single letter is not an axis.
        spelled_axes = [_AXIS_BY_WORD[word] for word in words if word in _AXIS_BY_WORD and len(word) > 2]
        return "height" if "height" in spelled_axes else (spelled_axes or axes)[0]
    if {"enabled", "enable"} & word_set:
        return "enabled"
    if {"type", "role", "use"} & word_set:
        return "kind"
    return "name" if words and word_set <= {*_NAMES, "number", "num"} else None


def _assign_heights(table: Table, header: Row, surface: str | None) -> dict[str, int]:
    """The columns that give the height of `surface`, which is bed, water, or None for any."""
    sample, roles, indices = table.rows[:50], list(map(_infer_role, header.cells)), dict[str, int]()
    filled = [index for index in range(len(roles)) if any(parse_number(row[index]) is not None for row in sample)]
    heights = [index for index in filled if roles[index] in ("height", "ellipsoidal")]
    bed, water = ([i for i in heights if words.intersection(split_words(header[i]))] for words in (_BED, _WATER))
    ground = [index for index in heights if index in bed or index not in water]
    if surface == "water":
        selected = [index for index in heights if index not in ground] or [i for i in heights if i not in bed]
    else:
        selected = (ground if surface else heights) if ground else heights + [i for i in filled if roles[i] == "depth"]
    for index in selected:
        first = indices.setdefault(role := str(roles[index]), index)
        if role != "ellipsoidal" and any(parse_number(row[first]) != parse_number(row[index]) for row in sample):
            cause = f"both {header[first]!r} and {header[index]!r} could be the {role}"
            raise table.create_error(header, cause, "remove or rename the one not to use")
    if not indices:
        cause = "no column is headed as a height" + (" of the water surface" if surface == "water" else "")
        raise table.create_error(header, cause, "head heights, positive up, 'height', and depths 'depth'")
    return indices


def join_photo_name(row: Row) -> Row:
    """For OpenDroneMap's layout, split at spaces: the photo's name runs from the sixth cell to its suffix."""
    end = next((index + 1 for index in range(5, len(row.cells)) if is_photo_name(row[index])), 6)
    return Row(row.line_number, (*row.cells[:5], " ".join(row.cells[5:end]), *row.cells[end:]))


def _infer_columns_from_order(table: Table) -> Columns:
    """Without headings: x y z or name x y z, or OpenDroneMap's x y z u v image name, whose z may be NaN."""
    sample = table.rows[:50]
    width, half = max(len(row.cells) for row in sample), len(sample) / 2
    is_numeric = [sum(parse_coordinate(row[column]) is not None for row in sample) > half for column in range(width)]
    photo_names = [(join_photo_name(row) if table.separator == " " else row)[5] for row in sample]
    if sum(map(is_photo_name, photo_names)) > half and all(is_numeric[:2] + is_numeric[3:5]):
        return Columns(None, {"x": 0, "y": 1, "height": 2, "u": 3, "v": 4, "image": 5, "name": 6})
    start = next((column for column in range(width - 2) if all(is_numeric[column : column + 3])), None)
    if start is None:
        raise table.create_error(table.rows[0], "no three adjacent columns hold coordinates", "head them x, y and z")
    # Of four numeric columns, the first is a point number if it holds only integers.
    has_point_numbers = all(row[0].isdigit() for row in sample if parse_number(row[0]) is not None)
    if start == 0 and is_numeric[3:4] == [True] and has_point_numbers:
        start = 1
    names = [0] if start else [column for column in range(3, width) if not is_numeric[column]]
    return Columns(None, {"x": start, "y": start + 1, "height": start + 2} | ({"name": names[0]} if names else {}))


def find_columns(table: Table, surface: str | None) -> Columns:
    for header in table.headers[:5]:
        columns = Columns(header)
        for index, role in enumerate(map(_infer_role, header.cells)):
            is_name = role == "name" and {"name", "label"} & set(split_words(header[index]))
            if role and role not in ("height", "ellipsoidal", "depth") and (is_name or role not in columns):
                columns.indices[role] = index
        plan_cells = [columns.get_cell(table.rows[0], role) for pair in columns.plan_roles for role in pair]
        if any(parse_coordinate(cell) is not None for cell in plan_cells):
            return Columns(header, columns.indices | _assign_heights(table, header, surface))
    for header in table.headers[:2]:
        # Titles and CRSs have fewer cells or digits. Any sentence splits at spaces, so there a word must be known.
        is_complete = len(header.cells) == len(table.rows[0].cells) and sum(map(bool, header.cells)) >= 3
        is_text = not re.search(r"\d", "".join(header.cells))
        if is_complete and is_text and (table.separator != " " or any(map(_infer_role, header.cells))):
            cause = f"the headings {', '.join(header.cells)} name no pair of plan coordinates"
            raise table.create_error(header, cause, "head them x and y, or longitude and latitude")
    return _infer_columns_from_order(table)
