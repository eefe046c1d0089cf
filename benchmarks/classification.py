"""Intent recognition on BANKING77: /v1/decisions against free generation, with the same prompt.

Start `headrace serve MODEL`, then run `python benchmarks/classification.py banking77-test.csv`. The file is the test
split of BANKING77 (Casanueva et al., PolyAI, 2020; CC BY 4.0), with the columns text and category.
"""

import argparse
import asyncio
import csv
import math
import random
import secrets
import time
from pathlib import Path

from openai import AsyncOpenAI

from headrace.classify.question import Question

INSTRUCTIONS = "Classify the intent of the bank customer's message."
MAX_TOKENS = 16  # more than the longest label takes


async def decide(client, labels, text, salt):
    question = {"type": "choice", "instructions": INSTRUCTIONS, "choices": [{"value": label} for label in labels]}
    reply = await client.decisions.create(model="", input=text, questions=[question], extra_body={"cache_salt": salt})
    (answer,) = reply.answers
    assert math.isclose(sum(each.probability for each in answer.probabilities), 1)
    return answer.choice, reply.usage.output_tokens


async def generate(client, labels, text, salt):
    """A reply counts as the longest label that it holds, whatever its case and whatever else it says."""
    system = Question(INSTRUCTIONS, dict.fromkeys(labels)).system_prompt
    messages = [{"role": "system", "content": system}, {"role": "user", "content": text}]
    reply = await client.chat.completions.create(
        model="", messages=messages, temperature=0, max_tokens=MAX_TOKENS, extra_body={"cache_salt": salt}
    )
    said = reply.choices[0].message.content.lower().replace(" ", "_")
    held = [label for label in labels if label.lower() in said]
    return max(held, key=len, default=None), reply.usage.completion_tokens


async def measure(method, client, labels, rows, concurrency):
    salt = secrets.token_hex(8)  # nothing that an earlier run computed is reused
    await method(client, labels, "Hello", salt)  # computes the shared prompt
    slots = asyncio.Semaphore(concurrency)

    async def one(row):
        async with slots:
            return await method(client, labels, row["text"], salt)

    began = time.perf_counter()
    results = await asyncio.gather(*map(one, rows))
    rate = len(rows) / (time.perf_counter() - began)
    answers, draws = zip(*results, strict=True)
    valid = sum(answer in labels for answer in answers) / len(rows)
    right = sum(answer == row["category"] for answer, row in zip(answers, rows, strict=True)) / len(rows)
    print(f"{method.__name__}: {valid:.1%} valid, {right:.1%} right, {rate:.2f} requests/s, ", end="")
    print(f"{sum(draws) / len(rows):.1f} output tokens each")


async def main():
    methods = {"decide": decide, "generate": generate}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path, help="with the columns text and category")
    parser.add_argument("--base-url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--methods", nargs="+", choices=methods, default=list(methods))
    parser.add_argument("--rows", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--concurrency", type=int, default=32)
    args = parser.parse_args()
    with args.csv.open(encoding="utf-8-sig", newline="") as file:
        everything = list(csv.DictReader(file))
    labels = sorted({row["category"] for row in everything})
    rows = random.Random(args.seed).sample(everything, args.rows)
    async with AsyncOpenAI(base_url=args.base_url, api_key="none", max_retries=0) as client:
        for name in args.methods:
            await measure(methods[name], client, labels, rows, args.concurrency)


if __name__ == "__main__":
    asyncio.run(main())
