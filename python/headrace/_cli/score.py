"""``headrace predict``."""

from __future__ import annotations

from argparse import Namespace

import numpy as np
import pyarrow as pa

from headrace._cli.model_text_options import with_text_flags
from headrace._cli.scored_rows import UnknownIdCheck, scored_rows
from headrace._cli.trained_run import TrainedRun, retrieval_target
from headrace._cli.workers import handed_to_workers
from headrace._distributed.group import current_group
from headrace._distributed.place import rank
from headrace._errors import ConfigError
from headrace._evaluation.scorer import worker_batch
from headrace._recipe.encoder import Encoder
from headrace._recipe.joint_index import index_jointly
from headrace._storage.outputs import require_file_output
from headrace._storage.stores import without_secrets


def predict(arguments: Namespace) -> None:
    if handed_to_workers(arguments, arguments.workers):
        return
    if rank() == 0:
        require_file_output(arguments.output, inputs=arguments.data, overwrite=arguments.overwrite)
    if retrieval_target(arguments.run) is not None:
        raise ConfigError(
            f"{without_secrets(arguments.run)} is a retrieval model, which has no labels to "
            "predict. Use `headrace recommend`."
        )
    from headrace.torch._recommender import Recommender

    group, run = current_group(), TrainedRun(arguments.run)
    model = Recommender.open(run)
    config, size = with_text_flags(model.config, arguments), worker_batch(model.config) * group.size
    index_jointly(config, arguments.data, group, scored=True)
    dataset = Encoder(config, model.wants).open(arguments.data, size, labelled=False)
    results = pa.schema([(f"{label}_score", pa.float32()) for label in config.labels])
    trainer = model.trainer(arguments.device, training=False)
    trainer._require_shared(dataset)
    unknown = UnknownIdCheck(run, config, model.embeddings, dataset)
    with scored_rows(arguments, config, results, "Predicting", dataset) as write:
        for batch, own in trainer._learner.scores(dataset):
            unknown.update(batch)
            slices = group.send("predict", {0: own.tobytes()})
            if write is not None:
                scores = np.frombuffer(b"".join(slices), np.float32).reshape(-1, len(results))
                write(list(map(pa.array, scores.T)))
    unknown.report()
