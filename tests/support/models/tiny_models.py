"""Small seeded checkpoints, written by transformers itself."""

import math

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

BOS, EOS = "<|im_start|>", "<|im_end|>"
SPECIAL_TOKENS = ["<|endoftext|>", BOS, EOS]  # ids 0, 1 and 2
VOCAB_SIZE = 320
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
DEFAULTS = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_CORPUS = (
    "The river runs to the mill, and the water turns the wheel. A system answers each user as an assistant would. "
    "When the gate is open the stream is strong, and the stones grind the grain into flour for the whole town."
)


def write_tiny_model(folder, architecture="llama", *, dtype="float32", seed=0, add_bos=False, **config):
    """Writes a model and its tokenizer to `folder`, and returns `folder`. `config` overrides DEFAULTS."""
    tiny_model(architecture, seed=seed, **config).to(getattr(torch, dtype)).save_pretrained(folder)
    tiny_tokenizer(add_bos=add_bos).save_pretrained(folder)
    return folder


def tiny_model(architecture="llama", *, seed=0, **config):
    """Every layer keeps its input's scale, so attention is sharp and each weight, bias and norm shows in the logits."""
    transformers.logging.disable_progress_bar()
    settings = transformers.AutoConfig.for_model(architecture, **DEFAULTS | config)
    return randomized(transformers.AutoModelForCausalLM.from_config(settings, attn_implementation="eager"), seed)


def randomized(model, seed=0):
    model.eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if name.endswith(("bias", "sinks")):
            parameter.normal_(0, 0.5, generator=generator)
        elif name.endswith("A_log"):  # decays near 1, so that a lost state shows
            parameter.uniform_(math.log(0.005), math.log(0.05), generator=generator)
        elif parameter.ndim == 1:  # a norm or a scale, which starts at 0 where 1 is added to it
            start = float(parameter[0])
            parameter.uniform_(start - 0.5, start + 0.5, generator=generator)
        else:
            inputs = parameter.shape[0 if name.startswith("transformer.h.") else -1]  # GPT-2's are transposed
            parameter.normal_(0, 1 / math.sqrt(inputs), generator=generator)
    for name, buffer in model.named_buffers():
        if name.endswith("bias"):  # a router's
            buffer.normal_(0, 0.1, generator=generator)
        elif name.endswith("layer_scalar"):
            buffer.uniform_(0.6, 1.2, generator=generator)
    return model


def tiny_tokenizer(add_bos=False):
    """A byte-level BPE of VOCAB_SIZE tokens, with a ChatML template."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE, special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    if add_bos:
        tokenizer.post_processor = processors.TemplateProcessing(single=f"{BOS} $A", special_tokens=[(BOS, 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=BOS, eos_token=EOS, chat_template=CHAT_TEMPLATE
    )


def reference_logits(model, token_ids):
    """What transformers computes: float32 [tokens, vocabulary]."""
    return model(torch.tensor([token_ids])).logits[0].float().numpy()
