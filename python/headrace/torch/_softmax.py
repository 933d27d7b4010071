"""The loss of a retrieval model: a softmax over all items, estimated from a sample of them."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from headrace._errors import ConfigError


def sampled_softmax(
    users: Tensor,
    targets: Tensor,
    negatives: Tensor,
    *,
    target_ids: Tensor,
    negative_ids: Tensor,
    expected_counts: Tensor,
) -> Tensor:
    """Each row's cross entropy, as ``[rows]``. A score is the dot product of two vectors.

    Args:
        users: ``[rows, dim]``: each row's user vector.
        targets: ``[rows, dim]``: the vector of each row's target item.
        negatives: ``[count, dim]``: the sampled items, which all rows share. They may be the
            batch's own targets, uniform draws, or both.
        target_ids: The id of each row's target.
        negative_ids: The negatives' ids. A row's own target is left out of its negatives.
        expected_counts: ``[count]``: how often each negative is expected among ``negatives``. Its
            term is divided by that, so that the sum estimates the one over all items.
    """
    if users.dim() != 2 or targets.shape != users.shape or target_ids.shape != users.shape[:1]:
        raise ConfigError("users and targets must both be [rows, dim], and target_ids [rows].")
    if not negatives.shape[:1] == negative_ids.shape == expected_counts.shape:
        raise ConfigError("each negative needs one id and one expected count.")
    scores = torch.addmm(-expected_counts.log().to(users), users, negatives.T)
    scores.masked_fill_(target_ids[:, None] == negative_ids, -torch.inf)
    scores = torch.cat([(users * targets).sum(1, keepdim=True), scores], 1)
    return -scores.log_softmax(1)[:, 0]


def softmax_over_candidates(
    users: Tensor, candidates: Tensor, targets: Tensor, chances: Tensor
) -> Tensor:
    """The same for distinct candidates, among which ``targets`` are each row's index.

    No accidental hit can occur, which saves three passes over the scores.
    """
    corrections = chances.log()
    scores = torch.addmm(-corrections, users, candidates.T)
    # A row's own target is a candidate for certain.
    with torch.no_grad():
        scores[torch.arange(len(targets), device=targets.device), targets] += corrections[targets]
    return nn.functional.cross_entropy(scores, targets, reduction="none")
