"""What the soak serves, and to whom: tiny random models, their adapters and a draft model, and the tenants."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from tests.support.models.adapters import write_adapter
from tests.support.models.families import write_family
from tests.support.models.tiny_encoders import write_encoder

CONTEXT = 1024
ADAPTER_PLACES = 2

# A tenant's name is its key too.
OPERATOR = "operator"
CAPPED = "capped"
TENANTS = {
    OPERATOR: {"operator": True},
    "favoured": {"share": 4},
    "ordinary": {},
    CAPPED: {"max_running": 2, "max_waiting": 4},
}

CLASSIFIER = "intents"
_EXAMPLES = "text,label\n" + "".join(f"{digit} {digit}{other} {other},{digit}\n" for digit in "123" for other in "4567")


class Engine(NamedTuple):
    job: str
    family: str
    adapters: int = 0
    has_draft_model: bool = False
    labels: tuple[str, ...] = ()
    has_classifier: bool = False


ENGINES = {
    "plain": Engine("generate", "llama", adapters=ADAPTER_PLACES + 1, has_draft_model=True),
    "experts": Engine("generate", "qwen3_moe"),
    "windows": Engine("generate", "gemma4"),
    "hybrid": Engine("generate", "qwen3_5", adapters=ADAPTER_PLACES + 1, has_draft_model=True),
    "embedder": Engine("embed", "bert", has_classifier=True),
    "reranker": Engine("rerank", "bert", labels=("relevant",)),
    "sorter": Engine("classify", "distilbert", labels=("low", "middling", "high")),
}


class Model(NamedTuple):
    """A name that requests use."""

    name: str
    engine: str
    job: str


class Deployment:
    """Writes its files to `folder`."""

    def __init__(self, folder, engines: Mapping[str, Engine], kv_bytes):
        self.engines = engines
        self.models = []
        self.folder = folder
        self._flags = {"models": {}, "model": list(engines), "threads": 1}
        for name, engine in engines.items():
            self.models.append(Model(name, name, engine.job))
            if engine.job == "generate":
                self._add_generator(name, engine, kv_bytes)
            else:
                self._add_encoder(name, engine)
        tenants = {name: {"keys": [name]} | terms for name, terms in TENANTS.items()}
        self._flags["tenants"] = self._write("tenants.yaml", json.dumps({"version": 1, "tenants": tenants}))
        self.flags_file = self._write("flags.yaml", json.dumps(self._flags))

    def _add_generator(self, name, engine, kv_bytes):
        path = self.folder / name
        # With a tied head, a random model would only repeat the last token of its prompt.
        weights = write_family(path, engine.family, max_position_embeddings=CONTEXT, tie_word_embeddings=False)
        entry = {"model": str(path), "kv-cache-memory-bytes": kv_bytes}
        if engine.has_draft_model:
            entry["spec-model"] = str(path)  # no other random model would ever guess right
        for seed in range(engine.adapters):
            adapter = f"{name}-adapter-{seed}"
            write_adapter(self.folder / adapter, weights, seed)
            entry.setdefault("lora-modules", []).append(f"{adapter}={self.folder / adapter}")
            entry["max-loras"] = ADAPTER_PLACES
            self.models.append(Model(adapter, name, engine.job))
        self._flags["models"][name] = entry

    def _add_encoder(self, name, engine):
        path = self.folder / name
        write_encoder(path, engine.family, engine.labels, max_position_embeddings=CONTEXT)
        self._flags["models"][name] = {"model": str(path)}
        if engine.has_classifier:  # it shares this engine
            self._flags["classifier"] = f"{CLASSIFIER}={self._write('examples.csv', _EXAMPLES)}"
            self._flags["encoder"] = str(path)
            self.models.append(Model(CLASSIFIER, name, "classify"))

    def _write(self, name, text):
        path = self.folder / name
        path.write_text(text)
        return str(path)
