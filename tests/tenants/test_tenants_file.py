"""The file of `--tenants`, as people save it and as they get it wrong."""

import hashlib

import pytest

from headrace.errors import ConfigError
from headrace.server.access import members_from
from headrace.tenants import Tenant, Terms
from headrace.tenants.file import read_tenants
from headrace.tenants.roster import Roster

CLEAN = f"""version: 1
tenants:
  ops:
    keys: [0123, sha256:{hashlib.sha256(b"hashed").hexdigest()}]
    operator: true
  bulk:
    keys: sk-SECRET
    share: 0.5
    priorities: [0, 10]
    max_running: 8
    max_waiting: 100
    requests_per_minute: 60
    tokens_per_minute: 100_000
"""


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "tenants.yaml").write_bytes(text.encode(encoding))
        return read_tenants(tmp_path / "tenants.yaml")

    return read


def test_each_key_or_hash_finds_its_tenant(read):
    roster = Roster(read(CLEAN))

    def owner(key):
        return roster.tenant_of({b"authorization": b"Bearer " + key})

    assert owner(b"0123") == owner(b"hashed") == Tenant("ops", is_operator=True)
    assert owner(b"sk-SECRET") == Tenant("bulk", False, Terms(0.5, 8, 100), (0, 10), 60, 100_000)
    digest = hashlib.sha256(b"hashed").hexdigest().encode()
    assert {owner(key) for key in (b"83", b"", digest, b"sha256:" + digest)} == {None}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN.replace("\n", "\r\n"), "utf-16"),
        ("# Teams\n---\n" + CLEAN.replace("\n", "\n\n"), "utf-8-sig"),
        (CLEAN.replace("max_running", "Max-Running").replace("true", "Yes").replace("[0, 10]", "[10, 0]"), "utf-8"),
        (CLEAN.replace("share: 0.5", "<<: {share: 0.5, max_running: 1}").replace("n: 1\n", "n: '1'\n"), "utf-8"),
    ],
)
def test_other_ways_to_save_it_mean_the_same(read, text, encoding):
    assert read(text, encoding) == read(CLEAN)


def test_a_file_whose_last_key_is_gone_lets_nobody_in(read):
    assert Roster(read("version: 1\ntenants:\n  ops:\n    keys:\n")).tenant_of({}) is None


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (CLEAN, "", "is empty"),
        (CLEAN, "version: 1\ntenants: {}", "line 2: tenants must have a line"),
        (CLEAN, "version: 1\ntenants:\n- name: a", "line 3: tenants must have a line"),
        ("version: 1\n", "", "must have `version: 1`"),
        ("version: 1", "version: 2", "line 1: version must be 1"),
        ("  bulk:", "  ops:", "line 6: ops is given twice"),
        ("  bulk:", "  anonymous:", "is kept for callers without a key"),
        ("  bulk:", '  "a\\nb":', "a tenant's name is"),
        ("    operator", "  operator", "line 5: operator must be indented"),
        ("share:", "weight:", "line 8: weight is unknown"),
        ("share:", "sk-SECRET:", "line 8: this name is unknown"),
        ("0123", "sk-SECRET", "line 7: bulk has a key that ops has too"),
        ("0123", "sha256:abc", "64 hexadecimal digits"),
        ("0123", "''", "a key is one word"),
        ("sk-SECRET", "sk-SECRET, other", "for several write a list"),
        ("sk-SECRET", "${BULK_KEY}", "looks like a variable"),
        ("sk-SECRET", "'sk-SECRET", "is not valid YAML"),
        ("true", "maybe", "operator must be true or false"),
        *[("0.5", share, "share must be a number") for share in ("0", "-1", ".nan", "", "[1]", "5000")],
        *[("60", count, "requests_per_minute must be a whole") for count in ("0", "1.5", "", "1,000", "true")],
        ("[0, 10]", "[0, 5, 10]", "priorities must be the two ends"),
        ("0.5", "&loop [*loop]", "nested more than"),
    ],
)
def test_a_wrong_file_gets_one_line_that_names_the_cause_and_no_key(read, old, new, words):
    with pytest.raises(ConfigError, match=words) as raised:
        read(CLEAN.replace(old, new, 1) if old != "60" else CLEAN.replace("minute: 60", f"minute: {new}"))
    message = str(raised.value)
    assert message.startswith("--tenants: ") and "\n" not in message and "SECRET" not in message


def test_keys_from_elsewhere_are_not_dropped_in_silence(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "key")
    with pytest.raises(ConfigError, match="cannot go with --api-key or VLLM_API_KEY"):
        members_from(None, "tenants.yaml")
