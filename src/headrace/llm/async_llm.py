"""The engine as seen from an event loop."""

import asyncio
import copy
import time
import weakref
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import msgspec

from headrace.checkpoints.adapters.files import AdapterFiles, find_adapter
from headrace.checks import check_integer
from headrace.config import EngineConfig
from headrace.delivery.dispatcher import Dispatcher
from headrace.delivery.holdback import Holdback
from headrace.delivery.mailbox import Mailbox
from headrace.delivery.vector_box import VectorBox
from headrace.engine.grammars.parser import TokenizerSpec
from headrace.engine.messages import Add, Pool, Stats, UseTokenizer
from headrace.errors import ConfigError, EngineDeadError, InvalidRequestError
from headrace.inputs.prompts import PromptLike
from headrace.lora import LoRARequest, source_of
from headrace.metrics.recorder import Recorder
from headrace.outputs import Pooled, RequestOutput
from headrace.pooling import Method, Pooling, PoolingParams, purpose
from headrace.process.engine_process import EngineProcess
from headrace.process.supervisor import Supervisor
from headrace.receipt import arrival_time
from headrace.sampling import SamplingParams
from headrace.tenants import CacheScope, current_tenant
from headrace.text.constraints import grammar_source

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from headrace.inputs.pooling_inputs import Inputs
    from headrace.llm.loading import LoadedModel
    from headrace.llm.pooling_tasks import PoolingTasks

AsyncEngineArgs = EngineConfig


class AsyncLLM:
    """A model in a process of its own. Making one blocks until it is loaded; use it from one event loop at a time."""

    def __init__(
        self,
        config: EngineConfig,
        *,
        chat_template: str | None = None,
        supervisor: Supervisor | None = None,
        shares_settings: bool = False,
    ) -> None:
        """If it `shares_settings` with other models, one that is of no use to it may be meant for them."""
        self.config = _checked(config)
        self._supervisor = supervisor or Supervisor()
        weakref.finalize(self, self._supervisor.stop)  # also runs when the interpreter exits
        try:
            self._model = self._load(chat_template, shares_settings)
        except BaseException:
            self._supervisor.stop()
            self._process.close()
            raise
        self.model_path = self._model.path
        self.info = self._model.info
        self.vocabulary = self._model.vocabulary
        self.special_tokens = self._model.assets.special_tokens
        self.eos_ids = self._model.eos_ids
        self.sampling_defaults = self._model.sampling_defaults
        self.modelfile = self._model.modelfile
        self.prompts = self._model.prompts
        self.generates = self.info.generates
        self.pooling = self.info.pooling
        self.embeds = self.pooling is not None and not self.pooling.labels
        self.metrics = Recorder(self.config, self.info)
        self._dispatcher = Dispatcher(self._supervisor, self.metrics)
        self._holdback = Holdback()
        self._pins = self._model.pins
        self._adapter: AdapterFiles | None = None  # in what `with_adapter` gives
        self._base: AsyncLLM | None = None  # likewise; the engine ends when that is dropped

    @classmethod
    def from_engine_args(cls, engine_args: AsyncEngineArgs) -> "AsyncLLM":
        return cls(engine_args)

    def _load(self, chat_template: str | None, shares_settings: bool) -> "LoadedModel":
        from headrace.llm.loading import load_model  # late, so that the engine's process is starting meanwhile
        from headrace.settings.speculation import useless_speculation

        model = load_model(self.config, chat_template, self._supervisor)
        if self.config.asks_to_speculate and not (model.info.generates or shares_settings):
            raise useless_speculation(self.config, [self.config.model])
        return model

    @property
    def stats(self) -> Stats:
        """The engine's state after the last step that has been read."""
        return self._dispatcher.stats

    @property
    def pid(self) -> int:
        """Of the engine's process."""
        return self._process.pid

    @property
    def _process(self) -> EngineProcess:
        return self._supervisor.process

    def get_tokenizer(self) -> "Tokenizer":
        return self._model.assets.tokenizer

    def check_admission(self, priority: int = 0) -> None:
        """Raise OverloadedError while the engine is refusing such requests. This saves tokenising one in vain."""
        tenant = current_tenant.get()
        self._dispatcher.check_admission(tenant.name, tenant.priority_for(priority))

    def check_generates(self, name: str | None = None) -> None:
        """`name` is the one that a server's clients know the model by."""
        if not self.generates:
            subject = f"the model {name!r}" if name else "this model"
            raise InvalidRequestError(f"{subject} does not generate text: it {purpose(self.pooling)}", "model")

    def _check_entry(self, priority: int, refusable: bool) -> None:
        check_integer("priority", priority, -(2**31))
        if refusable:
            self.check_admission(priority)

    def sequences_of(self, tenant: str) -> int:
        return self._dispatcher.sequences_of(tenant)

    async def with_adapter(self, source: str) -> "AsyncLLM":
        """The same engine, answering with the adapter in a folder, a GGUF file or a repository of the hub.

        Raises CheckpointError for one that does not fit the model.
        """
        adapted = await self._adapted(source)
        assert adapted._adapter
        self._dispatcher.connect()
        await self._dispatcher.adapters.try_out(adapted._adapter)
        return adapted

    async def for_request(self, lora_request: LoRARequest | None) -> "AsyncLLM":
        """An adapter that does not fit the model fails the requests that have it."""
        source = source_of(lora_request)
        return await self._adapted(source) if source else self

    async def _adapted(self, source: str) -> "AsyncLLM":
        if not self.info.adapter_places:
            cause = "it has one of its own, or its back end has none" if self.config.enable_lora else "set enable_lora"
            raise InvalidRequestError(f"this model takes no adapter: {cause}", "lora_request")
        adapter = await asyncio.to_thread(find_adapter, source, self.config.download_dir, self.config.hf_token)
        adapted = copy.copy(self)
        adapted._adapter = adapter
        adapted._base = self._base or self
        return adapted

    async def add_request(
        self,
        request_id: str,
        prompt: PromptLike,
        params: SamplingParams,
        *,
        priority: int = 0,
        refusable: bool = True,
        bills_prompt: bool = True,
        lora_request: LoRARequest | None = None,
    ) -> Mailbox:
        """Check a request and hand it to the engine. Read its outputs with `await mailbox.get()` or `async for`.

        Under overload, this or the first read raises OverloadedError, if the request is `refusable`.
        Without `bills_prompt`, its prompt is no part of its tenant's usage, as when another request has brought it.
        """
        arrived = arrival_time.get(time.monotonic())
        self.check_generates()
        self._check_entry(priority, refusable)
        llm = await self.for_request(lora_request)
        prompt = await self.prompts.build(prompt)
        self._model.check_known(prompt.token_ids)
        fitted = self._model.params.fit(params, len(prompt.token_ids))
        grammar = grammar_source(params.structured_outputs, prompt.reply)
        if grammar:
            self._send_tokenizer()
        if any(self.vocabulary.added_ids.get(text) in self.vocabulary.special_ids for text in prompt.reply.markers):
            fitted.skip_special_tokens = False  # the reply's parser has to see them
        ends = () if fitted.ignore_eos and not grammar else self.eos_ids  # nothing can follow a grammar's end
        stop_ids = sorted({*(fitted.stop_token_ids or ()), *ends})
        dispatcher = self._dispatcher
        if llm._adapter is None:
            self._pins.renew(dispatcher.pin)
        number = dispatcher.next_number()
        tenant = current_tenant.get()
        scope = CacheScope(tenant.name, prompt.cache_salt or "")
        priority = tenant.priority_for(priority)
        message = Add(
            number, prompt.token_ids, fitted, stop_ids, scope, priority, grammar, bool(refusable), arrived, tenant.terms
        )
        message.landmarks = list(prompt.landmarks)
        mailbox = Mailbox(request_id, prompt, fitted, self.vocabulary, dispatcher.abort, self._holdback)
        dispatcher.add(message, mailbox, bills_prompt, llm._adapter)
        return mailbox

    def _send_tokenizer(self) -> None:
        """An engine needs it before its first grammar."""
        link = self._dispatcher.connect()
        if not link.has_tokenizer:
            added_ids = dict(self.vocabulary.added_ids)
            tokenizer = TokenizerSpec(self.get_tokenizer().to_str(), self.vocabulary.size, self.eos_ids, added_ids)
            link.send(UseTokenizer(tokenizer))
            link.has_tokenizer = True

    async def generate(
        self,
        prompt: PromptLike,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        priority: int = 0,
        lora_request: LoRARequest | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield a request's outputs. Cancelling or closing the generator aborts the request."""
        adding = self.add_request(request_id, prompt, sampling_params, priority=priority, lora_request=lora_request)
        with await adding as mailbox:
            async for output in mailbox:
                yield output

    async def embed(
        self,
        inputs: Sequence[str | Sequence[int]],
        params: PoolingParams | None = None,
        *,
        priority: int = 0,
        refusable: bool = True,
        fallback: Pooling | None = None,
    ) -> Pooled:
        """A vector for each text or list of ids. A model that only generates needs a `fallback` to pool with."""
        return await self._tasks(priority, refusable).embed(inputs, params or PoolingParams(), fallback)

    async def classify(
        self,
        inputs: Sequence[str | Sequence[int]],
        params: PoolingParams | None = None,
        *,
        priority: int = 0,
        refusable: bool = True,
    ) -> Pooled:
        """For each input, the probability of each of `pooling.labels`."""
        return await self._tasks(priority, refusable).classify(inputs, params or PoolingParams())

    async def score(
        self,
        pairs: Sequence[tuple[str, str]],
        params: PoolingParams | None = None,
        *,
        priority: int = 0,
        refusable: bool = True,
    ) -> Pooled:
        """For each query and document, a reranker's score, or the cosine of an embedder's vectors."""
        return await self._tasks(priority, refusable).score(pairs, params or PoolingParams())

    def _tasks(self, priority: int, refusable: bool) -> "PoolingTasks":
        from headrace.llm.pooling_tasks import PoolingTasks  # late, as it needs NumPy

        arrived = arrival_time.get(time.monotonic())
        self._check_entry(priority, refusable)

        async def run(inputs: "Inputs", methods: tuple[Method, ...]) -> VectorBox:
            self._model.check_known(max(inputs.token_ids, key=max))
            tenant = current_tenant.get()
            message = Pool(
                self._dispatcher.next_number(),
                inputs.token_ids,
                methods,
                inputs.second_segments,
                inputs.skipped,
                CacheScope(tenant.name, inputs.cache_salt or ""),
                tenant.priority_for(priority),
                bool(refusable),
                arrived,
                tenant.terms,
            )
            box = VectorBox(f"\0pool-{message.request}", self._dispatcher.abort)
            self._dispatcher.add(message, box, adapter=self._adapter)
            await box.wait()
            return box

        return PoolingTasks(self.pooling, self._model.inputs, run)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End requests now; each gives a last output with the reason "abort". An unknown id is no error."""
        for each in [request_id] if isinstance(request_id, str) else request_id:
            self._dispatcher.abort(each)

    async def prepare_pins(self, texts: Sequence[str]) -> Callable[[], None]:
        """Check texts to pin in place of the present ones, and give what does it. Raises ConfigError."""
        if not self.generates:  # pins are for the other models of a server
            return lambda: None
        pins = await asyncio.to_thread(self._pins.for_texts, texts)
        pins.check_fit(self.info.max_model_len, self.info.kv_capacity_tokens)

        def replace() -> None:
            if pins.prefixes != self._pins.prefixes:
                self._dispatcher.pin(pins.prefixes)
            self._pins = pins

        return replace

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
