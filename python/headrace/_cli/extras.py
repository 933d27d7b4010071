"""The optional packages that commands import, and the extras that install them."""

from __future__ import annotations

from importlib.util import find_spec

EXTRAS = {
    "torch": "torch",
    "tensorboardX": "torch",
    "onnx": "export",
    "onnxscript": "export",
    "onnxruntime": "export",
    "boto3": "s3",
    "duckdb": "prepare",
    "uvicorn": "serve",
    "uvloop": "serve",
    "httptools": "serve",
    "prometheus_client": "serve",
}


def install_command(extra: str) -> str:
    return f"pip install 'headrace[{extra}]'"


def missing_packages(extra: str) -> list[str]:
    """The packages that ``EXTRAS`` lists for the extra and that are not installed."""
    return [name for name, owner in EXTRAS.items() if owner == extra and find_spec(name) is None]
