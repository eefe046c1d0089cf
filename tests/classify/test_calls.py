"""A call is checked, refused and kept apart as a whole."""

import asyncio

import pytest

from headrace import LLM, AsyncLLM, InvalidRequestError, OverloadedError
from headrace.classify.chooser import Chooser, jobs_for_texts
from headrace.classify.question import Question
from headrace.engine.messages import Add
from headrace.process.link import EngineLink
from headrace.tenants import CacheScope, Tenant, current_tenant
from tests.support.backends.scripted import CONTEXT

QUESTION = Question("Which?", dict.fromkeys(["aa", "ab", "ba", "bb"]))


@pytest.fixture(scope="module")
def llm(_shared_script):
    llm = AsyncLLM(_shared_script.config())
    yield llm
    llm.shutdown()


def test_every_row_is_checked_first_and_a_wrong_one_is_named(script, submitted):
    llm = LLM(script.folder, backend=script.config().backend, max_num_seqs=1)
    for wrong, words in [(float("nan"), "not nan"), (None, "a string"), ("x" * CONTEXT, "context"), ("\ud800", "lone")]:
        with pytest.raises(InvalidRequestError, match=words) as error:
            llm.classify(["a", "b", wrong], ["yes", "no"], use_tqdm=False)
        assert "texts[2]" in str(error.value)
    llm.shutdown()
    assert not submitted


async def test_a_call_that_is_refused_while_it_waits_has_sent_nothing_else(llm, script, submitted, monkeypatch):
    send = EngineLink.send
    monkeypatch.setattr(EngineLink, "send", lambda self, message: isinstance(message, Add) or send(self, message))
    call = asyncio.create_task(Chooser(llm).classify_all(jobs_for_texts(QUESTION, "xyz"), refusable=True))
    while not submitted:
        await asyncio.sleep(0)
    mailbox = llm._dispatcher.mailboxes[submitted[0].request]
    mailbox.admit()
    for _ in range(50):
        await asyncio.sleep(0)
    mailbox.fail(OverloadedError("too late"))
    with pytest.raises(OverloadedError):
        await call
    assert [request.refusable for request in submitted] == [True]


async def test_only_the_first_request_of_a_call_can_be_refused(llm, script, submitted):
    await Chooser(llm).classify_all(jobs_for_texts(QUESTION, "xyz"), refusable=True)
    assert [request.refusable for request in submitted] == [True] + [False] * 8


async def test_tenants_and_salts_share_neither_pages_nor_tries(llm, script, submitted, monkeypatch):
    built = []
    build = Chooser._tokenize_labels
    monkeypatch.setattr(Chooser, "_tokenize_labels", lambda *given: built.append(1) or build(*given))
    chooser = Chooser(llm)
    cached = []
    for tenant, salt in [("a", None), ("b", None), ("a", "s"), ("a", None)]:
        current_tenant.set(Tenant(tenant))
        submitted.clear()
        (result,) = await chooser.classify_all(jobs_for_texts(QUESTION, ["My code is 7294."]), cache_salt=salt)
        assert {request.scope for request in submitted} == {CacheScope(tenant, salt or "")}
        cached.append(result.num_cached_tokens)
    assert cached == [0, 0, 0, result.num_prompt_tokens - 1]
    assert len(built) == 3
