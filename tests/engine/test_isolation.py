"""One request's failure is its own."""

import pytest

from tests.support.backends.ledger import LedgerBackend, ledger_engine, request, run_to_end, tokens_of

POISON = 666
PREFIX = [5, 6, 7, 8, 9, 10]  # a page and a half, so that those who follow it copy a page
SOUND = [request(1, [*PREFIX, 11], 8), request(2, [*PREFIX, 11, 12], 8), request(4, [20, 21], 8)]


def reject_poison(monkeypatch, error, after_writing=False):
    step = LedgerBackend.step

    def checked(self, copies, chunks):
        drawn = step(self, copies, chunks) if after_writing else None
        if any(POISON in chunk.tokens for chunk in chunks):
            raise error
        return drawn or step(self, [] if after_writing else copies, chunks)

    monkeypatch.setattr(LedgerBackend, "step", checked)


@pytest.mark.parametrize("after_writing", [False, True])
@pytest.mark.parametrize("prompt", [[POISON], [*PREFIX, POISON]])
def test_a_chunk_that_the_back_end_rejects_fails_its_request_alone(monkeypatch, prompt, after_writing):
    expected = run_to_end(ledger_engine()[0], *SOUND)
    reject_poison(monkeypatch, IndexError("no such row"), after_writing)
    engine, _ = ledger_engine()
    run_to_end(engine, request(0, PREFIX, 1))
    finished = run_to_end(engine, SOUND[0], request(3, prompt), *SOUND[1:])
    assert [update.finish_reason for update in finished.pop((3, 0))] == ["error"]
    assert {key: tokens_of(each) for key, each in finished.items()} == {k: tokens_of(v) for k, v in expected.items()}
    engine.cache.check_invariants([])


def test_a_fault_of_the_device_ends_the_engine_so_that_it_is_restarted(monkeypatch):
    reject_poison(monkeypatch, RuntimeError("device lost"))
    with pytest.raises(RuntimeError, match="device lost"):
        run_to_end(ledger_engine()[0], request(0, [POISON]))


def test_a_batch_that_fails_though_each_chunk_passes_alone_is_logged_and_counted(monkeypatch, caplog):
    step = LedgerBackend.step

    def only_alone(self, copies, chunks):
        if len(chunks) > 1:
            raise ValueError("a fault in batching")
        return step(self, copies, chunks)

    monkeypatch.setattr(LedgerBackend, "step", only_alone)
    engine, _ = ledger_engine()
    run_to_end(engine, request(0, [5], 3), request(1, [6], 3))
    assert engine.stats().rejected_steps == caplog.text.count("ValueError: a fault in batching") == 3
