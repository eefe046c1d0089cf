"""Choosing tokens at random, under temperature, min-p, top-k and top-p. A token that ties with a kept one is kept."""

from collections.abc import Sequence
from hashlib import blake2b

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from headrace.backends.interface import Draw
from headrace.backends.torch.device import upload

WEIGHT_UNITS = 2.0**40  # of the likeliest token. Sums of whole numbers are exact, in whatever order a device adds
SHORT_LIST = 1024  # draws with a top_k up to this are ranked together
RUN = 512  # tokens whose weights are summed as one, so that no running sum spans the vocabulary


def ranked_tokens(draw: Draw, vocabulary: int) -> int:
    """How many of the likeliest tokens must be put in order. Only top-p without top-k needs them all."""
    if 0 < draw.params.top_k < vocabulary:
        return draw.params.top_k
    return vocabulary if draw.params.top_p < 1 else 0


def group_alike(draws: dict[int, Draw], vocabulary: int) -> list[list[int]]:
    """The rows that need no ranking, a short one, and a long one. So one draw's sort costs the others nothing."""
    unranked: list[int] = []
    short: list[int] = []
    long: list[int] = []
    for row, draw in draws.items():
        ranked = ranked_tokens(draw, vocabulary)
        if ranked == 0:
            unranked.append(row)
        elif ranked <= SHORT_LIST:
            short.append(row)
        else:
            long.append(row)
    return [rows for rows in (unranked, short, long) if rows]


def choose_at_random(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """For one group of `group_alike`. The highest of each row of `logits` is 0. Overwrites them."""
    vocabulary = logits.shape[1]
    ranked = [ranked_tokens(draw, vocabulary) for draw in draws]
    settings = [
        (draw.params.temperature, draw.params.min_p, count, draw.params.top_p, _uniform(draw))
        for draw, count in zip(draws, ranked, strict=True)
    ]
    temperature, min_p, top_k, top_p, uniform = upload(settings, np.float64, logits.device).T[:, :, None]

    weights = logits.div_(temperature.float()).exp_().nan_to_num_(0.0)
    least = min_p.float()
    if max(ranked) > 0:
        best = weights.topk(max(ranked)).values
        least = least.maximum(best.gather(1, top_k.long() - 1))
        total = _units(weights, least).sum(dim=1, keepdim=True)
        # A token is in the nucleus if those above it weigh less than top_p.
        last = (_units(best, least).cumsum(dim=1) < top_p * total).sum(dim=1, keepdim=True)
        least = least.maximum(best.gather(1, last.clamp(max=best.shape[1] - 1)))
    return _token_at(_units(weights, least), uniform)


def _units(weights: Tensor, least: Tensor) -> Tensor:
    return torch.where(weights >= least, weights, 0).mul_(WEIGHT_UNITS).long()


def _token_at(units: Tensor, share: Tensor) -> Tensor:
    """The token at which each row's running sum passes `share` of its total: first its run, then its place there."""
    runs = functional.pad(units, (0, -units.shape[1] % RUN)).view(len(units), -1, RUN)
    run_sums = runs.sum(dim=2)
    ends = run_sums.cumsum(dim=1)
    total = ends[:, -1:]
    point = (share * total).long().minimum(total - 1)
    run = torch.searchsorted(ends, point, right=True).clamp(max=ends.shape[1] - 1)
    point -= (ends - run_sums).gather(1, run)
    inside = runs.gather(1, run[:, :, None].expand(-1, 1, RUN))[:, 0]
    place = torch.searchsorted(inside.cumsum(dim=1), point, right=True)
    return (run * RUN + place)[:, 0]


def _uniform(draw: Draw) -> float:
    digest = blake2b(b"%d %d" % (draw.seed, draw.position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) * 2.0**-53
