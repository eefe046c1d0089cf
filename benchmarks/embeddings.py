"""`LLM.embed` against ONNX Runtime's int8, in turns, with all-MiniLM-L6-v2 on the texts of a CSV file.

Run `python -m benchmarks.embeddings banking77-test.csv`, with onnxruntime installed. The file is the test split of
BANKING77 (Casanueva et al., PolyAI, 2020; CC BY 4.0). Both sides go from texts to lists of unit vectors. ONNX Runtime
gets batches sorted by length, and the best of its settings on a sample.
"""

import argparse
import csv
import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

from headrace import LLM
from headrace.backends.cpu.resources import usable_cores

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ONNX_MODEL = "Xenova/all-MiniLM-L6-v2"
BATCH_SIZES = (8, 16, 32, 64)
SAMPLE = 512


def onnx_session(name, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would spin through our turn
    return onnxruntime.InferenceSession(hf_hub_download(ONNX_MODEL, name), options, ["CPUExecutionProvider"])


def onnx_embed(session, tokenizer, batch_size, callers, texts):
    """`callers` threads run batches side by side."""
    rows = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
    order = sorted(range(len(texts)), key=lambda index: len(rows[index]))

    def run(indices):
        ids = np.zeros((len(indices), len(rows[indices[-1]])), np.int64)
        for row, index in enumerate(indices):
            ids[row, : len(rows[index])] = rows[index]
        mask = (ids != 0).astype(np.int64)
        (states,) = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})
        sums = np.einsum("bth,bt->bh", states, mask.astype(np.float32))
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    batches = [order[first : first + batch_size] for first in range(0, len(order), batch_size)]
    with ThreadPoolExecutor(callers) as threads:
        vectors = np.concatenate(list(threads.map(run, batches)))
    return vectors[np.argsort(order)].tolist()


def rate(embed, texts):
    began = time.perf_counter()
    embed(texts)
    return len(texts) / (time.perf_counter() - began)


def best_onnx(tokenizer, threads, sample):
    """All threads in each batch, or one for each."""
    candidates = {}
    for inner, batch_size in itertools.product({1, threads}, BATCH_SIZES):
        embed = partial(
            onnx_embed, onnx_session("onnx/model_quantized.onnx", inner), tokenizer, batch_size, threads // inner
        )
        embed(sample[:batch_size])
        candidates[f"batches of {batch_size}, {threads // inner} at a time"] = embed
    name = max(candidates, key=lambda name: rate(candidates[name], sample))
    return name, candidates[name]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--rows", type=int)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--threads", type=int, default=usable_cores())
    args = parser.parse_args()
    with args.file.open(newline="", encoding="utf-8") as file:
        texts = [row["text"] for row in itertools.islice(csv.DictReader(file), args.rows)]
    sample = texts[:: max(1, len(texts) // SAMPLE)]

    llm = LLM(MODEL, threads=args.threads)
    tokenizer = llm.get_tokenizer()
    settings, onnx = best_onnx(tokenizer, args.threads, sample)
    sides = {
        "headrace": lambda some: [output.outputs.embedding for output in llm.embed(some, use_tqdm=False)],
        f"ONNX Runtime ({settings})": onnx,
    }
    exact = np.array(onnx_embed(onnx_session("onnx/model.onnx", args.threads), tokenizer, 32, 1, sample))
    cosines = {name: (np.array(embed(sample)) * exact).sum(axis=1) for name, embed in sides.items()}
    turns = [[rate(embed, texts) for embed in sides.values()] for _ in range(args.turns)]
    for name, rates in zip(sides, zip(*turns, strict=True), strict=True):
        speed = f"{statistics.median(rates):.0f} texts/s ({min(rates):.0f} to {max(rates):.0f})"
        print(f"{name}: {speed}; cosine to float32: mean {cosines[name].mean():.4f}, least {cosines[name].min():.4f}")
    print(f"ratio: {statistics.median(ours / theirs for ours, theirs in turns):.2f}")


if __name__ == "__main__":
    main()
