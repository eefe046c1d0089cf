"""What the routes that embed, classify or score have in common."""

import base64
import secrets
import time
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import msgspec

from headrace.errors import InvalidRequestError
from headrace.llm.async_llm import AsyncLLM
from headrace.pooling import PoolingParams
from headrace.protocols import Json
from headrace.protocols.body import ModelRequest
from headrace.protocols.meanings import means
from headrace.protocols.parsing import ADAPTER_FIELDS, Unsupported
from headrace.registry import Model

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

EncodingFormat = Literal["float", "base64"]


class PoolingRequest(ModelRequest, kw_only=True):
    unsupported: ClassVar[Unsupported] = {**ADAPTER_FIELDS, "chat_template": (), "mm_processor_kwargs": ({},)}

    request_id: Annotated[str, msgspec.Meta(max_length=256), means("The reply's `id`, after its prefix")] = ""
    truncate_prompt_tokens: Annotated[int | None, means("Keep this many of each input; -1 keeps what fits")] = None
    truncation_side: Annotated[Literal["left", "right"] | None, means("The side that is cut; right by default")] = None
    use_activation: Annotated[bool | None, means("Whether to end with scaling to length 1, softmax or sigmoid")] = None
    activation: Annotated[bool | None, means("An older name of `use_activation`")] = None
    normalize: Annotated[bool | None, means("Another older name of it")] = None
    cache_salt: Annotated[str | None, means("Only requests with the same key and salt share a cache")] = None

    def params(self, **own: Any) -> PoolingParams:
        switches = (self.use_activation, self.activation, self.normalize)
        return PoolingParams(
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            use_activation=next((switch for switch in switches if switch is not None), None),
            cache_salt=self.cache_salt,
            **own,
        )

    def envelope(self, id_prefix: str, model: Model, tokens: int) -> Json:
        return {
            "id": f"{id_prefix}-{self.request_id or secrets.token_hex(16)}",
            "model": model.names[0],
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0},
        }

    def listing(self, id_prefix: str, model: Model, tokens: int, data: object) -> Json:
        return self.envelope(id_prefix, model, tokens) | {"object": "list", "created": int(time.time()), "data": data}


class InputRequest(PoolingRequest, kw_only=True):
    input: Annotated[str | list[Any] | None, means("A text, texts, ids, or lists of ids")] = None
    messages: Annotated[list[Any] | None, means("A conversation, in place of `input`")] = None
    add_special_tokens: Annotated[bool | None, means("By default true, but for `messages`")] = None
    add_generation_prompt: Annotated[bool, means("As in a chat")] = False
    continue_final_message: Annotated[bool, means("As in a chat")] = False
    chat_template_kwargs: Annotated[dict[str, Any] | None, means("As in a chat")] = None
    prompt_name: Annotated[str | None, means("Which of the model's prompts goes before each text")] = None

    def params(self, **own: Any) -> PoolingParams:
        adds_special_tokens = self.add_special_tokens is not False
        return super().params(add_special_tokens=adds_special_tokens, prompt_name=self.prompt_name, **own)

    async def inputs(self, llm: AsyncLLM) -> list[Any]:
        if self.messages is not None and self.input is None:
            ids = await llm.prompts.encode_chat(
                self.messages,
                add_special_tokens=bool(self.add_special_tokens),
                cache_salt=self.cache_salt,
                add_generation_prompt=self.add_generation_prompt,
                continue_final_message=self.continue_final_message,
                chat_template_kwargs=self.chat_template_kwargs,
                with_modelfile=False,
            )
            return [ids]
        if self.input is None or self.messages is not None:
            raise InvalidRequestError("give either input or messages", "input")
        is_one = isinstance(self.input, str) or (bool(self.input) and isinstance(self.input[0], int))
        return [self.input] if is_one else list(self.input)


def spelled(vector: "NDArray[np.float32]", encoding_format: EncodingFormat = "float") -> object:
    if encoding_format == "base64":
        return base64.b64encode(vector.tobytes()).decode()
    return vector.tolist()
