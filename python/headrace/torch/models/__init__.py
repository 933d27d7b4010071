"""The ranking models of ``headrace train``, and the types for writing your own.

Each model is built from a ``Shape``, takes ``Inputs``, and returns ``[rows, outputs]`` logits.
"""

from headrace.torch.models._base import History, Inputs, Model, Shape
from headrace.torch.models._dcn import DCNv2
from headrace.torch.models._din import DIN
from headrace.torch.models._dlrm import DLRM
from headrace.torch.models._mmoe import MMoE
from headrace.torch.models._wide_deep import DeepFM, WideDeep

__all__ = [
    "DIN",
    "DLRM",
    "DCNv2",
    "DeepFM",
    "History",
    "Inputs",
    "MMoE",
    "Model",
    "Shape",
    "WideDeep",
]
