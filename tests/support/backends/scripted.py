"""A model that says what a test tells it to. It runs in the real engine process."""

import json
import time
from dataclasses import replace
from pathlib import Path

from headrace.backends.interface import BackendInfo, Drawn, TokenLogprobs
from headrace.config import EngineConfig
from headrace.errors import CheckpointError
from tests.support.models.toy_tokenizers import END_OF_TURN, EOS, byte_level, spell

BACKEND = "tests.support.backends.scripted:ScriptedBackend"
CONTEXT = 8192
TEMPLATE = (
    "{% for message in messages %}{{ '<|' + message.role + '|>' + message.content + '</s>' }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
CHOSEN_LOGPROB, RIVAL_LOGPROB = -0.25, -2.0


class ScriptedModel:
    """A model's folder without weights. Every request gets the answer that was last given to `say`."""

    def __init__(self, folder, tokenizer=None, template=TEMPLATE, **generation_config):
        self.folder = folder
        self.tokenizer = tokenizer or byte_level()
        self.tokenizer.save(str(folder / "tokenizer.json"))
        self.load_with()
        self._write("config.json", {"eos_token_id": EOS})
        self._write("generation_config.json", {"eos_token_id": [EOS, END_OF_TURN], **generation_config})
        self._write("tokenizer_config.json", {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template})
        self.say()

    def config(self, **settings):
        return EngineConfig(model=str(self.folder), backend=BACKEND, **settings)

    def load_with(self, **fields):
        """For engines that start from now on: `vocab_size`, `load_seconds` or `load_error`."""
        self._write("loading.json", fields)

    def say(self, *pieces, end=EOS, step_seconds=0.0, after=None):
        """A piece is one token: its id, text or bytes. After the pieces, `end` repeats for ever.

        The script starts where the prompt ends, or behind the prompt's first token `after`.
        """
        tokens = [*map(self.id, [*pieces, end])]
        self._write("script.json", {"tokens": tokens, "step_seconds": step_seconds, "after": after and self.id(after)})

    def spell_out(self, text, **options):
        """Say a text in the tokens that the tokenizer gives it."""
        self.say(*self.tokenizer.encode(text, add_special_tokens=False).ids, **options)

    def say_for_ever(self):
        """Slowly enough that a request which fills the context outlasts any test's patience."""
        self.say(end="ok", step_seconds=0.01)

    def id(self, piece):
        if isinstance(piece, int):
            return piece
        token = self.tokenizer.token_to_id(piece) if isinstance(piece, str) else None
        if token is None:
            token = self.tokenizer.token_to_id(spell(piece.encode() if isinstance(piece, str) else piece))
        assert token is not None, f"{piece!r} is not a token"
        return token

    def _write(self, name, value):
        (self.folder / "new").write_text(json.dumps(value))
        (self.folder / "new").replace(self.folder / name)  # the engine may be reading the old one


class ScriptedBackend:
    info = BackendInfo(
        description="scripted",
        context_length=CONTEXT,
        page_size=16,
        page_count=4096,
        max_step_tokens=2048,
        attention_cost=0.0,
        draw_cost=0.0,
    )

    def __init__(self, config, model_path, tokenizer_size, progress):
        self._script = Path(model_path) / "script.json"
        self._size = tokenizer_size
        loading = json.loads((Path(model_path) / "loading.json").read_text())
        time.sleep(loading.get("load_seconds", 0))
        if "load_error" in loading:
            raise CheckpointError(loading["load_error"])
        self.info = replace(self.info, vocabulary_size=loading.get("vocab_size"))
        progress(1, 1)

    def step(self, copies, chunks):
        script = json.loads(self._script.read_text())
        time.sleep(script["step_seconds"])
        return [self._draw(draw, script["tokens"], script["after"]) for chunk in chunks for draw in chunk.draws]

    def _draw(self, draw, tokens, after):
        token = draw.given
        if token is None:
            start = draw.history.index(after) + 1 if after else draw.prompt_length
            token = tokens[min(draw.position - start, len(tokens) - 1)]
            if draw.allowed is not None:  # the script if it may, or else the lowest of the most favoured ids
                allowed = [each for each in range(self._size) if draw.allowed[each // 8] >> each % 8 & 1]
                bias = draw.params.logit_bias or {}
                token = max(allowed, key=lambda each: (bias.get(each, 0), each == token))
        if draw.logprobs is None:
            return Drawn(token)
        if draw.candidates:
            top_ids = list(draw.candidates)
            top_logprobs = [CHOSEN_LOGPROB if each == token else RIVAL_LOGPROB for each in top_ids]
        else:
            top_ids = [(token + rank) % self._size for rank in range(draw.logprobs)]
            top_logprobs = [RIVAL_LOGPROB * rank or CHOSEN_LOGPROB for rank in range(draw.logprobs)]
        return Drawn(token, TokenLogprobs(CHOSEN_LOGPROB, 1, top_ids, top_logprobs))
