"""Dataclasses stored as JSON, under the name and version of their format."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

import msgspec
import numpy as np

from water_core.errors import BathyfactoError
from water_core.files import write_atomically

type JsonObject = dict[str, Any]


@dataclass(frozen=True)
class RecordFormat:
    name: str
    version: int = 1
    migrations: Mapping[int, Callable[[JsonObject], None]] = field(default_factory=dict)
    """Each upgrades content of that version to the next, in place. Added fields with defaults need none."""

    @property
    def header(self) -> JsonObject:
        return {"format": self.name, "version": self.version}


@dataclass(frozen=True)
class StoredAs:
    """Annotates a dataclass field whose JSON key differs from its name."""

    key: str


def _find_dataclass(annotation: Any) -> Any:
    """The dataclass inside an annotation such as `tuple[Photo, ...] | None`, or None."""
    if is_dataclass(annotation) and isinstance(annotation, type):
        return annotation
    return next(filter(None, map(_find_dataclass, get_args(annotation))), None)


@cache
def _get_fields_by_key(record_type: Any) -> dict[str, tuple[str, Any]]:
    """For each JSON key, the field's name and the dataclass that it holds."""
    annotations = get_type_hints(record_type, include_extras=True)
    fields_by_key = {}
    for name in (item.name for item in fields(record_type)):
        key = next((item.key for item in get_args(annotations[name]) if isinstance(item, StoredAs)), name)
        fields_by_key[key] = name, _find_dataclass(annotations[name])
    return fields_by_key


def encode_record(value: Any) -> Any:
    """Convert dataclasses, arrays and paths to the JSON values that store them."""
    if is_dataclass(value):
        record_type: Any = type(value)
        return {key: encode_record(getattr(value, name)) for key, (name, _) in _get_fields_by_key(record_type).items()}
    match value:
        case dict():
            return {key: encode_record(item) for key, item in value.items()}
        case list() | tuple():
            return list(map(encode_record, value))
        case np.ndarray() | np.generic():
            return value.tolist()
        case Path():
            return value.as_posix()
    return value


def _decode_keys(content: Any, record_type: Any) -> Any:
    """Replace JSON keys by field names. An unknown key is refused: ignoring it would substitute a default."""
    if record_type and isinstance(content, list):
        return [_decode_keys(item, record_type) for item in content]
    if not (record_type and isinstance(content, dict)):
        return content
    fields_by_key = _get_fields_by_key(record_type)
    if unknown_keys := content.keys() - fields_by_key:
        raise ValueError(f"unknown key {min(unknown_keys)!r}")
    return {name: _decode_keys(content[key], inner) for key, (name, inner) in fields_by_key.items() if key in content}


def _decode_value(value_type: Any, value: Any) -> Any:
    return np.array(value, np.float64) if (get_origin(value_type) or value_type) is np.ndarray else value_type(value)


def write_record(path: Path, record_format: RecordFormat, record: Any) -> None:
    content = record_format.header | encode_record(record)
    with write_atomically(path) as staged_path:
        staged_path.write_bytes(msgspec.json.format(msgspec.json.encode(content), indent=1))


def read_record[Record](path: Path, record_format: RecordFormat, record_type: type[Record]) -> Record:
    """Read the current version of the format, or migrate an earlier one."""
    try:
        content = msgspec.json.decode(path.read_bytes(), type=dict)
        if content.pop("format", None) != record_format.name:
            raise BathyfactoError(path, f"not a {record_format.name} file", "give a directory that bathyfacto wrote")
        if (version := content.pop("version", None)) not in range(1, record_format.version + 1):
            cause = f"format version {version}, where this release reads up to {record_format.version}"
            raise BathyfactoError(path, cause, "upgrade bathyfacto")
        for from_version, migrate in sorted(record_format.migrations.items()):
            if from_version >= version:
                migrate(content)
        return msgspec.convert(_decode_keys(content, record_type), record_type, dec_hook=_decode_value)
    except (OSError, ValueError, LookupError, TypeError, msgspec.DecodeError) as error:
        raise BathyfactoError(path, f"cannot be read ({error})", "restore it, or make it again") from error
