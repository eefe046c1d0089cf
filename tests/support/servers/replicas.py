"""A tiny model on replicas, and the workload that tells a router that knows prefixes from one that does not."""

import ipaddress
import random
import string
import time
from collections import Counter

import psutil
from prometheus_client.parser import text_string_to_metric_families

from headrace.backends.cpu import kernels
from tests.support.backends.slow_cpu import BACKEND
from tests.support.servers.server import PATIENCE_SECONDS, wait_until

START_SECONDS = 300  # other tests share the cores
KEY = "sesame"
AUTH = {"authorization": f"Bearer {KEY}", "content-type": "application/json"}
SYSTEM_PROMPTS, SYSTEM_TOKENS, ROUNDS = 16, 400, 14
_PAGES = (11 * SYSTEM_TOKENS - 1) // kernels.PAGE_SIZE
_PAGE_BYTES = kernels.KvCache.page_bytes([(2, 32)] * 2)  # the KV heads and head size of the tiny model's layers

# As flags, or as the application's arguments. Each replica has KV for 10 system prompts, and no more.
SETTINGS = {
    "data-parallel-size": 2,
    "served-model-name": "test",
    "api-key": KEY,
    "backend": BACKEND,
    "threads": 1,
    "kv-cache-memory-bytes": _PAGES * _PAGE_BYTES,
}


def until(condition, seconds=PATIENCE_SECONDS):
    """Asks seldom, since each question costs every replica a page of metrics."""
    wait_until(lambda: condition() or time.sleep(0.1), seconds)


def flags(**changed):
    settings = SETTINGS | {name.replace("_", "-"): value for name, value in changed.items()}
    return [each for name, value in settings.items() for each in (f"--{name}", value)]


def system_prompt(seed):
    """The tiny tokenizer gives each digit a token."""
    return "".join(random.Random(seed).choices(string.digits, k=SYSTEM_TOKENS))


def chat(seed, question="?"):
    return [{"role": "system", "content": system_prompt(seed)}, {"role": "user", "content": question}]


def share_from_cache(client):
    """Of all system prompts' tokens, first sights included, asked for in a shuffled order."""
    order = [*range(SYSTEM_PROMPTS)] * ROUNDS
    random.Random(0).shuffle(order)
    cached = 0
    for number, seed in enumerate(order):
        usage = client.chat.completions.create(model="test", messages=chat(seed, str(number)), max_tokens=1).usage
        cached += min(usage.prompt_tokens_details.cached_tokens, SYSTEM_TOKENS)
    share = cached / (len(order) * SYSTEM_TOKENS)
    print(f"From the cache: {share:.1%}")
    return share


def by_replica(server, name, root="", **labels):
    """A metric's value under each `engine` label; empty while no replica answers."""
    status, page = server.request("GET", f"{root}/metrics", headers=AUTH)
    values = Counter()
    for family in text_string_to_metric_families(page.decode()) if status == 200 else ():
        for sample in family.samples:
            if sample.name == name and labels.items() <= sample.labels.items():
                values[sample.labels["engine"]] += sample.value
    return values


def family(pid):
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def engines(pid):
    """The engines' processes below this one. Each one's parent is its replica."""
    return [each for each in living(family(pid)) if "headrace.engine" in _ask(each.cmdline, [])]


def living(processes):
    gone = psutil.STATUS_ZOMBIE
    return [each for each in processes if each.is_running() and _ask(each.status, gone) != gone]


def beyond_loopback(processes):
    """The addresses that these processes listen on or are connected to, other than this machine's own."""
    ends = [end for each in processes for link in _ask(each.net_connections, []) for end in (link.laddr, link.raddr)]
    addresses = [ipaddress.ip_address(end.ip) for end in ends if end]
    assert addresses
    return [each for each in addresses if not (getattr(each, "ipv4_mapped", None) or each).is_loopback]


def _ask(question, if_gone):
    try:
        return question()
    except psutil.NoSuchProcess:
        return if_gone
