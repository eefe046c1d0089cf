"""The places in a chat's prompt that later prompts are likely to go on from.

A model with recurrent or window layers can reuse a prefix only up to a place where it kept something. Only the template
knows those places, so it is shown chats that might come next, and each landmark is where one of them parts.
"""

from collections.abc import Iterator
from dataclasses import replace

from headrace.errors import InvalidRequestError
from headrace.text.chat_format import ChatFormat
from headrace.text.chat_template import SlowTemplateError
from headrace.text.chat_writer import Chat
from headrace.text.marked_text import MarkedText
from headrace.text.samples import ANSWER, QUESTION
from headrace.text.sandbox import Budget


def write_relatives(chat: Chat, chat_format: ChatFormat, budget: Budget) -> Iterator[MarkedText]:
    for relative in _relatives(chat):
        try:
            yield chat_format.write(relative, budget)
        except SlowTemplateError:
            raise
        except InvalidRequestError:  # no client can send it either
            continue


def _relatives(chat: Chat) -> Iterator[Chat]:
    """Another first question, another last one, and the next turn, for which a template may rewrite this one."""
    messages = chat.messages
    questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
    usual = replace(chat, add_generation_prompt=True, continue_final_message=False)
    for index in {*questions[:1], *questions[-1:]}:
        yield replace(usual, messages=[*messages[:index], QUESTION])
    if chat.add_generation_prompt:
        yield replace(usual, messages=[*messages, ANSWER, QUESTION])


def shared_length(ours: list[int], theirs: list[int]) -> int:
    pairs = zip(ours, theirs, strict=False)
    return next((index for index, (own, other) in enumerate(pairs) if own != other), min(len(ours), len(theirs)))
