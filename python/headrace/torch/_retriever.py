"""The model behind ``headrace train --target``: a user's tower, an item's, and the catalogue."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from headrace._embedding.embeddings import Embeddings
from headrace._errors import ConfigError
from headrace._recipe.catalogue import Catalogue
from headrace._recipe.config import Config
from headrace._recipe.encoder import NUMBERS, Encoder, Wants
from headrace._recipe.sides import both_sides, item_side
from headrace._recipe.tables import Lookups
from headrace._train.items import Items
from headrace._train.run_folder import RunFolder
from headrace._train.warm_start import TableTransfer, WarmStart
from headrace.torch import models
from headrace.torch._matching import ByFeature, Matcher, State
from headrace.torch._recommender import MODELS, Recommender, read_config, shape_of, wants_of
from headrace.torch._transfer import to_device
from headrace.torch.models._slots import BuiltInModel
from headrace.torch.models._towers import ItemTower

_ITEM_BATCH = 16384
_ITEM_WANTS = Wants(wide=False, sequences=False)


class Retriever(Recommender):
    """``encoder``, ``shape`` and ``run_dense`` are those of the user's side.

    Set ``catalogue`` before items are looked up.
    """

    catalogue: Catalogue

    def __init__(self, config: Config, embeddings: Embeddings | None = None) -> None:
        if embeddings is None:
            wants = wants_of(MODELS[config.model.name])
            embeddings = Lookups(both_sides(config), wants).new_embeddings()
        super().__init__(config, embeddings)
        self._user_features = [*self.encoder.vectors, *self.encoder.sequences]
        self._item_features = list(Lookups(item_side(config), _ITEM_WANTS).vectors)

    def _new_dense(self) -> nn.Module:
        return nn.ModuleDict(_towers(self.config))

    @classmethod
    def open(cls, run: RunFolder) -> Retriever:
        if read_config(run).target is None:
            raise ConfigError(f"{run.name} is a ranking model. Retrieval is trained with --target.")
        model = super().open(run)
        model.catalogue = Catalogue.open(model.config, run)
        return model.eval()

    def forward(self, batch: Mapping[str, Any]) -> Tensor:
        """The users' vectors."""
        users: Tensor = self.tower("user")(self.user_inputs(batch))
        return users

    def tower(self, side: str) -> Any:
        return self.dense.get_submodule(side)

    def user_inputs(self, batch: Mapping[str, Any]) -> models.Inputs:
        found, names = self.lookup(batch, features=self._user_features), self.encoder.sequences
        numbers = to_device(torch.as_tensor(batch[NUMBERS]), found.packed.device)
        histories = [found[x] for x in names]
        # They stay on the host, where SASRec groups the histories by them.
        lengths = [torch.from_numpy(found._found.lengths(x)) for x in names]
        return models.Inputs(numbers, found.packed, None, histories, lengths)

    def run_dense(
        self,
        numbers: Tensor,
        packed: Tensor,
        histories: Sequence[Tensor],
        lengths: Sequence[Tensor],
    ) -> Tensor:
        users: Tensor = self.tower("user")(models.Inputs(numbers, packed, None, histories, lengths))
        return users

    def item_vectors(self, indices: NDArray[np.int64]) -> Tensor:
        """Of those items of the catalogue."""
        columns = self.catalogue.take(indices)
        packed = self.lookup(columns, features=self._item_features).packed
        numbers = to_device(torch.as_tensor(columns[NUMBERS]), packed.device)
        items: Tensor = self.tower("item")(models.Inputs(numbers, packed))
        return items

    @torch.no_grad()
    def score_users(self, batch: Mapping[str, Any]) -> NDArray[np.float32]:
        """The users' vectors. The model must be in evaluation mode, as for ``items``."""
        return np.asarray(self(batch).numpy(force=True))

    @torch.no_grad()
    def items(self) -> Items:
        catalogue = self.catalogue
        vectors = np.empty((len(catalogue), self.config.model.dim), np.float32)
        for start in range(0, len(catalogue), _ITEM_BATCH):
            indices = np.arange(start, min(start + _ITEM_BATCH, len(catalogue)))
            vectors[indices] = self.item_vectors(indices).numpy(force=True)
        return Items(catalogue.names, catalogue.ids, catalogue.counts, vectors)

    def matcher(self, earlier: Config) -> Matcher:
        def match(
            old: State, new: State, tables: Sequence[TableTransfer], report: WarmStart
        ) -> State:
            state: State = {}
            for side, parent in _towers(earlier).items():
                prefix = f"dense.{side}."
                before, after = (
                    {k.removeprefix(prefix): v for k, v in each.items() if k.startswith(prefix)}
                    for each in (old, new)
                )
                matched = ByFeature(parent, self.tower(side), tables[0]).match(
                    before, after, report
                )
                state |= {prefix + name: value for name, value in matched.items()}
            return state

        return match


def _towers(config: Config) -> dict[str, BuiltInModel]:
    kind, items = MODELS[config.model.name], item_side(config)
    return {
        "user": kind(shape_of(config, Encoder(config, wants_of(kind))), **config.model.arguments()),
        "item": ItemTower(shape_of(items, Encoder(items, _ITEM_WANTS)), config.target or ""),
    }
