"""Whether a greedy answer is the same alone, alone again, and among other streams.

Sums are taken in an order that depends on the batch, so a crowd may change the last bits, and a near tie with them.
The stage reports that, and fails only if the difference is more than rounding.
"""

from collections.abc import Iterator

from benchmarks.gpu.setting import GPTQ_INT4, Row, Setting
from benchmarks.gpu.step_shapes import GREEDY, StepShape, dummy_backend, fill_cache
from headrace.backends.interface import NO_TOKEN, Chunk, Draw, Drawn
from headrace.backends.torch.backend import TorchBackend
from tests.support.backends.dummy_models import dummy_model

TOLERANCE = 0.05  # on a log probability


def run(setting: Setting) -> Iterator[Row]:
    backend = dummy_backend(setting, dummy_model(setting.qwen2_7b | GPTQ_INT4))
    shape = setting.choose(StepShape(64, 256, 40, 64), StepShape(3, 32, 4, 4))
    chunks = shape.chunks(backend.info.vocabulary_size)
    fill_cache(backend, shape, chunks)
    alone = _first_answer(backend, chunks[:1])
    for name, company, tolerance in (("alone again", chunks[:1], 0.0), ("in a crowd", chunks, TOLERANCE)):
        answer = _first_answer(backend, company)
        differences = []
        for ours, theirs in zip(alone, answer, strict=True):
            differences.append(abs(ours.logprobs.logprob - theirs.logprobs.logprob))
            if ours.token != theirs.token:  # what follows cannot be compared
                break
        yield {
            "name": name,
            "same_bits": answer == alone,
            "same_tokens": [drawn.token for drawn in answer] == [drawn.token for drawn in alone],
            "tokens_compared": len(differences),
            "largest_logprob_difference": max(differences),
            "passed": max(differences) <= tolerance,
        }


def _first_answer(backend: TorchBackend, chunks: list[Chunk]) -> list[Drawn]:
    """Streams from the first token of each chunk, for as many steps as it has tokens. Returns the first one's."""
    sequences = [chunk.draws[0].history[: chunk.start + 1] for chunk in chunks]
    answer = []
    for _ in chunks[0].tokens:
        streams = [
            Chunk(tokens[-1:], len(tokens) - 1, chunk.pages, [Draw(GREEDY, 0, tokens, len(tokens), 0, logprobs=0)])
            for tokens, chunk in zip(sequences, chunks, strict=True)
        ]
        drawn = backend.step([], streams)
        for tokens, each in zip(sequences, drawn, strict=True):
            if each.token == NO_TOKEN:
                raise RuntimeError("the logits are not finite")
            tokens.append(each.token)
        answer.append(drawn[0])
    return answer
