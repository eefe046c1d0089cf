"""What adapters cost: `chat` spread over several of them, on every linear layer, against the same on the base model.

Two engines take turns step by step, and the base model's has no room for adapters.

python -m benchmarks.adapters
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks.step_profile import VOCABULARY, WORKLOADS
from benchmarks.turns import Runner, in_turns
from headrace import SamplingParams
from headrace.checkpoints.locate import locate
from headrace.checkpoints.text_assets import load_text_assets
from headrace.config import EngineConfig
from headrace.engine.messages import Add, LoadAdapter, Speculation, Start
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


def requests_of(places, args):
    """No two prompts begin alike, so nothing is cached."""
    params = SamplingParams(max_tokens=args.tokens, temperature=0)
    return [
        Add(number, random.choices(VOCABULARY, k=CHAT.own), params, [], adapter=places[number % len(places)])
        for number in range(args.streams)
    ]


def runner_of(args, path, **room):
    """Guesses would pay by how much each side's answers repeat themselves."""
    config = EngineConfig(model=args.model, threads=args.threads, **room)
    tokens = load_text_assets(path).tokenizer.get_vocab_size()
    return Runner(Start(config, str(path), tokens, [], Speculation(False)), args.streams)


def measure(args, scratch):
    path = locate(args.model)
    origins = [linear.origins[0] for linear in adaptable_linears(load_model(path))]
    layers = {origin.layer: origin.shape for origin in origins}
    base = runner_of(args, path)
    adapted = runner_of(args, path, enable_lora=True, max_loras=args.adapters, max_lora_rank=args.rank)
    for place in range(args.adapters):
        write_adapter(scratch / str(place), layers, args.rank, seed=place)
        if error := adapted.engine.load_adapter(LoadAdapter(place, str(scratch / str(place)))).error:
            raise SystemExit(error)

    ratios = []
    for _ in range(args.rounds):
        base.begin(requests_of([None], args))
        adapted.begin(requests_of(range(args.adapters), args))
        in_turns([base, adapted])
        ratios.append(base.seconds / adapted.seconds)
    return {"each_round": ratios, "ratio": statistics.median(ratios), "target": TARGET}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--streams", type=int, default=CHAT.concurrency)
    parser.add_argument("--tokens", type=int, default=CHAT.output)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int)
    with tempfile.TemporaryDirectory() as scratch:
        result = measure(parser.parse_args(), Path(scratch))
    print(json.dumps(result, indent=2))
    sys.exit(result["ratio"] < TARGET)
