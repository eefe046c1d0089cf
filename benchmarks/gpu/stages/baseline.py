"""transformers' batched generation, on the model and the prompts of the stage `serve-7b`.

A level is one batch, of as many prompts as the server has clients, with no HTTP and no tokenising in its time.
"""

import time
from collections.abc import Iterator

import torch
import transformers

from benchmarks.gpu.setting import Row, Setting
from benchmarks.gpu.workloads import QWEN_DEFAULTS, Level, levels, write_model


def run(setting: Setting) -> Iterator[Row]:
    folder = write_model(setting.scratch / "baseline", setting.qwen2_7b)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, padding_side="left")
    with torch.device(setting.device):
        config = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()

    def generate(level: Level) -> Row:
        chats = [list(job.messages) for job in level.jobs()[: level.clients]]
        texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
        prompts = tokenizer(texts, padding=True, return_token_type_ids=False, return_tensors="pt").to(setting.device)
        began = time.perf_counter()
        sequences = model.generate(
            **prompts,
            do_sample=False,
            repetition_penalty=QWEN_DEFAULTS["repetition_penalty"],
            max_new_tokens=level.output_tokens,
            pad_token_id=tokenizer.pad_token_id,
        ).cpu()
        seconds = time.perf_counter() - began
        output_tokens = sequences.numel() - prompts["input_ids"].numel()
        return {
            "name": level.name,
            "request_throughput": len(sequences) / seconds,
            "output_throughput": output_tokens / seconds,
            "passed": output_tokens == level.clients * level.output_tokens,
        }

    generate(Level("intent", clients=2, requests=2, output_tokens=2))  # a warm-up
    for level in levels(setting):
        yield generate(level)
