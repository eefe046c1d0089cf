"""What a request does to its logits before a token is chosen: bias, penalties, bans and a grammar's mask."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from headrace.backends.interface import Draw
from headrace.backends.torch.device import upload
from headrace.backends.torch.tiles import ceil_div
from headrace.backends.torch.token_counts import TokenCounts

LARGEST_LOGIT = 1e30

_Rows = list[tuple[int, Draw]]


def adjust(logits: Tensor, draws: Sequence[Draw], counts: TokenCounts) -> Tensor:
    """Leaves `logits` as they are. A token that cannot be chosen gets minus infinity."""
    choices = [(row, draw) for row, draw in enumerate(draws) if draw.given is None]
    biased = [(row, draw) for row, draw in choices if draw.params.logit_bias]
    penalized = [(row, draw) for row, draw in choices if draw.reads_history]
    banning = [(row, draw) for row, draw in choices if draw.banned]
    masked = [(row, draw) for row, draw in choices if draw.allowed is not None]
    if biased or penalized or banning or masked:
        logits = logits.clone(memory_format=torch.contiguous_format)
    if biased:
        _bias(logits, biased)
    if penalized:
        _penalize(logits, penalized, counts)
    if banning:
        _ban(logits, banning)
    if masked:
        _mask(logits, masked)
    return logits


def _bias(logits: Tensor, rows: _Rows) -> None:
    width = logits.shape[1]
    places: list[int] = []
    biases: list[float] = []
    for row, draw in rows:
        bias = draw.params.logit_bias or {}
        places += [row * width + token for token in bias]
        biases += bias.values()
    logits.view(-1)[upload(places, np.int64, logits.device)] += upload(biases, np.float32, logits.device)


def _penalize(logits: Tensor, rows: _Rows, token_counts: TokenCounts) -> None:
    seen = []
    factors = []
    deductions = []
    for row, draw in rows:
        params = draw.params
        tokens, counts = token_counts.tally(draw).penalized()
        seen.append(row * logits.shape[1] + tokens)
        factors.append(np.full(len(tokens), params.repetition_penalty))
        deductions.append(np.where(counts > 0, params.frequency_penalty * counts + params.presence_penalty, 0))
    places = upload(np.concatenate(seen), np.int64, logits.device)
    factor, deduction = upload([np.concatenate(factors), np.concatenate(deductions)], np.float32, logits.device)
    values = logits.view(-1)[places]
    values = torch.where(values > 0, values / factor, values * factor) - deduction
    logits.view(-1)[places] = values.clamp(-LARGEST_LOGIT, LARGEST_LOGIT)


def _ban(logits: Tensor, rows: _Rows) -> None:
    width = logits.shape[1]  # a config may name any id as EOS
    places = [row * width + token for row, draw in rows for token in draw.banned if 0 <= token < width]
    logits.view(-1).index_fill_(0, upload(places, np.int64, logits.device), -torch.inf)


def _mask(logits: Tensor, rows: _Rows) -> None:
    device = logits.device
    width = logits.shape[1]
    size = ceil_div(width, 8)
    masks = [np.frombuffer((draw.allowed or b"")[:size].ljust(size, b"\0"), np.uint8) for _, draw in rows]
    shifts = torch.arange(8, dtype=torch.uint8, device=device)
    bits = (upload(masks, np.uint8, device)[:, :, None] >> shifts) & 1
    masked = upload([row for row, _ in rows], np.int64, device)
    logits[masked] = logits[masked].masked_fill_(bits.flatten(1)[:, :width] == 0, -torch.inf)
