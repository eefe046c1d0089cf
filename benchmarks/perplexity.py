"""Perplexity of headrace and of llama.cpp on the same GGUF files and text.

    python benchmarks/perplexity.py --llama-perplexity PATH --text wikitext2-valid.txt MODEL.gguf ...

The method is llama-perplexity's: cut the text's tokens into chunks, and score the second half of each. Exits with 1
if headrace is more than 1% above llama.cpp on any file.
"""

import argparse
import math
import re
import statistics
import subprocess
import sys
from pathlib import Path

from headrace import LLM, SamplingParams

CHUNK_TOKENS = 512
LIMIT = 1.01


def headrace_perplexity(model: Path, text: Path, chunks: int) -> float:
    llm = LLM(model, max_model_len=CHUNK_TOKENS + 1)
    try:
        tokenizer = llm.get_tokenizer()
        bos, tokens = tokenizer.encode("").ids, tokenizer.encode(text.read_text(encoding="utf-8")).ids
        if len(tokens) < chunks * CHUNK_TOKENS:
            raise SystemExit(f"{text} has only {len(tokens) // CHUNK_TOKENS} chunks")
        starts = range(0, chunks * CHUNK_TOKENS, CHUNK_TOKENS)
        prompts = [{"prompt_token_ids": bos + tokens[start + len(bos) : start + CHUNK_TOKENS]} for start in starts]
        outputs = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    finally:
        llm.shutdown()
    logprobs = [
        output.prompt_logprobs[position][output.prompt_token_ids[position]].logprob
        for output in outputs
        for position in range(CHUNK_TOKENS // 2 + 1, CHUNK_TOKENS)
    ]
    return math.exp(-statistics.fmean(logprobs))


def llama_cpp_perplexity(program: Path, model: Path, text: Path, chunks: int) -> float:
    command = [program, "--model", model, "--file", text, "--ctx-size", str(CHUNK_TOKENS), "--chunks", str(chunks)]
    log = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace").stdout
    result = re.search(r"Final estimate: PPL = ([\d.]+)", log)
    if result is None:
        raise SystemExit(f"{program} gave no result:\n{log[-2000:]}")
    return float(result[1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+", help="GGUF files")
    parser.add_argument("--llama-perplexity", type=Path, required=True, help="llama.cpp's program")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--chunks", type=int, default=16, help=f"how many runs of {CHUNK_TOKENS} tokens to score")
    args = parser.parse_args()

    print("| File | headrace | llama.cpp | Difference |\n| --- | --- | --- | --- |")
    ratios = []
    for model in args.models:
        ours = headrace_perplexity(model, args.text, args.chunks)
        theirs = llama_cpp_perplexity(args.llama_perplexity, model, args.text, args.chunks)
        ratios.append(ours / theirs)
        print(f"| {model.stem} | {ours:.3f} | {theirs:.3f} | {ours / theirs - 1:+.2%} |", flush=True)
    return 0 if all(ratio <= LIMIT for ratio in ratios) else 1


if __name__ == "__main__":
    sys.exit(main())
