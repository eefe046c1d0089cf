"""What adapters cost: `chat` spread over several of them, on every linear layer, against the same on the base model.

python -m benchmarks.adapters
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from safetensors.numpy import save_file

from benchmarks.step_profile import VOCABULARY, WORKLOADS
from headrace import LLM, LoRARequest, SamplingParams
from headrace.checkpoints.locate import locate
from headrace.models.adapters.adapter import adaptable_linears
from headrace.models.load import load_model

TARGET = 0.8
CHAT = WORKLOADS["chat"]


def write_adapter(folder, layers, rank, seed):
    """As PEFT would. `layers` gives each one's shape by its name."""
    chance = np.random.default_rng(seed)
    tensors = {}
    for layer, (outputs, inputs) in layers.items():
        for half, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
            tensors[f"base_model.model.{layer}.lora_{half}.weight"] = 0.02 * chance.standard_normal(shape, np.float32)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    return LoRARequest(folder.name, seed + 1, folder)


def tokens_per_second(llm, adapters, args, clock):
    """No two prompts begin alike, so nothing is cached."""
    prompts = [{"prompt_token_ids": random.choices(VOCABULARY, k=CHAT.own)} for _ in range(args.streams)]
    requests = [adapters[number % len(adapters)] for number in range(args.streams)]
    params = SamplingParams(max_tokens=args.tokens, ignore_eos=True, temperature=0)
    began = clock()
    outputs = llm.generate(prompts, params, lora_request=requests, use_tqdm=False)
    return sum(len(output.outputs[0].token_ids) for output in outputs) / (clock() - began)


def engines_cpu_time():
    return sum(child.cpu_times().user + child.cpu_times().system for child in psutil.Process().children())


def measure(args, scratch):
    origins = [linear.origins[0] for linear in adaptable_linears(load_model(locate(args.model)))]
    layers = {origin.layer: origin.shape for origin in origins}
    adapters = [write_adapter(scratch / str(seed), layers, args.rank, seed) for seed in range(args.adapters)]
    clock = engines_cpu_time if args.cpu_time else time.perf_counter
    room = {"enable_lora": True, "max_loras": args.adapters, "max_lora_rank": args.rank}
    # Guesses would pay by how much each side's answers repeat themselves.
    llm = LLM(args.model, threads=args.threads, speculation=False, **room)
    llm.generate(["Hello"] * len(adapters), SamplingParams(max_tokens=2), lora_request=adapters, use_tqdm=False)
    speeds = {"base": [], "adapters": []}
    for _ in range(args.rounds):
        speeds["base"].append(tokens_per_second(llm, [None], args, clock))
        speeds["adapters"].append(tokens_per_second(llm, adapters, args, clock))
    llm.shutdown()
    ratio = statistics.median(speeds["adapters"]) / statistics.median(speeds["base"])
    return {"tokens_per_second": speeds, "ratio": ratio, "target": TARGET}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--streams", type=int, default=CHAT.concurrency)
    parser.add_argument("--tokens", type=int, default=CHAT.output)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--cpu-time", action="store_true", help="count the engine's CPU time: for one thread")
    with tempfile.TemporaryDirectory() as scratch:
        result = measure(parser.parse_args(), Path(scratch))
    print(json.dumps(result, indent=2))
    sys.exit(result["ratio"] < TARGET)
