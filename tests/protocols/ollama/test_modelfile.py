"""A model from Ollama's store keeps what its Modelfile gave it, whichever way a request comes."""

import io
from operator import attrgetter

import ollama
import pytest

from headrace import LLM, AsyncLLM, SamplingParams
from headrace.cli.main import main
from headrace.config import EngineConfig
from headrace.errors import CheckpointError
from headrace.registry import Slot
from headrace.registry.description import describe
from tests.support.servers.ollama_store import add_to_store, real_ollama
from tests.support.servers.server import serve_command, serve_in_thread

HI = [{"role": "user", "content": "hi"}]
EXAMPLES = [{"role": "user", "content": "Gold?"}, {"role": "assistant", "content": "Aye."}]
OPTIONS = {"temperature": 0.25, "top_k": 3, "stop": ["a", "b"], "num_predict": 1, "repeat_penalty": 1.5, "num_ctx": 64}
CHATML = "{{- range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
ALPACA = "### Instruction:\n{{ .Prompt }}\n\n### Response:\n"


def chatml(*turns):
    return "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns) + "<|im_start|>assistant\n"


STORED_TURNS = [("user", "Gold?"), ("assistant", "Aye.")]
OPENED = chatml(("system", "Say arr."), *STORED_TURNS, ("user", "hi"))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A GGUF file with a ChatML template, and one with none."""
    from gguf import GGUFValueType

    from tests.support.models.gguf_models import write_gguf
    from tests.support.models.tiny_models import tiny_model

    folder = tmp_path_factory.mktemp("gguf")
    model = tiny_model()
    type_of = GGUFValueType.get_type
    with pytest.MonkeyPatch.context() as patch:  # Ollama loads only files whose integers are unsigned
        patch.setattr(GGUFValueType, "get_type", lambda v: GGUFValueType.UINT32 if type(v) is int else type_of(v))
        chat = write_gguf(folder / "chat.gguf", model, metadata={"general.file_type": 0})
    bare = write_gguf(folder / "bare.gguf", model, metadata={"tokenizer.chat_template": None})
    return {"chat": chat, "bare": bare, "parameters": model.num_parameters()}


@pytest.fixture(scope="module")
def store(tmp_path_factory, files):
    store = tmp_path_factory.mktemp("store")
    model = files["chat"].read_bytes()
    add_to_store(store, "pirate", model=model, system="Say arr.", params=OPTIONS, messages=EXAMPLES, template=CHATML)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OLLAMA_MODELS", str(store))
        yield store


@pytest.fixture(scope="module")
def pirate(store):
    with serve_in_thread(EngineConfig(model="pirate")) as server, ollama.Client(server.url) as server.ollama:
        yield server


def prompts(server, submitted):
    return [server.llm.get_tokenizer().decode(message.prompt, skip_special_tokens=False) for message in submitted]


def test_system_and_messages_open_every_chat(pirate, submitted):
    pirate.ollama.chat("test", HI)
    pirate.ollama.generate("test", "hi")
    pirate.client.chat.completions.create(model="test", messages=HI)
    assert prompts(pirate, submitted) == [OPENED] * 3
    assert pirate.post("/tokenize", {"messages": HI})[1]["tokens"] == submitted[0].prompt


def test_they_open_a_chat_through_fastchat_python_and_the_terminal_too(pirate, submitted, monkeypatch):
    conv = pirate.post("/worker_get_conv_template", {})[1]["conv"]
    user, assistant = conv["roles"]
    body = {"prompt": conv["system_template"].format(system_message="") + f"{user}hi{assistant}", "max_new_tokens": 1}
    pirate.post("/worker_generate", body)
    llm = LLM("pirate")
    llm.chat(HI, SamplingParams(max_tokens=1), use_tqdm=False)
    llm.shutdown()
    monkeypatch.setattr("sys.stdin", io.StringIO("hi\n"))
    assert main(["chat", "pirate", "--max-tokens", "1"]) == 0
    assert prompts(pirate, submitted) == [OPENED] * 3
    assert pirate.post("/count_token", body)[1]["count"] == len(submitted[0].prompt)


def test_parameters_are_the_defaults_of_triton_fastchat_python_and_the_terminal_too(pirate, submitted, monkeypatch):
    pirate.post("/v2/models/test/generate", {"text_input": "hi"})
    pirate.post("/worker_generate", {"prompt": "hi"})
    llm = LLM("pirate")
    llm.get_default_sampling_params().stop.append("only in this copy")
    llm.chat(HI, use_tqdm=False)
    llm.shutdown()
    monkeypatch.setattr("sys.stdin", io.StringIO("hi\n"))
    assert main(["chat", "pirate"]) == 0
    read = attrgetter("temperature", "top_k", "stop", "max_tokens", "repetition_penalty", "penalty_window")
    assert [read(message.params) for message in submitted] == [(0.25, 3, ["a", "b"], 1, 1.5, 64)] * 4


def test_a_chat_that_is_embedded_gets_no_stored_text(store):
    with serve_in_thread(EngineConfig(model="pirate", convert="embed")) as server:
        reply = server.post("/v1/embeddings", {"model": "test", "messages": HI, "add_generation_prompt": True})[1]
        bare = server.llm.get_tokenizer().encode(chatml(("user", "hi")), add_special_tokens=False)
    assert reply["usage"]["prompt_tokens"] == len(bare.ids)


async def test_a_model_that_is_made_to_embed_says_so_before_it_is_loaded(store):
    slots = [Slot(EngineConfig(model="pirate", convert=convert)) for convert in ("auto", "embed")]
    assert [(await describe(slot)).capabilities[0] for slot in slots] == ["completion", "embedding"]


def test_a_requests_own_system_text_replaces_the_stored_one(pirate, submitted):
    messages = [{"role": "system", "content": "No."}, *HI]
    pirate.ollama.chat("test", messages)
    pirate.ollama.generate("test", "hi", system="No.")
    pirate.client.chat.completions.create(model="test", messages=messages)
    assert prompts(pirate, submitted) == [chatml(("system", "No."), *STORED_TURNS, ("user", "hi"))] * 3


def test_raw_prompts_get_no_stored_text_and_a_context_gets_the_messages_once(pirate, submitted):
    pirate.ollama.generate("test", "hi", raw=True)
    pirate.client.completions.create(model="test", prompt="hi")
    pirate.ollama.generate("test", "more", context=pirate.ollama.generate("test", "hi").context)
    *raw, _, continued = prompts(pirate, submitted)
    assert (raw, continued.count("Gold?")) == (["hi", "hi"], 1)


def test_parameters_are_the_defaults_of_both_protocols(pirate, submitted):
    pirate.ollama.chat("test", HI, options={"top_k": 5})
    pirate.client.chat.completions.create(model="test", messages=HI, extra_body={"top_k": 5})
    pirate.client.completions.create(model="test", prompt="hi", extra_body={"top_k": 5})
    expected = {"temperature": 0.25, "top_k": 5, "stop": ["a", "b"], "max_tokens": 1}
    expected |= {"repetition_penalty": 1.5, "penalty_window": 64}
    assert [{name: getattr(each.params, name) for name in expected} for each in submitted] == [expected] * 3


def test_v1_takes_the_name_that_ollamas_listing_gives(pirate):
    listed = pirate.ollama.list().models[0].model
    assert pirate.client.chat.completions.create(model=listed, messages=HI).model == "test"
    assert pirate.client.models.retrieve(listed).id == "test"


def test_show_gives_the_modelfile_and_the_form_that_is_loaded(pirate, files):
    shown = pirate.ollama.show("test")
    assert shown.parameters.splitlines()[1:4] == ["top_k 3", 'stop "a"', 'stop "b"']
    assert 'MESSAGE assistant """Aye."""' in shown.modelfile
    assert (shown.details.format, shown.details.quantization_level) == ("gguf", "INT8")
    assert shown.modelinfo["general.parameter_count"] == files["parameters"]


def test_the_operators_settings_win_over_the_modelfiles(store, submitted):
    config = EngineConfig(model="pirate", quantization="none", override_generation_config={"temperature": 0.5})
    with serve_in_thread(config) as server, ollama.Client(server.url) as client:
        client.chat("test", HI)
        server.client.chat.completions.create(model="test", messages=HI)
        assert client.show("test").details.quantization_level == "F32"
    assert [(each.params.temperature, each.params.top_k) for each in submitted] == [(0.5, 3)] * 2


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        ({"template": ALPACA}, "TEMPLATE .* --chat-template"),
        ({"template": "{{ .Prompt }}"}, "TEMPLATE .* --chat-template"),
        ({"template": CHATML.replace("<|im_end|>", "<|endoftext|>")}, r"\(<\|im_end\|>\)"),
        ({"template": '{{ if eq .Role "user" }}<|im_start|>human\n{{ end }}<|im_end|><|im_start|>assistant'}, "user"),
        ({"params": {"typical_p": 0.5}}, "PARAMETER .* typical_p"),
        ({"params": {"temperature": "hot"}}, "PARAMETER .* temperature"),
        ({"messages": {"role": "user"}}, "messages"),
    ],
)
def test_what_cannot_be_honoured_stops_the_start(tmp_path, monkeypatch, files, layers, words):
    add_to_store(tmp_path, "odd", model=files["chat"].read_bytes(), **layers)
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    with pytest.raises(CheckpointError, match=words):
        AsyncLLM(EngineConfig(model="odd")).shutdown()


@pytest.mark.parametrize(("config", "chat_template"), [({}, "{{ messages[0].content }}"), ({"renderer": "own"}, None)])
def test_another_template_is_no_obstacle_if_it_is_replaced(tmp_path, monkeypatch, files, config, chat_template):
    add_to_store(tmp_path, "odd", config, model=files["chat"].read_bytes(), template=ALPACA)
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    llm = AsyncLLM(EngineConfig(model="odd"), chat_template=chat_template)
    llm.shutdown()
    assert ("<|im_start|>" in llm.prompts.chat.source) == (chat_template is None)


@pytest.mark.parametrize(("template", "status"), [(ALPACA, 400), ("{{ .Prompt }}", 200)])
def test_with_only_a_go_template_no_prompt_runs_without_it(tmp_path, monkeypatch, files, template, status):
    add_to_store(tmp_path, "old", model=files["bare"].read_bytes(), template=template)
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    body = {"model": "test", "prompt": "hi", "stream": False, "options": {"num_predict": 1}}
    with serve_in_thread(EngineConfig(model="old")) as server:
        given, reply = server.post("/api/generate", body)
        assert (given, "--chat-template" in reply.get("error", "")) == (status, status == 400)
        assert server.post("/api/generate", body | {"raw": True})[0] == 200


@pytest.mark.full
def test_replicas_keep_the_modelfile_too(pirate):
    expected = pirate.ollama.chat("test", HI).prompt_eval_count
    with serve_command("pirate", "--data-parallel-size", 2, "--threads", 1) as replicas:
        usage = replicas.client.chat.completions.create(model="pirate", messages=HI).usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (expected, 1)


@pytest.mark.full
@pytest.mark.ollama
def test_our_prompts_are_those_of_ollamas_own_server(tmp_path, monkeypatch, files, submitted):
    modelfile = f'FROM {files["chat"]}\nTEMPLATE """{CHATML}"""\nSYSTEM Say arr.\nPARAMETER num_predict 1\n'
    modelfile += "MESSAGE user Gold?\nMESSAGE assistant Aye.\n"
    requests = [
        ("/api/chat", {"messages": HI}),
        ("/api/chat", {"Messages": [{"ROLE": "User", "Content": "a"}, *HI]}),
        ("/api/generate", {"Prompt": "hi", "system": "No."}),
        ("/v1/chat/completions", {"messages": HI}),
    ]
    with real_ollama(tmp_path) as real:
        real.create("test", modelfile)
        rendered = [real.post(path, body | {"model": "test", "_debug_render_only": True}) for path, body in requests]
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    with serve_in_thread(EngineConfig(model="test")) as server:
        for path, body in requests:
            server.request("POST", path, body | {"model": "test"})
        assert prompts(server, submitted) == [reply["_debug_info"]["rendered_template"] for _, reply in rendered]
