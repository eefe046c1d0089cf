"""Loads the tokenizer once, and forks a child for each trial. The engine runs it, and gives it a socket's number."""

import contextlib
import os
import resource
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from typing import NoReturn

import msgspec
from llguidance import LLTokenizer

from headrace.engine.grammars.build import build_grammar
from headrace.engine.grammars.parser import (
    CompileError,
    TokenizerSpec,
    compile_parser,
    explain,
    load_tokenizer,
    shorten,
)
from headrace.engine.grammars.source import GrammarSource
from headrace.engine.grammars.trial import CANCEL, STACK_BYTES, Trial, Verdict
from headrace.limits import MAX_GRAMMAR_BYTES

_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024

_TOO_DEEP = "its rules or references are nested too deeply"
_TOO_LARGE = f"compiling it takes over {MAX_GRAMMAR_BYTES >> 20} MiB"
_BY_SIGNAL: dict[int, str] = {signal.SIGSEGV: _TOO_DEEP, signal.SIGBUS: _TOO_DEEP, signal.SIGABRT: _TOO_LARGE}


def serve(engine: Connection) -> None:
    spec = msgspec.msgpack.decode(engine.recv_bytes(), type=TokenizerSpec)
    tokenizer = load_tokenizer(spec)
    # No text matches these tokens, so a grammar names them. The ends are llguidance's own business.
    named = {text: token for text, token in spec.added_ids.items() if tokenizer.is_special_token(token)}
    judge = partial(_judge, tokenizer, {text: token for text, token in named.items() if token not in spec.eos_ids})
    del spec
    threading.stack_size(STACK_BYTES)
    while True:
        message = engine.recv_bytes()
        if message != CANCEL:  # that trial is over
            trial = msgspec.msgpack.decode(message, type=Trial)
            engine.send_bytes(_run_in_child(judge, trial, engine))


def _run_in_child(judge: Callable[[GrammarSource], Verdict], trial: Trial, engine: Connection) -> bytes:
    """The encoded verdict. Any word from the engine ends the child, and so does the engine's own end."""
    reader, writer = Pipe(duplex=False)
    child = os.fork()
    if child == 0:
        engine.close()
        reader.close()
        _be_child(judge, trial, writer)
    writer.close()
    verdict = None
    with reader, contextlib.suppress(EOFError, OSError):
        if reader in wait([reader, engine]):
            verdict = reader.recv_bytes()
    os.kill(child, signal.SIGKILL)
    _, status = os.waitpid(child, 0)
    return verdict or msgspec.msgpack.encode(_verdict_on_death(os.WTERMSIG(status), trial))


def _verdict_on_death(cause: int, trial: Trial) -> Verdict:
    if cause == signal.SIGPROF:
        return Verdict(problem=f"compiling it takes over {trial.cpu_seconds:g} seconds", out_of_time=True)
    return Verdict(problem=_BY_SIGNAL.get(cause, "the compiler gave up on it"))


def _be_child(judge: Callable[[GrammarSource], Verdict], trial: Trial, writer: Connection) -> NoReturn:
    try:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # a crash is expected, and may quote the request
        memory_at_start = _peak_memory()
        _limit(resource.RLIMIT_CORE, 0)
        _limit(resource.RLIMIT_DATA, memory_at_start + MAX_GRAMMAR_BYTES)
        signal.setitimer(signal.ITIMER_PROF, trial.cpu_seconds)
        # A thread has a stack of a known size, whatever `ulimit` says.
        verdict = ThreadPoolExecutor(1).submit(judge, trial.source).result()
        verdict.memory_bytes = _peak_memory() - memory_at_start
        writer.send_bytes(msgspec.msgpack.encode(verdict))
    finally:
        os._exit(0)


def _judge(tokenizer: LLTokenizer, added_ids: dict[str, int], source: GrammarSource) -> Verdict:
    try:
        grammar = build_grammar(source, added_ids)
        compile_parser(tokenizer, grammar.text)
    except RecursionError:
        return Verdict(problem=_TOO_DEEP)
    except MemoryError:
        return Verdict(problem=_TOO_LARGE)
    except UnicodeError:
        return Verdict(problem="it holds a lone surrogate")
    except CompileError as error:
        return Verdict(problem=explain(str(error), source.kind))
    except (ValueError, TypeError) as error:
        return Verdict(problem=shorten(str(error)))
    return Verdict(grammar.text, grammar.unenforced)


def _limit(kind: int, value: int) -> None:
    with contextlib.suppress(ValueError):  # the limit is lower already
        resource.setrlimit(kind, (value, value))


def _peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _MAXRSS_UNIT


if __name__ == "__main__":
    with contextlib.suppress(EOFError, OSError):  # the engine has gone
        serve(Connection(int(sys.argv[1])))
