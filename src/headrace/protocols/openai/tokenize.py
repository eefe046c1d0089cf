"""POST /tokenize, POST /detokenize and GET /tokenizer_info"""

import asyncio
from typing import Any, ClassVar

from headrace.chat.conversation import Conversation
from headrace.errors import InvalidRequestError
from headrace.protocols.body import ModelRequest, read_request
from headrace.protocols.http import Exchange
from headrace.protocols.parsing import Unsupported
from headrace.registry import Registry
from headrace.text.detokenizer import decode


class TokenizeRequest(ModelRequest, kw_only=True):
    unsupported: ClassVar[Unsupported] = {"chat_template": ()}

    prompt: str | None = None
    messages: list[Any] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    tools: list[Any] | None = None
    cache_salt: str | None = None


class DetokenizeRequest(ModelRequest, kw_only=True):
    tokens: list[int]


async def tokenize(registry: Registry, exchange: Exchange) -> None:
    request = await read_request(exchange, TokenizeRequest)
    model = exchange.hold(await registry.lease(request.model))
    prompts = model.llm.prompts
    if (request.prompt is None) == (request.messages is None):
        raise InvalidRequestError("give either prompt or messages", "prompt")
    if request.prompt is not None:
        add_special_tokens = request.add_special_tokens is not False
        ids = await prompts.encode(request.prompt, add_special_tokens, request.cache_salt, "prompt")
    else:
        conversation = Conversation(
            request.messages or [],
            request.tools,
            tool_choice="none",
            variables=request.chat_template_kwargs or {},
            add_generation_prompt=request.add_generation_prompt,
            continue_final_message=request.continue_final_message,
            add_special_tokens=bool(request.add_special_tokens),
            cache_salt=request.cache_salt,
        )
        ids = await conversation.token_ids(model.llm)
    pieces = None
    if request.return_token_strs:
        pieces = await asyncio.to_thread(lambda: [model.llm.get_tokenizer().id_to_token(token) for token in ids])
    reply = {"count": len(ids), "max_model_len": prompts.max_model_len, "tokens": ids, "token_strs": pieces}
    await exchange.reply(reply)


async def detokenize(registry: Registry, exchange: Exchange) -> None:
    request = await read_request(exchange, DetokenizeRequest)
    model = exchange.hold(await registry.lease(request.model))
    await asyncio.to_thread(model.llm.prompts.check_ids, request.tokens, "tokens")
    await exchange.reply({"prompt": await asyncio.to_thread(decode, request.tokens, model.llm.vocabulary)})


async def tokenizer_info(registry: Registry, exchange: Exchange) -> None:
    llm = exchange.hold(await registry.lease()).llm
    info = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # the class of transformers that reads a tokenizer.json
        "model_max_length": llm.info.max_model_len,
        "chat_template": llm.prompts.chat and llm.prompts.chat.source,
    }
    await exchange.reply(info | llm.special_tokens)
