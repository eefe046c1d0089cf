"""Whether a checkpoint generates or pools, and with which pooler."""

from collections.abc import Callable
from dataclasses import replace

from msgspec import structs

from headrace.checkpoints.checkpoint import Checkpoint
from headrace.checkpoints.files import validate
from headrace.checkpoints.gguf.checkpoint import GgufOutline
from headrace.checkpoints.sentence_modules import MODULES, read_modules
from headrace.errors import CheckpointError, ConfigError
from headrace.models.blocks import Model, Pooler
from headrace.models.poolers.heads import classes, is_classifier, last_token_classifier, token_verdict, verdict
from headrace.models.poolers.sentence import sentence_pooler
from headrace.models.poolers.wishes import PoolerConfig, PoolingWishes
from headrace.models.reading.weights import Weights
from headrace.pooling import Method, Pooling

_GGUF_METHODS: dict[int, Method] = {1: "mean", 2: "cls", 3: "last"}
_GGUF_RANK = 4
_VERDICT = Pooling(methods=("last",), labels=("yes",), squash="sigmoid")

# Qwen3's rerankers were trained on this prompt, and score almost at random without it.
_QWEN3_QUESTION = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
_QWEN3_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


def build_for_purpose(build: Callable[[Checkpoint], Model], checkpoint: Checkpoint, wishes: PoolingWishes) -> Model:
    """A model either generates or has a pooler."""
    folder = checkpoint.config_path.parent
    has_modules = not checkpoint.is_gguf and (folder / MODULES).exists()
    gguf_type = checkpoint.metadata.get("pooling_type", int, 0) if isinstance(checkpoint, GgufOutline) else 0
    is_bare = any(name.endswith("Model") and not name.endswith("LMHeadModel") for name in classes(checkpoint))
    is_headless = is_bare or is_classifier(checkpoint)
    if is_headless:  # so that a decoder asks for no head
        checkpoint.config["tie_word_embeddings"] = True
    was_made_to_pool = has_modules or gguf_type != 0
    would_pool = wishes.runner != "generate" and (was_made_to_pool or wishes.asks_to_pool)
    checkpoint.wants_logits = bool(wishes.pooler.classifier_from_token) or not (is_headless or would_pool)
    model = build(checkpoint)

    can_generate = model.head is not None and not is_headless
    if wishes.runner == "generate" and not can_generate:
        raise ConfigError("runner is generate, but this model has no head to generate with")
    if can_generate and not would_pool:
        if wishes.pooler != PoolerConfig():
            raise ConfigError("pooler_config is for a model that pools: add --convert embed")
        return model

    if wishes.pooler.classifier_from_token:
        pooler = _from_tokens(checkpoint, model, wishes.pooler.classifier_from_token)
    else:
        if model.is_causal and is_classifier(checkpoint):
            model = replace(model, pooler=last_token_classifier(checkpoint, model.hidden_size))
        if has_modules:
            pooler = sentence_pooler(checkpoint, model, read_modules(folder))
        else:
            pooler = model.pooler or _plain_pooler(checkpoint, model, gguf_type)
    return replace(model, head=None, logit_cap=None, pooler=_finished(pooler, checkpoint, wishes))


def _plain_pooler(checkpoint: Checkpoint, model: Model, gguf_type: int) -> Pooler:
    if gguf_type == _GGUF_RANK and model.is_causal:
        yes_and_no = Weights(checkpoint).linear("cls.output", 2, model.hidden_size)
        return Pooler(_VERDICT, (verdict(checkpoint, yes_and_no, yes=0, no=1),))
    if gguf_type and gguf_type not in _GGUF_METHODS:
        raise CheckpointError(f"{checkpoint.config_path}: `pooling_type` is {gguf_type}, but it has no head for that")
    method = _GGUF_METHODS.get(gguf_type, "last" if model.is_causal else "mean")
    return Pooler(Pooling(methods=(method,), normalizes=True))


def _from_tokens(checkpoint: Checkpoint, model: Model, tokens: tuple[str, ...]) -> Pooler:
    from headrace.checkpoints.text_assets import load_text_assets  # few models need the tokenizer here

    path = checkpoint.config_path
    tokenizer = load_text_assets(path if checkpoint.is_gguf else path.parent).tokenizer
    no, yes = map(tokenizer.token_to_id, tokens)
    if no is None or yes is None:
        raise ConfigError(f"classifier_from_token must be two tokens of the vocabulary, not {list(tokens)}")
    return Pooler(structs.replace(_VERDICT, labels=tokens[1:]), (token_verdict(checkpoint, model, yes, no),))


def _finished(pooler: Pooler, checkpoint: Checkpoint, wishes: PoolingWishes) -> Pooler:
    pooling = pooler.pooling
    if wishes.convert == "classify" and not pooling.labels:
        raise ConfigError("convert is classify, but this model has no head for that: give classifier_from_token")
    if wishes.convert == "embed" and pooling.labels:
        raise ConfigError("convert is embed, but this model has a head that classifies or scores")
    config = checkpoint.config
    if config["model_type"] == "qwen3" and len(pooling.labels) == 1:
        pooling = structs.replace(pooling, pair_template=_QWEN3_QUESTION, instruction=_QWEN3_INSTRUCTION)
    stated = {key: config.get(key) for key in ("is_matryoshka", "matryoshka_dimensions")}
    pooling = validate(stated, PoolerConfig, checkpoint.config_path).over(pooling)
    return replace(pooler, pooling=wishes.pooler.over(pooling))
