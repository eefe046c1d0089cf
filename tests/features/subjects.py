"""A tiny random model of each kind with an adapter, and its answers when nothing else is going on."""

import json
import shutil

from headrace import LLM, LoRARequest, SamplingParams, StructuredOutputsParams
from tests.features import witness
from tests.features.questions import ADAPTER, TEAMS
from tests.features.table import MODELS
from tests.support.models.adapters import write_adapter
from tests.support.models.families import write_family
from tests.support.models.tiny_encoders import write_encoder
from tests.support.servers.ways import Answer

SETTINGS = {"threads": 1, "kv_cache_memory_bytes": 32 << 20, "max_num_seqs": 8, "max_num_batched_tokens": 160}
OPERATOR = {"authorization": "Bearer operator"}


class Subject:
    def __init__(self, folder, kind):
        self.folder = folder
        self._quiet = {}  # an LLM for each back end
        write = write_encoder if kind == "encoder" else write_family
        untied = write(folder / "model", MODELS[kind], tie_word_embeddings=False)  # or it would repeat its last token
        write_adapter(folder / "adapter", untied)
        # As its own draft model it is mostly right, and often wrong under an adapter or a grammar.
        shutil.copytree(folder / "model", folder / witness.DRAFT_FOLDER)
        tenants = {name: {"keys": [name]} for name in TEAMS} | {"operator": {"keys": ["operator"], "operator": True}}
        (folder / "tenants.yaml").write_text(json.dumps({"version": 1, "tenants": tenants}))

    def arguments(self, setup):
        """For `serve` or `run-batch`."""
        flags = {
            "no drafts": ["--no-speculation"],
            "lookup": ["--speculation"],
            "draft model": ["--spec-model", self.folder / witness.DRAFT_FOLDER],
            "tenants": ["--tenants", self.folder / "tenants.yaml"],
            "tensor parallel": ["--tensor-parallel-size", 2],
            "replicas": ["--data-parallel-size", 2],
        }
        arguments = [self.folder / "model", "--served-model-name", "test", "--lora-modules"]
        arguments += [f"{ADAPTER}={self.folder / 'adapter'}", "--backend", f"{witness.__name__}:{_backend(setup)}"]
        arguments += [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
        arguments += [word for feature, words in flags.items() if feature in setup.features for word in words]
        return list(map(str, arguments))

    def quiet_answer(self, setup, question):
        """Alone on one engine, with no cache, drafts, keys or protocol."""
        llm = self._quiet_llm(_backend(setup))
        adapter = LoRARequest(ADAPTER, 1, str(self.folder / "adapter")) if question.has_adapter else None
        if setup.model == "encoder":
            return llm.embed_array([question.prompt], lora_request=adapter, use_tqdm=False)[0].tolist()
        fields = question.fields
        schema = fields.pop("schema")
        params = SamplingParams(**fields, structured_outputs=schema and StructuredOutputsParams(json=schema))
        if question.way.is_chat:
            (output,) = llm.chat(
                [{"role": "user", "content": question.prompt}], params, lora_request=adapter, use_tqdm=False
            )
        else:
            (output,) = llm.generate(question.prompt, params, lora_request=adapter, use_tqdm=False)
        return Answer(output.outputs[0].text, output.outputs[0].finish_reason, len(output.prompt_token_ids))

    def close(self):
        for llm in self._quiet.values():
            llm.shutdown()

    def _quiet_llm(self, backend):
        if backend not in self._quiet:
            plain = {"speculation": False, "enable_prefix_caching": False, "enable_lora": True, "device": "cpu"}
            self._quiet[backend] = LLM(str(self.folder / "model"), backend=backend, **SETTINGS, **plain)
        return self._quiet[backend]


def _backend(setup):
    return "torch" if "tensor parallel" in setup.features else "cpu"
