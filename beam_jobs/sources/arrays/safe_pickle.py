"""Reads NumPy arrays from a pickle without running its code: each global is replaced by an inert stub, or refused."""

import io
import pickle
import pickletools
import re
from typing import IO, Any

import numpy as np

from beam_jobs.sources.arrays.model import decode_text
from schemas.errors import TfshardError

_STUBBED_GLOBAL_PATTERN = re.compile(
    r"numpy(\._?core\.(multiarray|numeric))? (_reconstruct|_frombuffer|scalar|ndarray|dtype)"
)


def read_pickled_arrays(file: IO[bytes], path: str) -> dict[str, np.ndarray]:
    """Returns the arrays and lists of a pickled dict as arrays, by key. A pickled array has the empty key."""
    try:
        data = file.read()
        _check_declared_sizes(data)
        content = _RestrictedUnpickler(io.BytesIO(data), encoding="bytes").load()
        items = content.items() if isinstance(content, dict) else [("", content)]
        values = {decode_text(key): _build_value(item) for key, item in items if isinstance(key, str | bytes)}
    except OSError, MemoryError:
        raise
    except Exception as error:  # a damaged pickle can make the unpickler raise any exception
        raise TfshardError(
            f"{path} cannot be read as data: {error}. Download it again, or save it as .npz.", "unreadable_pickle"
        ) from None
    return {key: value for key, value in values.items() if isinstance(value, np.ndarray) and value.ndim}


def _check_declared_sizes(data: bytes) -> None:
    """Raises `ValueError` if the pickle declares a length or a memo index that its size cannot justify.

    The unpickler allocates memory for whatever is declared, whereas `pickletools` checks lengths against the data.
    """
    for opcode_index, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        if opcode.name.endswith("PUT") and isinstance(argument, int) and argument > opcode_index:
            raise ValueError(f"its memo index {argument:,} exceeds its size")


class _RecordedCall:
    """Records the arguments and state of a call to NumPy instead of making it."""

    function_name = ""
    state: Any = ()

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes in a Python 2 protocol
            return lambda characters, encoding: characters.encode("latin-1")
        if _STUBBED_GLOBAL_PATTERN.fullmatch(f"{module} {name}"):
            return type(name, (_RecordedCall,), {"function_name": name})
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, and tfshard runs no code from a pickle")


def _build_value(item: Any) -> Any:
    """Converts a list or a recorded call to an array or a NumPy scalar. Any other item is returned unchanged."""
    if isinstance(item, list | tuple):
        return _build_array_from_list(item)
    if not isinstance(item, _RecordedCall):
        return item
    if item.function_name == "scalar":
        dtype_call, data = item.arguments[:2]
        return np.frombuffer(data, _build_dtype(dtype_call))[0]
    if item.function_name == "_frombuffer":
        data, dtype_call, shape, order = item.arguments[:4]
    else:
        _, shape, dtype_call, fortran_order, data = item.state
        order = "F" if fortran_order else "C"
    if isinstance(data, list):  # an array of objects
        return _build_array_from_list(data).reshape(shape)
    return np.frombuffer(data, _build_dtype(dtype_call)).reshape(shape, order=order)


def _build_array_from_list(items: list[Any] | tuple[Any, ...]) -> np.ndarray:
    elements = [_build_value(item) if isinstance(item, _RecordedCall) else item for item in items]
    # Nested lists are refused, because a few bytes of shared references can describe a huge array.
    if all(isinstance(element, int | float | str | bytes | np.generic | np.ndarray) for element in elements):
        array = np.array(elements)
        if array.dtype.kind in "biufSU":
            return array
    raise ValueError("it contains objects that are neither numbers nor text")


def _build_dtype(dtype_call: _RecordedCall) -> np.dtype:
    type_code = decode_text(dtype_call.arguments[0])
    if not re.fullmatch(r"[biufSU]\d{1,4}", type_code):
        raise ValueError(f"it contains an array of dtype {type_code}")
    byte_order = decode_text(dtype_call.state[1])
    return np.dtype(type_code).newbyteorder(">" if byte_order == ">" else "<")
