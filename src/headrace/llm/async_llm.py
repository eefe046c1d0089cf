"""The engine as seen from an event loop."""

import sys
import time
import weakref
from collections.abc import AsyncGenerator, Iterable
from typing import TYPE_CHECKING

import msgspec

from headrace.checks import check_integer
from headrace.config import EngineConfig
from headrace.delivery.arrival import arrival_time
from headrace.delivery.dispatcher import Dispatcher
from headrace.delivery.holdback import Holdback
from headrace.delivery.mailbox import Mailbox
from headrace.engine.grammars.parser import TokenizerSpec
from headrace.engine.messages import Add, Start, Stats, UseTokenizer
from headrace.errors import ConfigError, EngineDeadError, InvalidRequestError
from headrace.inputs.generation_config import read_generation_config
from headrace.inputs.params import ParamsFitter
from headrace.inputs.prompts import PromptBuilder, PromptLike
from headrace.metrics.recorder import Recorder
from headrace.outputs import RequestOutput
from headrace.process.engine_process import EngineProcess
from headrace.process.progress import progress_bar
from headrace.process.supervisor import Supervisor
from headrace.sampling import SamplingParams
from headrace.tenants import CacheScope, current_tenant
from headrace.text.chat_format import ChatFormat
from headrace.text.constraints import grammar_source
from headrace.text.encoder import Encoder
from headrace.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from tokenizers import Tokenizer

AsyncEngineArgs = EngineConfig


class AsyncLLM:
    """A model in a process of its own. Making one blocks until it is loaded; use it from one event loop at a time."""

    def __init__(self, config: EngineConfig, *, chat_template: str | None = None) -> None:
        self.config = _checked(config)
        self._supervisor = Supervisor()
        weakref.finalize(self, self._supervisor.stop)  # also runs when the interpreter exits
        try:
            self._load(chat_template)
        except BaseException:
            self._supervisor.stop()
            self._process.close()
            raise
        self.metrics = Recorder(self.config, self.info)
        self._dispatcher = Dispatcher(self._supervisor, self.metrics)
        self._holdback = Holdback()

    @classmethod
    def from_engine_args(cls, engine_args: AsyncEngineArgs) -> "AsyncLLM":
        return cls(engine_args)

    def _load(self, chat_template: str | None) -> None:
        # Imported late, so that the engine's process is starting meanwhile.
        from headrace.inputs.model_path import locate_model
        from headrace.inputs.model_text import load_model_text
        from headrace.inputs.modelfile import Modelfile

        path = locate_model(self.config)
        assets = load_model_text(path, self.config, chat_template)
        self._tokenizer = assets.tokenizer
        self.vocabulary = Vocabulary(assets.tokenizer)
        generation = read_generation_config(assets.generation_defaults, self.config)
        self.sampling_defaults = generation.defaults
        encoder, templates = Encoder(assets.tokenizer), assets.chat_templates
        self.special_tokens = assets.special_tokens
        chat = ChatFormat(templates, assets.special_tokens, self.config) if templates.get("default") else None
        if chat and chat_template:
            chat.template.check()
        self.model_path = path
        self.modelfile = Modelfile(self.config, path)
        if chat and not chat_template:
            self.modelfile.check_template(chat, assets.special_tokens)
        pinned = [
            encoder.encode(chat.system_prefix(text), add_special_tokens=False) if chat else encoder.encode(text)
            for text in self.config.pin_prompt or ()
        ]

        with progress_bar("Loading", shown=sys.stderr is not None and sys.stderr.isatty()) as progress:
            start = Start(self.config, str(path), self.vocabulary.size, [ids for ids in pinned if ids])
            self.info = self._supervisor.load(start, progress)
        self._known_ids = min(self.vocabulary.size, self.info.vocabulary_size or self.vocabulary.size)
        self.eos_ids = sorted(token for token in assets.eos_token_ids if 0 <= token < self._known_ids)
        self._params = ParamsFitter(
            assets.tokenizer,
            self._known_ids,
            self.info.max_model_len,
            self.config.max_logprobs,
            generation,
            generation.rules(self.eos_ids, self._known_ids),
        )
        self.prompts = PromptBuilder(encoder, chat, self.vocabulary.size, self.info.max_model_len)

    @property
    def stats(self) -> Stats:
        """The engine's state after the last step that has been read."""
        return self._dispatcher.stats

    @property
    def _process(self) -> EngineProcess:
        return self._supervisor.process

    def get_tokenizer(self) -> "Tokenizer":
        return self._tokenizer

    def check_admission(self, priority: int = 0) -> None:
        """Raise OverloadedError while the engine is refusing such requests. This saves tokenising one in vain."""
        self._dispatcher.check_admission(current_tenant.get().name, priority)

    def sequences_of(self, tenant: str) -> int:
        return self._dispatcher.sequences_of(tenant)

    async def add_request(
        self, request_id: str, prompt: PromptLike, params: SamplingParams, *, priority: int = 0, refusable: bool = True
    ) -> Mailbox:
        """Check a request and hand it to the engine. Read its outputs with `await mailbox.get()` or `async for`.

        Under overload, this or the first read raises OverloadedError, if the request is `refusable`.
        """
        arrived = arrival_time.get(time.monotonic())
        check_integer("priority", priority, -(2**31))
        if refusable:
            self.check_admission(priority)
        prompt = await self.prompts.build(prompt)
        if self._known_ids < self.vocabulary.size and (token := max(prompt.token_ids)) >= self._known_ids:
            cause = f"the prompt holds token {token}, {self.vocabulary.text(token)!r}, which the model lacks"
            raise InvalidRequestError(f"{cause}: it has only {self._known_ids} of the tokenizer's ids", "prompt")
        fitted = self._params.fit(params, len(prompt.token_ids))
        grammar = grammar_source(params.structured_outputs, prompt.reply)
        if grammar:
            self._send_tokenizer()
        if any(self.vocabulary.added_ids.get(text) in self.vocabulary.special_ids for text in prompt.reply.markers):
            fitted.skip_special_tokens = False  # the reply's parser has to see them
        ends = () if fitted.ignore_eos and not grammar else self.eos_ids  # nothing can follow a grammar's end
        stop_ids = sorted({*(fitted.stop_token_ids or ()), *ends})
        dispatcher = self._dispatcher
        number = dispatcher.next_number()
        scope = CacheScope(current_tenant.get().name, prompt.cache_salt or "")
        message = Add(number, prompt.token_ids, fitted, stop_ids, scope, priority, grammar, bool(refusable), arrived)
        mailbox = Mailbox(request_id, prompt, fitted, self.vocabulary, dispatcher.abort, self._holdback)
        dispatcher.add(message, mailbox)
        return mailbox

    def _send_tokenizer(self) -> None:
        """An engine needs it before its first grammar."""
        link = self._dispatcher.connect()
        if not link.has_tokenizer:
            added_ids = dict(self.vocabulary.added_ids)
            link.send(
                UseTokenizer(TokenizerSpec(self._tokenizer.to_str(), self.vocabulary.size, self.eos_ids, added_ids))
            )
            link.has_tokenizer = True

    async def generate(
        self, prompt: PromptLike, sampling_params: SamplingParams, request_id: str, *, priority: int = 0
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield a request's outputs. Cancelling or closing the generator aborts the request."""
        with await self.add_request(request_id, prompt, sampling_params, priority=priority) as mailbox:
            async for output in mailbox:
                yield output

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End requests now; each gives a last output with the reason "abort". An unknown id is no error."""
        for each in [request_id] if isinstance(request_id, str) else request_id:
            self._dispatcher.abort(each)

    async def check_health(self) -> None:
        """Raise EngineDeadError if the engine has ended, and no other is ready yet."""
        self._dispatcher.connect()

    def shutdown(self) -> None:
        """End the engine's process. Running requests fail."""
        self._dispatcher.close()


AsyncLLMEngine = AsyncLLM


async def is_healthy(llm: AsyncLLM) -> bool:
    try:
        await llm.check_health()
    except EngineDeadError:
        return False
    return True


def _checked(config: EngineConfig) -> EngineConfig:
    """The settings as the engine will read them; one of the wrong type would end it without a word."""
    try:
        return msgspec.msgpack.decode(msgspec.msgpack.encode(config), type=EngineConfig)
    except (msgspec.ValidationError, OverflowError, TypeError) as error:
        raise ConfigError(f"a setting is wrong: {error}") from None
