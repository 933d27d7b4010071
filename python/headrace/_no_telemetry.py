"""Keeps ONNX Runtime from storing a device id and reporting each model that it loads to its maker.

It reads this variable once, when it starts, which PyTorch's exporter may cause before we do.
"""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
