"""What a request does to its logits before a token is chosen: bias, penalties, bans and a grammar's mask."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from headrace.backends.interface import Draw
from headrace.backends.torch.device import upload

LARGEST_LOGIT = 1e30

_Rows = list[tuple[int, Draw]]


def adjust(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Leaves `logits` as they are. A token that cannot be chosen gets minus infinity."""
    choices = [(row, draw) for row, draw in enumerate(draws) if draw.given is None]
    steps = [
        (_bias, [(row, draw) for row, draw in choices if draw.params.logit_bias]),
        (_penalize, [(row, draw) for row, draw in choices if draw.reads_history]),
        (_ban, [(row, draw) for row, draw in choices if draw.banned]),
        (_mask, [(row, draw) for row, draw in choices if draw.allowed is not None]),
    ]
    if any(rows for _, rows in steps):
        logits = logits.clone(memory_format=torch.contiguous_format)
    for step, rows in steps:
        if rows:
            step(logits, rows)
    return logits


def _bias(logits: Tensor, rows: _Rows) -> None:
    width = logits.shape[1]
    biases = {row * width + token: bias for row, draw in rows for token, bias in (draw.params.logit_bias or {}).items()}
    places = upload(list(biases), np.int64, logits.device)
    logits.view(-1)[places] += upload(list(biases.values()), np.float32, logits.device)


def _penalize(logits: Tensor, rows: _Rows) -> None:
    seen, factors, deductions = [], [], []
    for row, draw in rows:
        params = draw.params
        tokens, which = np.unique(np.array(draw.history[: draw.position], np.int64), return_inverse=True)
        counts = np.bincount(which[draw.prompt_length :], minlength=len(tokens))  # in the output alone
        seen.append(row * logits.shape[1] + tokens)
        factors.append(np.full(len(tokens), params.repetition_penalty))
        deductions.append(params.frequency_penalty * counts + params.presence_penalty * (counts > 0))
    places = upload(np.concatenate(seen), np.int64, logits.device)
    factor, deduction = upload([np.concatenate(factors), np.concatenate(deductions)], np.float32, logits.device)
    values = logits.view(-1)[places]
    values = torch.where(values > 0, values / factor, values * factor) - deduction
    logits.view(-1)[places] = values.clamp(-LARGEST_LOGIT, LARGEST_LOGIT)


def _ban(logits: Tensor, rows: _Rows) -> None:
    width = logits.shape[1]  # a config may name any id as EOS
    places = [row * width + token for row, draw in rows for token in draw.banned if token < width]
    logits.view(-1).index_fill_(0, upload(places, np.int64, logits.device), -torch.inf)


def _mask(logits: Tensor, rows: _Rows) -> None:
    device, width = logits.device, logits.shape[1]
    size = -(-width // 8)
    masks = [np.frombuffer((draw.allowed or b"")[:size].ljust(size, b"\0"), np.uint8) for _, draw in rows]
    bits = upload(masks, np.uint8, device)[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=device) & 1
    masked = upload([row for row, _ in rows], np.int64, device)
    logits[masked] = logits[masked].masked_fill_(bits.flatten(1)[:, :width] == 0, -torch.inf)
