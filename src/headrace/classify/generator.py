"""What classification needs of a model. `AsyncLLM` has it."""

from typing import Protocol

from headrace.config import EngineConfig
from headrace.delivery.mailbox import Mailbox
from headrace.inputs.prompts import PromptBuilder, PromptLike
from headrace.sampling import SamplingParams


class Generator(Protocol):
    config: EngineConfig
    prompts: PromptBuilder
    eos_ids: list[int]

    async def add_request(
        self,
        request_id: str,
        prompt: PromptLike,
        params: SamplingParams,
        *,
        priority: int = 0,
        refusable: bool = True,
        bills_prompt: bool = True,
    ) -> Mailbox: ...
