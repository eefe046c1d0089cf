"""The traffic that the server and its baseline get, and a model's folder with no weights to serve it from."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from benchmarks.gpu.setting import Setting
from headrace.bench.data.shapes import chat_jobs, intent_jobs
from headrace.bench.job import Job

SPACE = "Ġ"  # as a byte-level vocabulary spells it
END = "<|im_end|>"
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", END]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QWEN_DEFAULTS = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}


class Level(NamedTuple):
    workload: str
    clients: int
    requests: int
    output_tokens: int

    @property
    def name(self) -> str:
        return f"{self.workload}, {self.clients} at a time"

    def jobs(self) -> list[Job]:
        make = intent_jobs if self.workload == "intent" else chat_jobs
        return make(self.requests, 0)


def levels(setting: Setting) -> list[Level]:
    real = [
        Level("intent", clients=5, requests=50, output_tokens=6),
        Level("intent", clients=50, requests=200, output_tokens=6),
        Level("chat", clients=1, requests=1, output_tokens=239),
        Level("chat", clients=64, requests=64, output_tokens=239),
    ]
    return setting.choose(real, [Level("intent", 2, 2, 2), Level("chat", 2, 2, 2)])


def write_model(folder: Path, shape: dict[str, Any]) -> Path:
    folder.mkdir()
    settings = {
        "config.json": shape,
        "generation_config.json": QWEN_DEFAULTS,
        "tokenizer_config.json": {"chat_template": CHAT_TEMPLATE, "eos_token": END, "pad_token": SPECIAL_TOKENS[0]},
        "tokenizer.json": _tokenizer(shape["vocab_size"]),
    }
    for name, content in settings.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def _tokenizer(size: int) -> dict[str, Any]:
    """Like a real one, it has a token for each word of the prompts. Made-up words fill the rest of the vocabulary."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    texts = [message["content"] for job in intent_jobs(100, 0) + chat_jobs(10, 0) for message in job.messages]
    tokenizer.train_from_iterator([*texts, "system\nuser\nassistant\n"], trainer)
    content = json.loads(tokenizer.to_str())
    vocabulary = content["model"]["vocab"]
    vocabulary |= {f"{SPACE}w{token}": token for token in range(len(vocabulary), size)}
    return content
