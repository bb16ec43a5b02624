"""The numba decorators that every kernel is compiled with."""

from collections.abc import Callable
from typing import Any

import numba
from numba.extending import register_jitable

type _Decorator = Callable[[Callable[..., Any]], Any]

# Every fast-math flag except those that assume there is no NaN or infinity.
_OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract", "arcp", "afn", "nsz"}, "error_model": "numpy"}

parallel_kernel: _Decorator = numba.njit(cache=True, parallel=True, nogil=True, **_OPTIONS)
serial_kernel: _Decorator = numba.njit(cache=True, nogil=True, **_OPTIONS)
inline_kernel: _Decorator = numba.njit(forceinline=True, **_OPTIONS)


def register_for_kernels(*functions: Callable[..., Any]) -> None:
    """Let kernels call these plain Python functions, which still accept NumPy arrays and torch tensors."""
    for function in functions:
        register_jitable(forceinline=True, **_OPTIONS)(function)
