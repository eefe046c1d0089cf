"""Writes a small Qwen3.5 with random weights and SmolLM2's tokenizer as a Q8_0 file, to race llama.cpp on.

python -m benchmarks.random_hybrid FILE.gguf
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import torch

from headrace.checkpoints.locate import locate
from tests.support.models import llama_cpp
from tests.support.models.families import family_model, layers, rope
from tests.support.servers.server import REAL_MODEL

SHAPES = {
    **layers(*(["linear_attention"] * 3 + ["full_attention"]) * 6),
    **rope(partial_rotary_factor=0.25, mrope_section=[11, 11, 10], mrope_interleaved=True),
    "vocab_size": 49152,
    "tie_word_embeddings": True,
    "max_position_embeddings": 262144,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        family_model("qwen3_5", **SHAPES).to(torch.bfloat16).save_pretrained(folder)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(locate(REAL_MODEL) / name, folder)
        llama_cpp.convert(folder, args.file, "Q8_0", own_vocabulary=True, no_mtp=True)


if __name__ == "__main__":
    main()
