import pytest

from headrace import LLM, InvalidRequestError
from headrace.classify.question import Question
from tests.support.backends.scripted import ScriptedModel
from tests.support.models.toy_tokenizers import sentencepiece

INTENTS = ["card", "card lost", "card lost abroad", "card arrival", "balance", "查询余额", "查询账单"]
# The two that begin with "Very" hold nearly half of the mass together, though neither is the best.
LEVELS = ["Very bad", "Bad", "OK", "Good", "Very good"]


@pytest.mark.parametrize(
    ("instructions", "labels", "texts"),
    [
        ("Classify the bank customer's message.", INTENTS, ["My card is lost.", "What is my balance?", "我要查询余额"]),
        ("Rate the review.", LEVELS, ["It is good."]),
    ],
    ids=["intents", "levels"],
)
def test_every_probability_is_that_of_a_full_expansion_by_transformers(real_folder, instructions, labels, texts):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    llm = LLM(real_folder, quantization="none", kv_cache_memory_bytes=1 << 27)
    results = llm.classify(texts, labels, instructions, use_tqdm=False)
    llm.shutdown()

    tokenizer = AutoTokenizer.from_pretrained(real_folder)
    model = AutoModelForCausalLM.from_pretrained(real_folder, dtype=torch.float32)
    paths = [[*tokenizer.encode(label), tokenizer.eos_token_id] for label in labels]
    for text, result in zip(texts, results, strict=True):
        system = Question(instructions, dict.fromkeys(labels)).system_prompt
        messages = [{"role": "system", "content": system}, {"role": "user", "content": text}]
        prompt = tokenizer.encode(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
        exact = dict.fromkeys(labels, 1.0)
        width = max(map(len, paths))
        with torch.no_grad():
            cache = model(torch.tensor([prompt[:-1]]), logits_to_keep=1).past_key_values
            cache.batch_repeat_interleave(len(paths))
            padded = torch.tensor([(prompt[-1:] + path + [0] * width)[:width] for path in paths])
            next_tokens = model(padded, past_key_values=cache).logits.softmax(-1)
        for label, path, rows in zip(labels, paths, next_tokens, strict=True):
            for depth, token in enumerate(path):
                rivals = {other[depth] for other in paths if other[:depth] == path[:depth]}
                exact[label] *= float(rows[depth, token] / rows[depth, list(rivals)].sum())
        assert result.label == max(exact, key=exact.get) and result.num_prompt_tokens == len(prompt)
        assert result.probabilities[result.label] == pytest.approx(exact[result.label], abs=0.005)
        assert result.probabilities == pytest.approx(exact, abs=0.01)


@pytest.mark.parametrize("on_system", ["{{ raise_exception('no') }}", "{% continue %}"])
def test_a_template_with_no_system_role_and_a_space_before_the_answer_serves(tmp_path, on_system):
    template = (
        "{% for m in messages %}{% if m.role == 'system' %}ON_SYSTEM{% endif %}"
        "{{ '[' + m.content + ']' if m.role == 'user' else ' ' + m.content + '</s>' }}{% endfor %}"
    )
    script = ScriptedModel(tmp_path, sentencepiece(), template.replace("ON_SYSTEM", on_system))
    script.say("▁b")  # the space and the label are one token
    llm = LLM(script.folder, backend=script.config().backend)
    (result,) = llm.classify("text", {"a": "the first", "b": "the second"}, use_tqdm=False)
    assert (result.label, result.num_output_tokens) == ("b", 1) and result.probabilities["b"] > 0.8
    assert result.num_prompt_tokens > len("a: the first b: the second")
    with pytest.raises(InvalidRequestError, match="labels"):
        llm.classify("text", "ab")
    assert llm.classify([], ["a", "b"], use_tqdm=False) == []
    llm.shutdown()
