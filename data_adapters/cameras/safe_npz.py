"""Reading an .npz whose members are pickled dicts, without executing any callable that the file names."""

import io
import pickle
import pickletools
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from data_adapters.cameras.documents import read_zip_member
from water_core.errors import SurveyError

_MAX_PICKLE_BYTES = 50_000_000


class _RecordedCall:
    """Replaces a NumPy constructor, which a crafted pickle could cause to read arbitrary memory."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.state: Any = ()

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Dtype(_RecordedCall):
    def decode_values(self, data: Any) -> Any:
        """A flat list for objects, or else a flat array."""
        if isinstance(data, list):
            return data
        return np.frombuffer(data, np.dtype(str(self.arguments[0])).newbyteorder(self.state[1]))


class _Array(_RecordedCall):
    pass


class _Scalar(_RecordedCall):
    pass


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        stubs = {"dtype": _Dtype, "ndarray": _Array, "_reconstruct": _Array, "scalar": _Scalar}
        if module.partition(".")[0] != "numpy" or name not in stubs:
            raise pickle.UnpicklingError(f"{module}.{name}")
        return stubs[name]


def _build_value(value: Any, budget: list[int]) -> Any:
    """Build plain containers and arrays. `budget` bounds their count: a pickle can refer to one list many times."""
    budget[0] -= 1
    if budget[0] < 0:
        raise ValueError("a pickled member holds too many values")
    if isinstance(value, _Scalar):
        return value.arguments[0].decode_values(value.arguments[1])[0]
    if isinstance(value, _Array):
        _, shape, dtype, is_fortran, data = value.state
        flat = dtype.decode_values(data)
        if isinstance(flat, list):
            return _build_value(flat if shape else flat[0], budget)
        return flat.reshape(shape, order="F" if is_fortran else "C")
    if isinstance(value, dict):
        return {key: _build_value(item, budget) for key, item in value.items()}
    return [_build_value(item, budget) for item in value] if isinstance(value, list | tuple) else value


def _read_member(path: Path, name: str) -> Any:
    stream = io.BytesIO(read_zip_member(path, name))
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(stream)
    data = stream.read()
    if not dtype.hasobject:
        return np.frombuffer(data, dtype).reshape(shape, order="F" if is_fortran else "C")
    # The unpickler sizes its memo table by the largest index in a PUT opcode.
    indices = (index for code, index, _ in pickletools.genops(data) if code.name.endswith("PUT"))
    if len(data) > _MAX_PICKLE_BYTES or any(int(index or 0) > len(data) for index in indices):
        raise ValueError(f"{name} is too large")
    try:
        return _build_value(_Unpickler(io.BytesIO(data)).load(), [len(data)])
    except pickle.UnpicklingError as error:
        cause = f"its {name} holds more than arrays ({error}), and nothing in it is run"
        raise SurveyError(path, cause, "build the dataset again, or give its Metashape export") from error


def read_npz(path: Path, names: tuple[str, ...]) -> dict[str, Any]:
    """Members in `names` that the file lacks are omitted."""
    with zipfile.ZipFile(path) as archive:
        return {name: _read_member(path, f"{name}.npy") for name in names if f"{name}.npy" in archive.namelist()}
