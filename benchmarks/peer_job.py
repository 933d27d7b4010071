"""A peer's whole job on the `criteo` workload, in the peers' environment: `JOB ARGUMENT FOLDER`."""

from __future__ import annotations

import sys
from pathlib import Path
from unittest import mock

DENSE = [f"I{number}" for number in range(1, 14)]
SPARSE = [f"C{number}" for number in range(1, 27)]


def deepctr(data: str, folder: Path) -> None:
    """Prepared as in its guide to Criteo, with our model's sizes and batch."""
    import pandas as pd
    import torch
    from sklearn.preprocessing import LabelEncoder, MinMaxScaler

    # Its import would start a thread that asks the network for a newer version.
    sys.modules["deepctr_torch.utils"] = mock.Mock()
    from deepctr_torch.inputs import DenseFeat, SparseFeat
    from deepctr_torch.models import DeepFM

    rows = pd.read_parquet(data)
    for name in SPARSE:
        rows[name] = LabelEncoder().fit_transform(rows[name].fillna("-1"))
    rows[DENSE] = MinMaxScaler().fit_transform(rows[DENSE].fillna(0))
    features = [SparseFeat(name, rows[name].max() + 1, embedding_dim=16) for name in SPARSE]
    features += [DenseFeat(name, 1) for name in DENSE]
    model = DeepFM(features, features, dnn_hidden_units=(64, 32))
    model.compile("adagrad", "binary_crossentropy")
    inputs = {name: rows[name] for name in SPARSE + DENSE}
    model.fit(inputs, rows[["label"]].values, batch_size=4096, epochs=1, verbose=0)
    torch.save(model.state_dict(), folder / "deepfm.pt")


def write_cache(data: str, folder: Path) -> None:
    """Numbers are features with a value, and texts are hashed. Nulls are left out."""
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    rows = pq.read_table(data)
    parts = [pc.if_else(pc.equal(rows["label"], 1), "1", "-1"), "|n"]
    parts += [pc.binary_join_element_wise(x, rows[x].cast(pa.string()), ":") for x in DENSE]
    parts += ["|c", *(pc.binary_join_element_wise(x, rows[x], "=") for x in SPARSE)]
    lines = pc.binary_join_element_wise(*parts, " ", null_handling="skip")
    (folder / "rows.vw").write_text("\n".join(lines.to_pylist()) + "\n")
    vowpal_wabbit("1", folder)


def vowpal_wabbit(passes: str, folder: Path) -> None:
    """It reads its cache in place of the text, once that exists."""
    from vowpalwabbit import Workspace

    files = ["-d", folder / "rows.vw", "--cache_file", folder / "cache", "-f", folder / "model"]
    options = f"-b 24 --loss_function logistic --passes {passes} --holdout_off --quiet".split()
    Workspace(arg_list=[*options, *map(str, files)]).finish()


if __name__ == "__main__":
    job = {"deepctr": deepctr, "vw-cache": write_cache, "vw": vowpal_wabbit}[sys.argv[1]]
    job(sys.argv[2], Path(sys.argv[3]))
