"""Turns the input tensors of the Open Inference Protocol into columns."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from headrace._recipe.fields import loose_name
from headrace._serve.loaded_model import Column
from headrace._serve.server.messages import Refusal, parse_json

_NUMERIC: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype("?"),
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
}
# The JSON values that each kind of NumPy type takes without loss.
_JSON_TYPES: dict[str, set[type]] = {
    "b": {bool},
    "i": {int},
    "u": {int},
    "f": {int, float, type(None)},
}
_LENGTH_BYTES = 4

Count = Annotated[int, Field(ge=0, lt=2**63)]


class Message(BaseModel):
    """A part of a request. Keys that it does not name are ignored, as the protocol asks."""

    model_config = ConfigDict(strict=True)


class InputParameters(Message):
    binary_data_size: Count | None = None


class Input(Message):
    name: str
    shape: Annotated[list[Count], Field(min_length=1, max_length=2)]
    datatype: str
    parameters: InputParameters | None = None
    data: list[Any] | None = None

    @property
    def binary_size(self) -> int | None:
        return self.parameters.binary_data_size if self.parameters else None

    def refusal(self, problem: str) -> Refusal:
        return Refusal(f'input "{self.name[:100]}" {problem}')


def structured_names(columns: Mapping[str, Column]) -> set[str]:
    """The loose names of the inputs that may hold JSON: lists, and the structs around columns."""
    names = {name for name, column in columns.items() if column.lists}
    for name in columns:
        names.update(itertools.accumulate(name.split(".")[:-1], "{}.{}".format))
    return set(map(loose_name, names))


def to_column(tensor: Input, binary: memoryview | None, structured: set[str]) -> Any:
    """A value for each row: a list or an array. A tensor ``[rows, width]`` gives lists."""
    if (tensor.data is None) == (binary is None):
        raise tensor.refusal('must have either "data" or the parameter "binary_data_size".')
    is_structured = loose_name(tensor.name) in structured
    values: Any
    if tensor.datatype == "BYTES":
        texts = _json_texts(tensor) if binary is None else _binary_texts(tensor, binary)
        values = [_from_text(tensor, text, is_structured) for text in texts]
    elif (dtype := _NUMERIC.get(tensor.datatype)) is None:
        raise tensor.refusal(f"must have one of the datatypes BYTES, {', '.join(_NUMERIC)}.")
    elif binary is None:
        values = _json_numbers(tensor, dtype)
    elif len(binary) != (size := math.prod(tensor.shape) * dtype.itemsize):
        raise tensor.refusal(f"has {len(binary):,} bytes, but its shape needs {size:,}.")
    else:
        values = np.frombuffer(binary, dtype).copy()  # The copy is aligned.
    rows, width = tensor.shape[0], math.prod(tensor.shape[1:])
    if width == 0:
        return [[]] * rows
    is_list_of_one = len(tensor.shape) == 2 and is_structured and tensor.datatype != "BYTES"
    if width == 1 and not is_list_of_one:
        return values
    if isinstance(values, np.ndarray):
        return list(values.reshape(rows, width))
    return [values[start : start + width] for start in range(0, len(values), width)]


def _flat_data(tensor: Input) -> list[Any]:
    data = tensor.data or []
    width = tensor.shape[-1]
    if len(tensor.shape) == 2 and all(isinstance(x, list) and len(x) == width for x in data):
        data = list(itertools.chain.from_iterable(data))
    if len(data) != math.prod(tensor.shape):
        raise tensor.refusal(f"has {len(data):,} values, but the shape {tensor.shape}.")
    return data


def _json_numbers(tensor: Input, dtype: np.dtype[Any]) -> Any:
    data = _flat_data(tensor)
    if not set(map(type, data)) <= _JSON_TYPES[dtype.kind]:
        raise tensor.refusal(f"holds a value that is not {tensor.datatype}.")
    try:
        with np.errstate(over="raise"):
            return np.array(data, dtype)
    except (OverflowError, FloatingPointError):
        raise tensor.refusal(f"holds a value beyond the range of {tensor.datatype}.") from None


def _json_texts(tensor: Input) -> list[Any]:
    data = _flat_data(tensor)
    if not set(map(type, data)) <= {str, type(None)}:
        raise tensor.refusal("holds a value that is not text. Give a list as JSON text.")
    return data


def _binary_texts(tensor: Input, binary: memoryview) -> list[Any]:
    """Each value follows its length. One that is not UTF-8, such as a binary id, stays bytes."""
    texts: list[str | bytes] = []
    count, end = math.prod(tensor.shape), 0
    while end < len(binary) and len(texts) < count:
        start = end + _LENGTH_BYTES
        end = start + int.from_bytes(binary[end:start], "little")
        try:
            texts.append(str(binary[start:end], "utf-8"))
        except UnicodeDecodeError:
            texts.append(bytes(binary[start:end]))
    if end != len(binary) or len(texts) != count:
        raise tensor.refusal(f"does not hold exactly {count:,} texts, each after its length.")
    return texts


def _from_text(tensor: Input, text: str | bytes | None, is_structured: bool) -> Any:
    if is_structured and isinstance(text, str):
        start = text.lstrip()
        if start.startswith(("[", "{")) or start == "null":
            return parse_json(text, f'a value of input "{tensor.name[:100]}"')
    return text or None
