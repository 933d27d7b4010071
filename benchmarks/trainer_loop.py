"""The loop of `headrace train` against a hand-written one, and against unfused operators.

Both loops train the same model on the same features. Start-up and checkpoints are left out.
"""

from __future__ import annotations

from collections.abc import Callable
from unittest import mock

import torch

import headrace.torch
from headrace._recipe.config import Config
from headrace._recipe.infer import complete
from headrace.torch._recommender import Recommender
from race import OURS, race, report
from workloads import make

BATCH = 2048
MODELS = {
    "wide_deep": {"hidden": [256, 128]},
    "dlrm": {"bottom": [512, 256, 64], "hidden": [512, 256]},
}


def epochs(config: Config, *, by_hand: bool) -> Callable[[], int]:
    model = Recommender(config)
    trainer = model.trainer("cpu", training=True)
    dataset = model.encoder.open(config.data, BATCH, shuffle=True)

    def epoch() -> int:
        if not by_hand:
            trainer.fit(dataset, verbose=False)
        for batch in headrace.torch.Loader(dataset) if by_hand else ():
            loss = torch.nn.functional.binary_cross_entropy_with_logits(
                model(batch)[:, 0], batch["label"].float()
            )
            loss.backward()
            trainer.optimizer.step()
            trainer.optimizer.zero_grad()
        return dataset.num_rows

    return epoch


def unfused(epoch: Callable[[], int]) -> int:
    with mock.patch("headrace.torch._fused._is_transformed", return_value=True):
        return epoch()


def measure(name: str) -> None:
    data = list(map(str, make("criteo", 0.1)))
    config, _ = complete(
        Config.model_validate(
            {"data": data, "labels": "label", "model": {"name": name, **MODELS[name]}}
        )
    )
    contenders = {OURS: epochs(config, by_hand=False), "by hand": epochs(config, by_hand=True)}
    contenders["unfused"] = lambda: unfused(contenders[OURS])
    rates = race(contenders, rounds=5)
    gain = f", {rates[OURS] / rates['unfused']:.2f}x by fusing"
    report(f"{name} ({rates[OURS] / rates['by hand']:.0%} of the hand-written loop{gain})", rates)


if __name__ == "__main__":
    torch.set_num_threads(2)
    for model_name in MODELS:
        measure(model_name)
