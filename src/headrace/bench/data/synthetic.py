"""Prompts of a chosen length, made of words so common that nearly any tokenizer has a token for each."""

import random

from headrace.bench.job import Job

_WORDS = """
air answer area back bank bed bird black blue board boat body book box boy bridge call car care case change child city
class cold color country course cut dark day deep dog door dream drive early earth east end eye face fact fall family
farm field fire fish floor food foot form friend front game garden girl glass gold good great green ground group hand
hard head heart heat high hill home horse hour house idea iron island job key kind king land large late law letter
life light line list long low machine man map market mind money month moon morning mother music name night north note
number ocean office old open order page paper part people picture place plan plant point power question rain red river
road rock room round school sea ship short side sign small snow song sound south space star state stone story street
summer sun table team thing time town train tree voice wall war water way week west wheel white wind window winter
wood word work world year young
""".split()  # noqa: SIM905


def words(draws: random.Random, count: int) -> str:
    return " ".join(draws.choices(_WORDS, k=count))


def random_jobs(count: int, seed: int, input_len: int, output_len: int, prefix_len: int, ratio: float) -> list[Job]:
    """Lengths are uniform within `ratio` of those given. The same further `prefix_len` tokens begin each prompt."""
    draws = random.Random(seed)
    prefix = words(draws, prefix_len)

    def about(length: int) -> int:
        return max(1, round(length * draws.uniform(1 - ratio, 1 + ratio)))

    return [Job.of(f"{prefix} {words(draws, about(input_len))}".lstrip(), about(output_len)) for _ in range(count)]


def prefix_repetition_jobs(
    count: int, seed: int, prefix_len: int, suffix_len: int, num_prefixes: int, output_len: int
) -> list[Job]:
    draws = random.Random(seed)
    prefixes = [words(draws, prefix_len) for _ in range(num_prefixes)]
    jobs = [
        Job.of(f"{prefixes[i % num_prefixes]} {words(draws, suffix_len)}".strip(), output_len) for i in range(count)
    ]
    draws.shuffle(jobs)
    return jobs
