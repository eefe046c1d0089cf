"""From logits to tokens, on the device, in the native sampler's order.

The host decides from the draws alone which operations run, so nothing here waits for the device.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace.backends.interface import NO_TOKEN, Draw, Drawn, TokenLogprobs
from headrace.backends.torch.adjustments import adjust
from headrace.backends.torch.device import upload
from headrace.backends.torch.random_choice import choose_at_random, group_alike
from headrace.backends.torch.token_counts import TokenCounts

GREEDY_BELOW = 1e-5


class Scores(NamedTuple):
    """For the draws that want log probabilities."""

    logprobs: Tensor  # [draws, 1 + alternatives]; the drawn token's comes first
    ids: Tensor  # the same shape
    ranks: Tensor


class Sample:
    """The answers to some draws, on their way to the host."""

    def __init__(self, logits: Tensor, draws: Sequence[Draw], counts: TokenCounts) -> None:
        logits = logits.float()
        tokens = _choose(logits, draws, counts)
        scored = [row for row, draw in enumerate(draws) if draw.logprobs is not None]
        scores: Sequence[Tensor] = ()
        if scored:
            rows = upload(scored, np.int64, logits.device)
            scores = _score(logits[rows], tokens[rows], [draws[row] for row in scored])
        self._draws = draws
        self._tokens, *self._scores = (tensor.to("cpu", non_blocking=True) for tensor in (tokens, *scores))

    def read(self) -> list[Drawn]:
        """Only after waiting for the device."""
        scores = zip(*(tensor.tolist() for tensor in self._scores), strict=True)
        drawn = []
        for draw, token in zip(self._draws, self._tokens.tolist(), strict=True):
            logprobs = None if draw.logprobs is None else _token_logprobs(draw, *next(scores))
            drawn.append(Drawn(token, logprobs))
        return drawn


def _choose(logits: Tensor, draws: Sequence[Draw], counts: TokenCounts) -> Tensor:
    device = logits.device
    vocabulary = logits.shape[1]
    adjusted = adjust(logits, draws, counts)
    peaks, tokens = adjusted.max(dim=1)
    random = {row: draw for row, draw in enumerate(draws) if _is_random(draw)}
    for group in group_alike(random, vocabulary):
        rows = upload(group, np.int64, device)
        tokens[rows] = choose_at_random(adjusted[rows].sub_(peaks[rows, None]), [draws[row] for row in group])
    if any(draw.given is not None for draw in draws):
        given = upload([NO_TOKEN if draw.given is None else draw.given for draw in draws], np.int64, device)
        tokens = torch.where(given == NO_TOKEN, tokens, given)
    return torch.where(logits.isfinite().all(dim=1) & peaks.isfinite(), tokens, NO_TOKEN)


def _is_random(draw: Draw) -> bool:
    return draw.given is None and draw.params.temperature >= GREEDY_BELOW


def _score(logits: Tensor, tokens: Tensor, draws: Sequence[Draw]) -> Scores:
    width = max(len(draw.candidates) or min(draw.logprobs or 0, logits.shape[1]) for draw in draws)
    named = np.full((len(draws), width), NO_TOKEN)
    for row, draw in zip(named, draws, strict=True):
        row[: len(draw.candidates)] = draw.candidates
    candidates = upload(named, np.int64, logits.device)
    best = logits.topk(min(width, logits.shape[1])).indices
    best = torch.nn.functional.pad(best, (0, width - best.shape[1]))
    ids = torch.cat((tokens.clamp(min=0)[:, None], torch.where(candidates == NO_TOKEN, best, candidates)), dim=1)
    ranks = (logits > logits.gather(1, ids[:, :1])).sum(dim=1) + 1
    return Scores(logits.log_softmax(dim=1).gather(1, ids), ids, ranks)


def _token_logprobs(draw: Draw, logprobs: list[float], ids: list[int], rank: int) -> TokenLogprobs:
    top = list(zip(ids[1:], logprobs[1:], strict=True))
    if not draw.candidates:
        top.sort(key=lambda entry: (-entry[1], entry[0]))  # topk leaves equals in any order
    top = top[: len(draw.candidates) or draw.logprobs]
    return TokenLogprobs(logprobs[0], rank, [token for token, _ in top], [logprob for _, logprob in top])
