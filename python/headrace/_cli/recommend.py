"""``headrace recommend`` and ``headrace items``."""

from __future__ import annotations

from argparse import Namespace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from headrace._cli.model_text_options import with_text_flags
from headrace._cli.parquet_output import parquet_output
from headrace._cli.run_index import index_if_large
from headrace._cli.scored_rows import UnknownIdCheck, scored_rows
from headrace._cli.trained_run import TrainedRun, retrieval_target
from headrace._cli.workers import handed_to_workers, say
from headrace._distributed.group import Group, current_group
from headrace._distributed.place import rank
from headrace._errors import ConfigError
from headrace._evaluation.scorer import worker_batch
from headrace._recipe.encoder import Encoder
from headrace._recipe.exact_search import Hits
from headrace._recipe.export_chain import EXPORT_FILE
from headrace._recipe.fields import SEEN
from headrace._recipe.item_search import ItemSearch, checked_k
from headrace._recipe.joint_index import index_jointly
from headrace._serve.predictor import Predictor
from headrace._serve.retrieval_model import RetrievalModel
from headrace._storage.outputs import require_file_output
from headrace._storage.storage import open_storage
from headrace._storage.stores import without_secrets

if TYPE_CHECKING:
    from headrace.torch._retriever import Retriever

_ITEMS_AT_A_TIME = 1 << 16


def recommend(arguments: Namespace) -> None:
    k = checked_k(arguments.k)
    if handed_to_workers(arguments, arguments.workers):
        return
    if rank() == 0:
        require_file_output(arguments.output, inputs=arguments.data, overwrite=arguments.overwrite)
    group, (model, run) = current_group(), _open(arguments.model, arguments.device)
    config, size = with_text_flags(model.config, arguments), worker_batch(model.config) * group.size
    index_jointly(config, arguments.data, group, scored=True)
    dataset = Encoder(config, model.wants).open(arguments.data, size, labelled=False)
    unknown = run and UnknownIdCheck(run, config, model.embeddings, dataset)
    items = model.items()
    results = pa.schema({"items": pa.list_(items.names.type), "scores": pa.list_(pa.float32())})
    with scored_rows(arguments, config, results, "Recommending", dataset) as write:
        if arguments.exact:
            search = ItemSearch(items, None)
        elif isinstance(model, RetrievalModel):
            search = model.search
        else:
            search = ItemSearch(items, index_if_large(items))
        for batch in dataset:
            if unknown:
                unknown.update(batch)
            seen = None if arguments.allow_seen else batch.get(SEEN)
            hits = _gathered(search.search(model.score_users(batch), seen, k), group)
            if write is not None:
                write(search.lists(hits))
    if unknown:
        unknown.report()
    if config.history is None and not arguments.allow_seen:
        say("The model reads no history, so no item was left out as seen.")


def write_items(arguments: Namespace) -> None:
    output, inputs, overwrite = arguments.output, [arguments.model], arguments.overwrite
    require_file_output(output, inputs=inputs, overwrite=overwrite)
    names, _, counts, vectors = _open(arguments.model, "cpu")[0].items()
    rows = pa.FixedSizeListArray.from_arrays(vectors.reshape(-1), vectors.shape[1])
    table = pa.table({"item": names, "count": counts, "vector": rows})
    with parquet_output(output, table.schema, inputs=inputs, overwrite=overwrite) as write:
        for batch in table.to_batches(_ITEMS_AT_A_TIME):
            write(batch.columns)
    print(f"Wrote {len(table):,} items to {without_secrets(output)}")


def _open(place: str, device: str) -> tuple[Retriever | RetrievalModel, TrainedRun | None]:
    """The model, and its run unless it is an export."""
    run = None if EXPORT_FILE in open_storage(place).names() else TrainedRun(place)
    if retrieval_target(place) is None:
        raise ConfigError(
            f"{without_secrets(place)} is not a retrieval model, so it has no items to choose "
            "among. Score rows with `headrace predict`, or train a model with --target."
        )
    if run is None:
        return Predictor(place)._retriever(), None
    from headrace.torch._recommender import find_device
    from headrace.torch._retriever import Retriever

    return Retriever.open(run).to(find_device(device)), run


def _gathered(hits: Hits, group: Group) -> Hits:
    """All workers' hits on the first, and none on the others."""
    k = hits.positions.shape[1]
    positions, scores = (b"".join(group.send("recommend", {0: part.tobytes()})) for part in hits)
    return Hits(
        np.frombuffer(positions, np.int64).reshape(-1, k),
        np.frombuffer(scores, np.float32).reshape(-1, k),
    )
