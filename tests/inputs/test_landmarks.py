"""A hybrid model computes a shared system prompt once, and of a conversation only what its template changed."""

import shutil

import pytest

from headrace import LLM, SamplingParams
from tests.support.models.families import family_model

# As reasoning models' templates do, it opens a think block for the answer, and leaves it out of past turns.
TEMPLATE = (
    "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)
SYSTEM = {"role": "system", "content": " ".join(f"Rule {number}." for number in range(50))}
GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)


@pytest.fixture(scope="module", params=["qwen3_5", "gemma4"])
def llm(request, real_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    family_model(request.param, vocab_size=49152, max_position_embeddings=1024).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(real_folder / name, folder)
    llm = LLM(folder, chat_template=TEMPLATE, threads=1)
    yield llm
    llm.shutdown()


def user(text):
    return {"role": "user", "content": text}


def shared(ours, theirs):
    pairs = zip(ours.prompt_token_ids, theirs.prompt_token_ids, strict=False)
    return next(index for index, (own, other) in enumerate(pairs) if own != other)


def test_questions_that_come_one_by_one_share_all_before_them(llm):
    (first,) = llm.chat([SYSTEM, user("Where is my card? " * 10)], GREEDY)
    for question in ("Can I top up?", "My transfer failed."):
        (output,) = llm.chat([SYSTEM, user(question)], GREEDY)
        assert output.num_cached_tokens == shared(first, output) > 200


def test_the_next_turn_goes_on_from_where_the_template_rewrites_this_one(llm):
    messages = [user("Tell me about mills. " * 10)]
    (earlier,) = llm.chat(messages, GREEDY)
    for question in ("And rivers?", "And weirs?"):
        messages += [{"role": "assistant", "content": "Gladly. " * 20}, user(question)]
        (output,) = llm.chat(messages, GREEDY)
        assert output.num_cached_tokens == shared(earlier, output) < len(earlier.prompt_token_ids)
        earlier = output


def test_inputs_that_are_classified_one_by_one_share_their_question(llm):
    def classify(text):
        (result,) = llm.classify(text, ["card", "transfer"], SYSTEM["content"], use_tqdm=False)
        return result

    classify("Where is my card? " * 10)
    second = classify("Can I top up?")
    third = classify("My transfer failed.")
    assert second.num_cached_tokens == third.num_cached_tokens > 200
