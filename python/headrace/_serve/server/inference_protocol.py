"""The Open Inference Protocol over HTTP, with Triton's extension for binary tensors."""

from __future__ import annotations

import math
from typing import Annotated, Any, NamedTuple

from pydantic import Field, ValidationError

import headrace
from headrace._serve.loaded_model import Scores
from headrace._serve.server.messages import Refusal, Request, Response, json_response, parse_json
from headrace._serve.server.service import Query, Service, checked_query, require_few_rows
from headrace._serve.server.settings import Limits
from headrace._serve.server.tensors import Input, Message, structured_names, to_column

_JSON_LENGTH = b"inference-header-content-length"
_MAX_TENSORS = 10_000
_OUTPUT_SUFFIX = "_score"


class _OutputParameters(Message):
    binary_data: bool | None = None


class _Output(Message):
    name: str
    parameters: _OutputParameters | None = None


class _Parameters(Message):
    binary_data_output: bool = False
    context: Any = None


class _Inference(Message):
    id: str | None = None
    parameters: _Parameters | None = None
    inputs: Annotated[list[Input], Field(min_length=1, max_length=_MAX_TENSORS, fail_fast=True)]
    outputs: Annotated[list[_Output], Field(max_length=_MAX_TENSORS, fail_fast=True)] | None = None


class _Parsed(NamedTuple):
    """``outputs`` says for each label that is wanted whether its scores go as binary data."""

    id: str | None
    query: Query
    outputs: dict[str, bool]


async def server_metadata(service: Service, request: Request) -> Response:
    return json_response(
        {"name": "headrace", "version": headrace.__version__, "extensions": ["binary_tensor_data"]}
    )


async def model_metadata(service: Service, request: Request) -> Response:
    predictor = request.version.predictor
    inputs = {
        name: "FP64" if column.kind == "number" and not column.lists else "BYTES"
        for name, column in predictor.columns.items()
    }
    outputs = {label + _OUTPUT_SUFFIX: "FP32" for label in predictor.labels}
    return json_response(
        {
            "name": service.settings.name,
            "versions": [request.version.name],
            "platform": "headrace",
            "inputs": _described(inputs),
            "outputs": _described(outputs),
        }
    )


async def infer(service: Service, request: Request) -> Response:
    parsed = await service.parse(_parse, request)
    scores = await service.score(request, parsed.query)
    content = {"model_name": service.settings.name, "model_version": request.version.name}
    if parsed.id is not None:
        content["id"] = parsed.id
    return _respond(content, scores, parsed.outputs)


def _described(datatypes: dict[str, str]) -> list[dict[str, Any]]:
    return [{"name": name, "datatype": each, "shape": [-1]} for name, each in datatypes.items()]


def _parse(request: Request, limits: Limits) -> _Parsed:
    json_length = _json_length(request)
    try:
        inference = _Inference.model_validate(parse_json(request.body[:json_length], "the body"))
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        where = ".".join(map(str, first["loc"])) or "the body"
        raise Refusal(f"this is not an inference request. {where}: {first['msg']}.") from None
    parameters = inference.parameters or _Parameters()
    _check_shapes(inference.inputs, limits)
    columns = _columns(inference.inputs, memoryview(request.body)[json_length:], request)
    context = parameters.context
    if isinstance(context, str):
        context = parse_json(context, 'the parameter "context"')
    return _Parsed(
        inference.id,
        checked_query(columns, context, request, limits),
        _outputs(inference.outputs, parameters, request.version.predictor.labels),
    )


def _json_length(request: Request) -> int:
    if (text := request.headers.get(_JSON_LENGTH)) is None:
        return len(request.body)
    if not text.isdigit() or len(text) > 18 or int(text) > len(request.body):
        raise Refusal("Inference-Header-Content-Length must be a number of the body's bytes.")
    return int(text)


def _check_shapes(inputs: list[Input], limits: Limits) -> None:
    """Before anything of the declared sizes is made."""
    first = inputs[0]
    for tensor in inputs:
        require_few_rows(tensor.shape[0], limits)
        if tensor.shape[0] != first.shape[0]:
            raise tensor.refusal(
                f'has {tensor.shape[0]:,} rows, but "{first.name}" has {first.shape[0]:,}. Values '
                'that all rows share go in the parameter "context".'
            )
    values = sum(math.prod(max(size, 1) for size in tensor.shape) for tensor in inputs)
    if values > limits.body_bytes:
        raise Refusal(
            f"the shapes declare {values:,} values, and the limit is {limits.body_bytes:,}.", 413
        )


def _columns(inputs: list[Input], binary: memoryview, request: Request) -> dict[str, Any]:
    declared = sum(tensor.binary_size or 0 for tensor in inputs)
    if declared != len(binary):
        raise Refusal(
            f"the inputs declare {declared:,} bytes of binary data, but {len(binary):,} follow "
            "the JSON."
        )
    structured = structured_names(request.version.predictor.columns)
    columns = {}
    for tensor in inputs:
        if tensor.name in columns:
            raise tensor.refusal("is given twice.")
        if (size := tensor.binary_size) is None:
            columns[tensor.name] = to_column(tensor, None, structured)
        else:
            columns[tensor.name] = to_column(tensor, binary[:size], structured)
            binary = binary[size:]
    return columns


def _outputs(
    wanted: list[_Output] | None, parameters: _Parameters, labels: list[str]
) -> dict[str, bool]:
    if not wanted:
        return dict.fromkeys(labels, parameters.binary_data_output)
    label_of = {label + _OUTPUT_SUFFIX: label for label in labels}
    outputs = {}
    for output in wanted:
        if output.name not in label_of:
            raise Refusal(f'there is no output "{output.name[:100]}", only {", ".join(label_of)}.')
        own = output.parameters.binary_data if output.parameters else None
        outputs[label_of[output.name]] = parameters.binary_data_output if own is None else own
    return outputs


def _respond(content: dict[str, str], scores: Scores, outputs: dict[str, bool]) -> Response:
    tensors, binaries = [], []
    for label, is_binary in outputs.items():
        values = scores[label]
        tensor: dict[str, Any] = {
            "name": label + _OUTPUT_SUFFIX,
            "datatype": "FP32",
            "shape": values.shape,
        }
        if is_binary:
            binaries.append(values.astype("<f4", copy=False).tobytes())
            tensor["parameters"] = {"binary_data_size": len(binaries[-1])}
        else:
            tensor["data"] = values.ravel().tolist()
        tensors.append(tensor)
    response = json_response({**content, "outputs": tensors})
    if not binaries:
        return response
    headers = [
        (b"content-type", b"application/octet-stream"),
        (_JSON_LENGTH, b"%d" % len(response.body)),
    ]
    return Response(b"".join([response.body, *binaries]), headers=headers)
