"""The optional packages that commands import, and the extras that install them."""

from __future__ import annotations

EXTRAS = {
    "torch": "torch",
    "tensorboardX": "torch",
    "onnx": "export",
    "onnxscript": "export",
    "onnxruntime": "export",
    "boto3": "s3",
    "duckdb": "prepare",
}


def install_command(extra: str) -> str:
    return f"pip install 'headrace[{extra}]'"
