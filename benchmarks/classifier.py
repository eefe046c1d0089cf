"""The classifier on BANKING77: accuracy, calibration, off-topic messages, time, memory and requests/s.

Run `python -m benchmarks.classifier FOLDER [PART ...]`. The folder holds banking77-train.csv and banking77-test.csv
(Casanueva et al., PolyAI, 2020; CC BY 4.0), with the columns text and category. No head comes from an earlier run.
"""

import argparse
import asyncio
import csv
import itertools
import json
import os
import random
import statistics
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import aiohttp
import psutil
from huggingface_hub import constants

from headrace import Classifier
from tests.support.servers.server import HEADRACE, REAL_MODEL, serve_command

CLIENTS = 50
ROUNDS = 3
SEEDS = (0, 1, 2)
# A model wrote these.
NOT_ABOUT_BANKING = [
    *("hello", "thanks, bye", "asdfgh", "tell me a joke", "play some jazz", "set an alarm for 7"),
    *("What's the weather like today?", "Book a table for two tonight", "How do I cook rice?", "How tall is Everest?"),
    *("Who won the game last night?", "My laptop won't turn on", "Where is my pizza?", "I love my dog"),
    *("Can I change my flight?", "My internet is slow", "I need a doctor's appointment", "What time do you close?"),
    *("Translate cat into French", "How do I wash a wool jumper?"),
]


class Banking:
    def __init__(self, args, scratch):
        self.args = args
        self.scratch = scratch
        self.train_file = args.folder / "banking77-train.csv"
        self.train = read(self.train_file)
        self.test = read(args.folder / "banking77-test.csv")
        self.labels = sorted({label for _, label in self.train})

    def few(self, count, seed):
        draws = random.Random(seed)
        by_label = {label: [row for row in self.train if row[1] == label] for label in self.labels}
        return [row for rows in by_label.values() for row in draws.sample(rows, count)]

    def classifier(self, examples=None, **options):
        return Classifier(examples, encoder=self.args.encoder, threads=self.args.threads, **options)

    def flags(self):
        given = {"--encoder": self.args.encoder, "--threads": self.args.threads}
        return [str(word) for flag, value in given.items() if value for word in (flag, value)]


def read(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [(row["text"], row["category"]) for row in csv.DictReader(file)]


def accuracy(data):
    """On the whole test split."""
    runs = {"labels alone": {"labels": data.labels}, "1 a label, seed 0": {"examples": data.few(1, 0)}}
    runs |= {f"10 a label, seed {seed}": {"examples": data.few(10, seed)} for seed in SEEDS}
    runs["all examples"] = {"examples": data.train}
    for name, options in runs.items():
        with data.classifier(**options) as classifier:
            found = classifier.evaluate(*zip(*data.test, strict=True))
        cut = found.cut_for(0.95)
        print(f"{name}: accuracy {found.accuracy:.2%}, macro F1 {found.macro_f1:.2%}, ", end="")
        print(f"calibration error {found.calibration_error:.3f}, {cut.answered if cut else 0:.0%} at 95% precision")


def off_topic(data):
    """The share that falls below the cut which loses 5% of real messages. Whole labels are held out."""
    for kept_count, shots in ((10, 10), (10, None), (58, 10), (58, None)):
        kept = set(random.Random(0).sample(data.labels, kept_count))
        examples = [row for row in (data.few(shots, 0) if shots else data.train) if row[1] in kept]
        real = [text for text, label in data.test if label in kept]
        held_out = [text for text, label in data.test if label not in kept]
        with data.classifier(examples) as classifier:
            groups = [classifier.classify(texts, use_tqdm=False) for texts in (real, held_out, NOT_ABOUT_BANKING)]
        cut = statistics.quantiles([each.confidence for each in groups[0]], n=20)[0]
        near, far = (statistics.mean(each.confidence < cut for each in group) for group in groups[1:])
        print(
            f"{kept_count} labels, {shots or 'all'} examples of each: the cut is {cut:.2f}, and below it are ", end=""
        )
        print(f"{near:.0%} of the other labels' messages and {far:.0%} of those not about banking")


def scale(data):
    """The command on all examples: seconds to fit them and to start again, and memory by the number of messages."""
    command = [*HEADRACE, "classify", "--examples", data.train_file, *data.flags()]
    own_cache = os.environ | {"XDG_CACHE_HOME": str(data.scratch / "scale")}
    for name in ("embed, fit, calibrate and report", "again, from the cache"):
        seconds, megabytes = watch(command, own_cache)
        print(f"{name}: {seconds:.1f} s, at most {megabytes} MB")
    for count in (data.args.messages // 10, data.args.messages):
        messages = data.scratch / "messages.csv"
        with messages.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("text", "category"), *itertools.islice(itertools.cycle(data.test), count)])
        seconds, megabytes = watch([*command, messages], own_cache)
        print(f"{count:,} messages: {seconds:.1f} s, at most {megabytes} MB")


def watch(command, environment):
    """Seconds, and the peak of all its processes' resident memory."""
    began = time.perf_counter()
    peak = 0
    process = psutil.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
        time.sleep(0.1)
    assert process.returncode == 0, command
    return time.perf_counter() - began, round(peak / 1e6)


def serving(data):
    """/classify on all examples, in turns with the `intent` race on SmolLM2-135M. Both have 50 clients."""
    texts = [text for text, _ in random.Random(0).sample(data.test, min(data.args.requests, len(data.test)))]
    with (
        serve_command("--classifier", f"bank={data.train_file}", *data.flags()) as classifier,
        serve_command(REAL_MODEL) as chat,
    ):
        ratios = []
        for _ in range(ROUNDS):
            ours = asyncio.run(classify_rate(classifier.url, texts))
            theirs = intent_rate(chat.url, len(texts) // 10, data.scratch)
            ratios.append(ours / theirs)
            print(f"/classify: {ours:.0f} requests/s; intent: {theirs:.1f} requests/s")
    print(f"median ratio: {statistics.median(ratios):.1f}")


async def classify_rate(url, texts):
    waiting = iter(texts)

    async def client(http):
        for text in waiting:
            async with http.post("/classify", json={"model": "bank", "input": text}) as reply:
                assert (await reply.json())["data"][0]["label"]

    async with aiohttp.ClientSession(url) as http:
        began = time.perf_counter()
        await asyncio.gather(*(client(http) for _ in range(CLIENTS)))
    return len(texts) / (time.perf_counter() - began)


def intent_rate(url, requests, scratch):
    result = scratch / "intent.json"
    flags = ["--base-url", url, "--max-concurrency", CLIENTS, "--num-prompts", requests, "--result-filename", result]
    subprocess.run([*HEADRACE, "bench", "--overwrite", *map(str, flags)], check=True, capture_output=True)
    return json.loads(result.read_text())["request_throughput"]


def main():
    parts = {part.__name__: part for part in (accuracy, off_topic, scale, serving)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)} (default: all)")
    parser.add_argument("--encoder")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--messages", type=int, default=100_000, help="for scale")
    parser.add_argument("--requests", type=int, default=3000, help="for serving")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"HF_HOME": constants.HF_HOME, "XDG_CACHE_HOME": scratch}
        data = Banking(args, Path(scratch))
        for name in args.parts or parts:
            print(f"{name}: {parts[name].__doc__}")
            parts[name](data)


if __name__ == "__main__":
    main()
