"""Small GGUF files, written and quantised by the gguf library."""

import json
import subprocess
import sys

import gguf
import numpy as np
import torch

from headrace.checkpoints.locate import locate
from tests.support.models.quantized_models import random_blocks
from tests.support.models.tiny_models import CHAT_TEMPLATE, SPECIAL_TOKENS, tiny_tokenizer
from tests.support.servers.peers import llama_cpp_source, llama_quantize_program, made_once

_NOT_MADE_BY_THE_LIBRARY = ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "NVFP4")


def write_gguf(path, model, kind="F32", *, metadata=None, **writer_options):
    """Writes the transformers `model` with matrices of type `kind`, and rounds `model` to the weights written.

    `metadata` adds or replaces keys. Returns `path`.
    """
    config = model.config
    architecture = config.model_type.replace("mistral", "llama")
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    for key, value in (_settings(config, architecture) | _vocabulary() | (metadata or {})).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    random = np.random.default_rng(0)
    for name, parameter in model.named_parameters():
        stored_type = gguf.GGMLQuantizationType[kind if parameter.ndim == 2 else "F32"]
        stored = _quantize(parameter.numpy(), stored_type, random)
        parameter.copy_(torch.tensor(gguf.dequantize(stored, stored_type)))
        if architecture in ("llama", "granite") and ("q_proj" in name or "k_proj" in name):
            halves = stored.reshape(-1, 2, config.head_dim // 2, *stored.shape[1:])
            stored = halves.swapaxes(1, 2).reshape(stored.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), stored, raw_dtype=stored_type)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def convert_with_llama_cpp(folder, path, *options):
    converter = llama_cpp_source() / "convert_hf_to_gguf.py"
    subprocess.run([sys.executable, converter, folder, f"--outfile={path}", *options], check=True)


def smollm2_gguf(kind):
    """SmolLM2-135M-Instruct, converted and quantised by llama.cpp."""

    def make(folder):
        folder.mkdir()
        if kind == "bf16":
            convert_with_llama_cpp(locate(name), folder / "model.gguf", "--outtype=bf16")
        else:
            subprocess.run([llama_quantize_program(), smollm2_gguf("bf16"), folder / "model.gguf", kind], check=True)

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return made_once(f"smollm2-{kind}", name, make) / "model.gguf"


def _quantize(values, kind, random):
    if kind.name in _NOT_MADE_BY_THE_LIBRARY:
        return random_blocks(kind, values.shape, random)
    return gguf.quantize(values, kind)


def _settings(config, architecture):
    keys = gguf.Keys
    settings = {
        keys.LLM.BLOCK_COUNT: config.num_hidden_layers,
        keys.LLM.CONTEXT_LENGTH: config.max_position_embeddings,
        keys.LLM.EMBEDDING_LENGTH: config.hidden_size,
        keys.LLM.FEED_FORWARD_LENGTH: config.intermediate_size,
        keys.Attention.HEAD_COUNT: config.num_attention_heads,
        keys.Attention.HEAD_COUNT_KV: config.num_key_value_heads,
        keys.Attention.KEY_LENGTH: config.head_dim,
        keys.Attention.LAYERNORM_RMS_EPS: config.rms_norm_eps,
        keys.Rope.FREQ_BASE: float(config.rope_parameters["rope_theta"]),
    }
    if architecture == "granite":
        settings[keys.Attention.SCALE] = config.attention_multiplier
        settings[keys.LLM.EMBEDDING_SCALE] = config.embedding_multiplier
        settings[keys.LLM.LOGIT_SCALE] = config.logits_scaling
        settings[keys.LLM.RESIDUAL_SCALE] = config.residual_multiplier
    return {key.format(arch=architecture): value for key, value in settings.items()}


def _vocabulary():
    bpe = json.loads(tiny_tokenizer().backend_tokenizer.to_str())["model"]
    tokens, keys = sorted(bpe["vocab"], key=bpe["vocab"].get), gguf.Keys.Tokenizer
    kinds = [gguf.TokenType.CONTROL if token in SPECIAL_TOKENS else gguf.TokenType.NORMAL for token in tokens]
    return {
        keys.MODEL: "gpt2",
        keys.PRE: "gpt-2",
        keys.LIST: tokens,
        keys.TOKEN_TYPE: [int(kind) for kind in kinds],
        keys.MERGES: [" ".join(merge) for merge in bpe["merges"]],
        keys.BOS_ID: 1,
        keys.EOS_ID: 2,
        keys.CHAT_TEMPLATE: CHAT_TEMPLATE,
    }
