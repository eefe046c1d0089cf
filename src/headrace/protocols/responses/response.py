"""A reply, as a response and its items."""

import time

import msgspec

from headrace.chat.events import Call, End, Part, Reasoning, Text
from headrace.chat.reply import Reply
from headrace.protocols import Json
from headrace.protocols.http import encode_json
from headrace.protocols.responses.ids import item_id
from headrace.protocols.responses.requests import ResponsesRequest, TextFormat
from headrace.protocols.responses.tools import Tool
from headrace.sampling import SamplingParams
from headrace.text.bounded_json import load_json


class Response:
    """It grows as the reply is read."""

    def __init__(
        self,
        response_id: str,
        model_name: str,
        request: ResponsesRequest,
        params: SamplingParams,
        tools: dict[str, Tool],
    ) -> None:
        self.id = response_id
        self.tools = tools
        self.output: list[Json] = []
        self.thoughts: list[str] = []
        self.status = "in_progress"
        self._outcome: Json = {"usage": None, "error": None, "incomplete_details": None}
        self._head = {
            "id": response_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            "instructions": request.instructions,
            "previous_response_id": request.previous_response_id,
            "store": request.store,
            "max_output_tokens": request.max_output_tokens,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "tools": msgspec.Raw(encode_json(request.tools)),  # a stream repeats them three times
            "tool_choice": request.tool_choice,
            "parallel_tool_calls": request.parallel_tool_calls,
            "text": {"format": request.text.format or TextFormat("text")},
            "reasoning": request.reasoning,
            "truncation": request.truncation,
            "metadata": request.metadata,
        }

    def json(self) -> Json:
        return self._head | self._outcome | {"status": self.status, "output": self.output}

    def add(self, part: Part, end: End | None = None) -> Json:
        """Gives its item. `end` is for the last part."""
        item = self.next_item(part)
        is_complete = part.complete if isinstance(part, Call) else end is None or _is_natural(end)
        item["status"] = "completed" if is_complete else "incomplete"
        self.output.append(item)
        if isinstance(part, Reasoning):
            self.thoughts.append(part.text)
        return item

    def next_item(self, part: Part) -> Json:
        match part:
            case Reasoning(text):
                return self._item("rs", "reasoning", summary=[], content=[{"type": "reasoning_text", "text": text}])
            case Text(text):
                content = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
                return self._item("msg", "message", role="assistant", content=[content])
        tool = self.tools[part.name]
        call = {"call_id": part.id, "name": tool.name}
        if tool.namespace:
            call["namespace"] = tool.namespace
        if not tool.is_custom:
            return self._item("fc", "function_call", **call, arguments=part.arguments)
        free_text = load_json(part.arguments, "input").get("input") if part.complete else None
        if isinstance(free_text, str):
            return self._item("ctc", "custom_tool_call", **call, input=free_text)
        return self.next_item(Text(part.as_text()))

    def finish(self, end: End, reply: Reply, reasoning_tokens: int) -> None:
        self.status = "completed" if _is_natural(end) else "incomplete"
        if not _is_natural(end):
            self._outcome["incomplete_details"] = {"reason": "max_output_tokens"}
        self._outcome["usage"] = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reply.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": min(reasoning_tokens, reply.completion_tokens)},
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        }

    def fail(self, message: str) -> None:
        self.status = "failed"
        self._outcome["error"] = {"code": "server_error", "message": message}

    def _item(self, id_kind: str, item_type: str, **fields: object) -> Json:
        return {"id": item_id(id_kind, self.id, len(self.output)), "type": item_type, **fields}


def _is_natural(end: End) -> bool:
    return end.reason in ("stop", "tool_calls")
