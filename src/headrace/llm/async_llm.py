"""The engine as seen from an event loop."""

import sys
import weakref
from collections.abc import AsyncGenerator, Iterable
from typing import TYPE_CHECKING

import msgspec

from headrace.config import EngineConfig
from headrace.engine.messages import Add, Start, Stats
from headrace.errors import ConfigError, EngineDeadError
from headrace.llm.dispatcher import Dispatcher
from headrace.llm.holdback import Holdback
from headrace.llm.mailbox import Mailbox
from headrace.llm.params import fit_params, sampling_defaults
from headrace.llm.process import EngineProcess
from headrace.llm.progress import progress_bar
from headrace.llm.prompts import PromptBuilder, PromptLike
from headrace.outputs import RequestOutput
from headrace.sampling import SamplingParams, check_integer
from headrace.text.chat_template import ChatTemplate
from headrace.text.encoder import Encoder
from headrace.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from tokenizers import Tokenizer

AsyncEngineArgs = EngineConfig


class AsyncLLM:
    """A model in a process of its own. Making one blocks until it is loaded; use it from one event loop at a time."""

    def __init__(self, config: EngineConfig, *, chat_template: str | None = None) -> None:
        self.config = _checked(config)
        self._process = EngineProcess()
        weakref.finalize(self, self._process.stop)  # also runs when the interpreter exits
        try:
            self._load(chat_template)
        except BaseException:
            self._process.stop()
            self._process.socket.close()
            raise
        self._dispatcher = Dispatcher(self._process)
        self._holdback = Holdback()

    @classmethod
    def from_engine_args(cls, engine_args: AsyncEngineArgs) -> "AsyncLLM":
        return cls(engine_args)

    def _load(self, chat_template: str | None) -> None:
        # Imported late, so that the engine's process is starting meanwhile.
        from headrace.checkpoints.locate import locate
        from headrace.checkpoints.text_assets import load_text_assets

        path = locate(self.config.model, self.config.revision, self.config.download_dir)
        assets = load_text_assets(path)
        self._tokenizer = assets.tokenizer
        self.vocabulary = Vocabulary(assets.tokenizer)
        self._eos_ids = {token for token in assets.eos_token_ids if 0 <= token < self.vocabulary.size}
        self.sampling_defaults = sampling_defaults(assets.generation_defaults)
        source = chat_template or assets.chat_templates.get("default")
        template = ChatTemplate(source, assets.special_tokens) if source else None
        if template and chat_template:
            template.check()

        with progress_bar("Loading", shown=sys.stderr is not None and sys.stderr.isatty()) as progress:
            self.info = self._process.load(Start(self.config, str(path), self.vocabulary.size), progress)
        self.prompts = PromptBuilder(Encoder(assets.tokenizer), template, self.vocabulary.size, self.info.max_model_len)

    @property
    def stats(self) -> Stats:
        """The engine's state after the last step that has been read."""
        return self._dispatcher.stats

    def get_tokenizer(self) -> "Tokenizer":
        return self._tokenizer

    async def add_request(
        self, request_id: str, prompt: PromptLike, params: SamplingParams, *, priority: int = 0
    ) -> Mailbox:
        """Check a request and hand it to the engine. Read its outputs with `await mailbox.get()` or `async for`."""
        check_integer("priority", priority, -(2**31))
        prompt = await self.prompts.build(prompt)
        room = self.info.max_model_len - len(prompt.token_ids)
        params = fit_params(params, room, self.vocabulary.size, self.config.max_logprobs)
        stop_ids = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else self._eos_ids)}
        dispatcher = self._dispatcher
        message = Add(dispatcher.next_number(), prompt.token_ids, params, sorted(stop_ids), prompt.cache_salt, priority)
        mailbox = Mailbox(request_id, prompt, params, self.vocabulary, dispatcher.abort, self._holdback)
        dispatcher.add(message, mailbox)
        return mailbox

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
        """Raise EngineDeadError if the engine has ended."""
        self._dispatcher.link.attach()

    def shutdown(self) -> None:
        """End the engine's process. Running requests fail."""
        self._dispatcher.link.close(EngineDeadError("the engine has been shut down"))


AsyncLLMEngine = AsyncLLM


def _checked(config: EngineConfig) -> EngineConfig:
    """The settings as the engine will read them; one of the wrong type would end it without a word."""
    try:
        return msgspec.msgpack.decode(msgspec.msgpack.encode(config), type=EngineConfig)
    except (msgspec.ValidationError, OverflowError, TypeError) as error:
        raise ConfigError(f"a setting is wrong: {error}") from None
