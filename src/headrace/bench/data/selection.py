"""From a file's rows to the jobs of a run."""

import logging
import random
from collections import Counter
from collections.abc import Sequence
from itertools import cycle, islice

from headrace.bench.data.layouts import Row
from headrace.bench.data.tokens import CountTokens
from headrace.bench.job import BenchError, Job

logger = logging.getLogger(__name__)

DEFAULT_OUTPUT_TOKENS = 256

# vLLM's limits for ShareGPT, so that figures compare.
_SHORTEST = 4
_LONGEST_PROMPT = 1024
_LONGEST_TOTAL = 2048


def select(
    rows: Sequence[Row],
    count: int,
    seed: int | None,
    count_tokens: CountTokens,
    output_tokens: int | None,
    oversample: bool,
) -> list[Job]:
    """Takes rows until there are enough, and says what it drops and repeats. Without a seed they keep their order."""
    candidates = [row for row in rows if row.answers != []]  # before shuffling, so that a seed picks vLLM's rows
    dropped = +Counter({"fewer than two turns": len(rows) - len(candidates)})
    if seed is not None:
        random.Random(seed).shuffle(candidates)
    jobs: list[Job] = []
    for row in candidates:
        job = Job(row.messages, output_tokens or _own_length(row, count_tokens), row.tools)
        fault = _fault(row, job, count_tokens, fixed_length=bool(output_tokens))
        if fault:
            dropped[fault] += 1
            continue
        jobs.append(job)
        if len(jobs) == count:
            break

    reasons = ", ".join(f"{number} with {fault}" for fault, number in dropped.most_common())
    if not jobs:
        raise BenchError(f"the file has no usable prompt: {reasons or 'it is empty'}")
    if dropped:
        logger.warning("Dropped %d of the %d rows read: %s.", dropped.total(), dropped.total() + len(jobs), reasons)
    if len(jobs) < count and oversample:
        logger.warning(
            "Only %d prompts are usable. Repeating them to make %d flatters a prefix cache; --no-oversample does not.",
            len(jobs),
            count,
        )
        return list(islice(cycle(jobs), count))
    return jobs


def _own_length(row: Row, count_tokens: CountTokens) -> int:
    if row.answers:
        return count_tokens(row.answers[0])
    return row.max_tokens or DEFAULT_OUTPUT_TOKENS


def _fault(row: Row, job: Job, count_tokens: CountTokens, fixed_length: bool) -> str | None:
    if not (row.messages and job.text.strip()):
        return "no prompt"
    if not row.answers:
        return None
    prompt = count_tokens(job.text)
    faults = {
        f"a prompt under {_SHORTEST} tokens": prompt < _SHORTEST,
        f"a prompt over {_LONGEST_PROMPT} tokens": prompt > _LONGEST_PROMPT,
        f"an answer under {_SHORTEST} tokens": job.max_tokens < _SHORTEST and not fixed_length,
        f"over {_LONGEST_TOTAL} tokens in all": prompt + job.max_tokens > _LONGEST_TOTAL,
    }
    return next((fault for fault, found in faults.items() if found), None)
