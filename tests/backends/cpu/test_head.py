"""A crowd of greedy draws skips the rows of logits, and must get the tokens that each would get alone."""

import pytest

from headrace.backends.cpu.head import LOGIT_ROWS
from headrace.backends.interface import Chunk, Draw
from headrace.models.blocks import Block
from headrace.sampling import SamplingParams
from tests.support.backends.parts import VOCABULARY, Parts, backend_of

GREEDY = SamplingParams(temperature=0)


@pytest.mark.parametrize("cap", [None, 0.01], ids=["no cap", "a cap that makes ties"])
def test_a_greedy_crowd_draws_what_each_draws_alone(cap):
    parts = Parts()
    backend = backend_of(parts.model(Block(parts.rms(), parts.mlp()), logit_cap=cap))
    chunks = [Chunk([token], 0, [], [Draw(GREEDY, 0, [token], 1, 1)]) for token in range(VOCABULARY)]
    alone = [backend.step([], [chunk])[0] for chunk in chunks]
    assert len(chunks) > LOGIT_ROWS and len(set(alone)) > 1
    assert backend.step([], chunks) == alone
