"""The engine as seen from plain, blocking code."""

import copy
import itertools
import os
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, overload

from msgspec.structs import replace

from headrace.classify.chooser import Chooser, Classification, jobs_for_texts
from headrace.classify.question import Question
from headrace.errors import InvalidRequestError
from headrace.inputs.prompts import Prompt, PromptLike
from headrace.llm.async_llm import AsyncLLM
from headrace.llm.bulk import as_inputs, as_pairs, in_parts
from headrace.llm.loop_thread import LoopThread
from headrace.lora import LoRARequest, source_of
from headrace.outputs import (
    ClassificationOutput,
    EmbeddingOutput,
    Output,
    Pooled,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
)
from headrace.pooling import PoolingParams
from headrace.progress import progress_bar
from headrace.sampling import RequestOutputKind, SamplingParams
from headrace.settings.engine_args import engine_config

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from tokenizers import Tokenizer

T = TypeVar("T")
Conversation = Sequence[Mapping[str, Any]]


class LLM:
    """Runs batches of prompts. It has an event loop on a thread of its own, so any thread or loop may call it."""

    def __init__(self, model: str | os.PathLike[str], *, chat_template: str | None = None, **settings: Any) -> None:
        """`settings` are the fields of `AsyncEngineArgs`. vLLM's others are ignored or refused, as its flags are."""
        self._llm = AsyncLLM(engine_config({"model": os.fspath(model), **settings}), chat_template=chat_template)
        self._chooser = Chooser(self._llm)
        self._request_ids = map(str, itertools.count())
        self._thread = LoopThread(self._llm.shutdown)

    def generate(
        self,
        prompts: PromptLike | Sequence[PromptLike],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
    ) -> list[RequestOutput]:
        """Complete one prompt or several; the outputs are in the same order."""
        batch = [prompts] if isinstance(prompts, str) or not isinstance(prompts, Sequence) else prompts
        return self._run(batch, self._llm.prompts.build, sampling_params, priority, lora_request, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation or several; the outputs are in the same order."""
        if sampling_params is None:  # a reply ends by itself, so it needs no completion's limit
            sampling_params = self.get_default_sampling_params()
            sampling_params.max_tokens = self._llm.sampling_defaults.get("max_tokens")
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        build = partial(
            self._llm.prompts.from_chat,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template_kwargs=chat_template_kwargs,
            tools=tools,
            tool_choice="none",  # the template shows them, and the caller parses the reply
        )
        return self._run(messages if several else [messages], build, sampling_params, None, lora_request, use_tqdm)

    def embed(
        self,
        prompts: PromptLike | Sequence[PromptLike],
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        lora_request: LoRARequest | None = None,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """A vector for one text or several, in the same order."""
        embed = self._adapted(lora_request).embed
        answers = self._pool(embed, as_inputs(prompts), pooling_params, truncate_prompt_tokens, use_tqdm)
        return self._one_by_one(answers, EmbeddingOutput)

    def embed_array(
        self,
        prompts: PromptLike | Sequence[PromptLike],
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        lora_request: LoRARequest | None = None,
    ) -> "NDArray[np.float32]":
        """The vectors of `embed` as one array, with a row for each text."""
        import numpy as np

        embed = self._adapted(lora_request).embed
        answers = self._pool(embed, as_inputs(prompts), pooling_params, truncate_prompt_tokens, use_tqdm)
        return np.concatenate([answer.vectors for answer in answers] or [np.empty((0, 0), np.float32)])

    def score(
        self,
        text_1: str | Sequence[str],
        text_2: str | Sequence[str],
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        lora_request: LoRARequest | None = None,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """How well each document of `text_2` answers its query. `text_1` is one query, or one for each."""
        pairs = as_pairs(text_1, text_2)
        score = self._adapted(lora_request).score
        answers = self._pool(score, pairs, pooling_params, truncate_prompt_tokens, use_tqdm)
        return self._one_by_one(answers, lambda row: ScoringOutput(row[0]))

    @overload
    def classify(
        self, texts: str | Sequence[str], *, pooling_params: PoolingParams | None = None, use_tqdm: bool = True
    ) -> list[PoolingRequestOutput[ClassificationOutput]]: ...

    @overload
    def classify(
        self,
        texts: str | Sequence[str],
        labels: Sequence[str] | Mapping[str, str],
        instructions: str = ...,
        *,
        use_tqdm: bool = True,
    ) -> list[Classification]: ...

    def classify(
        self,
        texts: str | Sequence[str],
        labels: Sequence[str] | Mapping[str, str] | None = None,
        instructions: str = "Classify the user's message.",
        *,
        pooling_params: PoolingParams | None = None,
        use_tqdm: bool = True,
    ) -> list[Classification] | list[PoolingRequestOutput[ClassificationOutput]]:
        """Choose a label for one text or several, in the same order. A mapping gives each label a description.

        A model with a classification head has labels of its own. It takes none, and gives the probability of each.
        """
        if labels is None:
            answers = self._pool(self._llm.classify, as_inputs(texts), pooling_params, None, use_tqdm)
            return self._one_by_one(answers, ClassificationOutput)
        self._llm.check_generates()
        if isinstance(labels, str):
            raise InvalidRequestError("labels must be a list of strings", "labels")
        described = list(labels.items()) if isinstance(labels, Mapping) else [(label, None) for label in labels]
        question = Question.checked(instructions, described, "labels")
        batch = [texts] if isinstance(texts, str) else texts
        jobs = jobs_for_texts(question, batch)
        with progress_bar("Classifying", use_tqdm) as progress:
            return self._thread.wait(lambda: self._chooser.classify_all(jobs, progress=progress))

    def get_tokenizer(self) -> "Tokenizer":
        return self._llm.get_tokenizer()

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without `sampling_params` uses: the model's generation_config.json, and its Modelfile."""
        return SamplingParams(**copy.deepcopy(self._llm.sampling_defaults))  # the caller may change it

    def shutdown(self) -> None:
        """End the engine's process now, not when this object is dropped."""
        self._thread.shutdown()

    def _run(
        self,
        inputs: Sequence[Any],
        build: Callable[[Any], Awaitable[Prompt]],
        params: SamplingParams | Sequence[SamplingParams] | None,
        priority: Sequence[int] | None,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None,
        show_progress: bool,
    ) -> list[RequestOutput]:
        self._llm.check_generates()
        params = self.get_default_sampling_params() if params is None else params
        each_params = _one_each("sampling_params", params, len(inputs))
        each_priority = _one_each("priority", priority or 0, len(inputs))
        sources = [source_of(each) or "" for each in _one_each("lora_request", lora_request, len(inputs))]
        by_adapter = sorted(range(len(inputs)), key=sources.__getitem__)  # so that each is loaded once

        async def run_all() -> list[RequestOutput]:
            prompts = [await build(item) for item in inputs]
            with ExitStack() as running:
                request_ids = [next(self._request_ids) for _ in prompts]
                mailboxes = {}
                for source, indices in itertools.groupby(by_adapter, sources.__getitem__):
                    llm = await self._llm.with_adapter(source) if source else self._llm
                    for index in indices:
                        request = (request_ids[index], prompts[index], _final_only(each_params[index]))
                        mailbox = await llm.add_request(*request, priority=each_priority[index], refusable=False)
                        mailboxes[index] = running.enter_context(mailbox)
                outputs: list[RequestOutput] = []
                for index in range(len(prompts)):
                    progress(index, len(prompts))
                    outputs.append(await mailboxes[index].get())
                return outputs

        with progress_bar("Generating", show_progress) as progress:
            return self._thread.wait(run_all)

    def _adapted(self, lora_request: LoRARequest | None) -> AsyncLLM:
        return self._thread.wait(lambda: self._llm.for_request(lora_request))

    def _pool(
        self,
        task: Callable[..., Coroutine[None, None, Pooled]],
        inputs: list[Any],
        params: PoolingParams | None,
        kept_tokens: int | None,
        show_progress: bool,
    ) -> list[Pooled]:
        if kept_tokens is not None:
            params = replace(params or PoolingParams(), truncate_prompt_tokens=kept_tokens)
        with progress_bar("Pooling", show_progress) as progress:
            return self._thread.wait(lambda: in_parts(inputs, partial(task, params=params, refusable=False), progress))

    def _one_by_one(
        self, answers: list[Pooled], output_of: Callable[[list[float]], Output]
    ) -> list[PoolingRequestOutput[Output]]:
        return [
            PoolingRequestOutput(next(self._request_ids), output_of(row), ids)
            for answer in answers
            for row, ids in zip(answer.vectors.tolist(), answer.prompt_token_ids, strict=True)
        ]


def _one_each(name: str, value: T | Sequence[T], count: int) -> Sequence[T]:
    if not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        raise InvalidRequestError(f"{name} has {len(value)} entries for {count} prompts", name)
    return value


def _final_only(params: SamplingParams) -> SamplingParams:
    if isinstance(params, SamplingParams):  # anything else is for `add_request` to refuse
        params = copy.copy(params)
        params.output_kind = RequestOutputKind.FINAL_ONLY
    return params
