"""What holds whichever way a request comes in."""

import http.client
import itertools
import json
import re
import time

import grpc
import ollama
import psutil
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.support.backends.scripted import BACKEND, TEMPLATE, ScriptedModel
from tests.support.models.toy_tokenizers import BOS, byte_level
from tests.support.servers.fastchat import listed_models, program
from tests.support.servers.server import REAL_MODEL, free_port, serve_command, serve_in_thread, wait_until
from tests.support.servers.triton import CONFIG, Stream, add_model, events, real_triton, text_of

QUESTION = [{"role": "user", "content": "Name three rivers of Europe, and say where each one ends."}]


def test_the_same_prompt_gives_the_same_tokens_through_each_and_is_computed_once(real_folder, tmp_path):
    from transformers import AutoTokenizer

    prompt = AutoTokenizer.from_pretrained(real_folder).apply_chat_template(
        QUESTION, add_generation_prompt=True, tokenize=False
    )
    greedy = {"temperature": 0, "max_tokens": 20}
    tensors = {"text_input": prompt, "stream": True, "sampling_parameters": json.dumps(greedy)}
    add_model(tmp_path / "models", "test", {"model": REAL_MODEL})
    answers, grpc_port = {}, free_port()

    with program("controller", tmp_path) as controller:
        address = ["--controller-address", controller.url]
        with (
            serve_command("--model-repository", tmp_path / "models", "--grpc-port", grpc_port, *address) as server,
            program("openai_api_server", tmp_path, *address) as gateway,
            ollama.Client(server.url) as client,
        ):
            wait_until(lambda: listed_models(controller))
            with Stream(f"127.0.0.1:{grpc_port}") as stream:
                answers["grpc"] = text_of(stream.ask(**tensors))
            direct = server.client.chat.completions.create(model="test", messages=QUESTION, **greedy)
            relayed = gateway.client.chat.completions.create(model="test", messages=QUESTION, **greedy)
            chat = client.chat("test", QUESTION, options={"temperature": 0, "num_predict": 20})
            answers |= {"fastchat": relayed.choices[0].message.content, "ollama": chat.message.content}
            answers["http"] = server.post("/v2/models/test/generate", tensors)[1]["text_output"]
    with real_triton(tmp_path / "models", tmp_path) as inside, Stream(inside.grpc_address) as stream:
        answers["inside, grpc"] = text_of(stream.ask(**tensors))
        body = inside.request("POST", "/v2/models/test/generate_stream", tensors)[1]
        answers["inside, http"] = "".join(event["text_output"] for event in events(body))

    assert answers == dict.fromkeys(answers, direct.choices[0].message.content)
    assert direct.usage.completion_tokens == relayed.usage.completion_tokens == chat.eval_count == 20
    assert direct.usage.prompt_tokens == relayed.usage.prompt_tokens == chat.prompt_eval_count
    assert direct.usage.prompt_tokens_details.cached_tokens == direct.usage.prompt_tokens - 1


@pytest.mark.parametrize("bos", [False, True])
def test_there_is_one_bos_or_none_on_every_route(tmp_path, submitted, bos):
    script = ScriptedModel(tmp_path, byte_level(bos), "{{ bos_token }}" * bos + TEMPLATE)
    hi, text = [{"role": "user", "content": "hi"}], "<s>" * bos + "<|user|>hi</s><|assistant|>"
    requests = [
        ("/v1/chat/completions", {"messages": hi}),
        ("/api/chat", {"model": "test", "messages": hi}),
        ("/api/generate", {"model": "test", "prompt": "hi"}),
        ("/api/generate", {"model": "test", "prompt": text, "raw": True}),
        ("/v2/models/test/generate", {"text_input": text}),
        ("/worker_generate", {"prompt": text}),
    ]
    with serve_in_thread(script.config()) as server:
        for path, body in requests:
            server.request("POST", path, body)
        ids = submitted[0].prompt
        assert ([message.prompt for message in submitted], ids.count(BOS)) == ([ids] * len(requests), bos)
        server.request("POST", "/api/generate", {"model": "test", "prompt": "hi", "context": ids})
        assert submitted[-1].prompt.count(BOS) == bos


TOKENS = 2000
WORD = "w" * 5000  # one token, so that each stream is far larger than a socket's buffers
SMALL_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.max_receive_message_length", -1)]  # one that does not grow
STALLING = {
    "/v2/models/test/generate_stream": {"text_input": "a", "stream": True, "max_tokens": TOKENS},
    "/api/generate": {"model": "test", "prompt": "a", "options": {"num_predict": TOKENS}},
    "/worker_generate_stream": {"prompt": "a", "max_new_tokens": TOKENS},
}


@pytest.fixture(scope="module")
def wordy(tmp_path_factory):
    tokenizer = byte_level()
    tokenizer.add_tokens([WORD])
    script = ScriptedModel(tmp_path_factory.mktemp("wordy"), tokenizer)
    script.say(end=WORD, step_seconds=0.001)
    port = free_port()
    with serve_command(
        script.folder, "--backend", BACKEND, "--served-model-name", "test", "--grpc-port", port
    ) as server:
        server.grpc_address, server.folder = f"127.0.0.1:{port}", script.folder
        yield server


def generated(server):
    lines = server.request("GET", "/metrics")[1].decode().splitlines()
    return float(next(line for line in lines if line.startswith("vllm:generation_tokens_total")).split()[-1])


def stall(server, start):
    """Start a stream that is not read, and see that it is generated to its end while others are served."""
    process, tokens = psutil.Process(server.process.pid), generated(server)
    memory = process.memory_info().rss
    started = start()
    assert server.post("/v2/models/test/generate", {"text_input": "a", "max_tokens": 1})[1]["text_output"] == f"a{WORD}"
    wait_until(lambda: time.sleep(0.05) or generated(server) == tokens + TOKENS + 1)
    # FastChat's frames repeat the text so far, so a queue of them would take hundreds of times the answer's size.
    assert process.memory_info().rss - memory < 10 * TOKENS * len(WORD)
    return started


@pytest.mark.parametrize("path", STALLING)
def test_a_client_that_stops_reading_holds_up_nobody_and_its_text_merges(wordy, path):
    with stall(wordy, lambda: wordy.post_without_reading(path, STALLING[path])) as connection:
        response = http.client.HTTPResponse(connection)
        response.begin()
        messages = re.split(b"[\n\0]+", response.read().replace(b"data: ", b""))[:-1]
    texts = [next(v for k, v in json.loads(m).items() if k in ("text", "text_output", "response")) for m in messages]
    if path == "/worker_generate_stream":
        texts = [later[len(earlier) :] for earlier, later in itertools.pairwise(["a", *texts])]
    assert "".join(texts) == WORD * TOKENS
    assert max(map(len, texts)) > len(WORD) * TOKENS / 10


def start_grpc_stream(channel):
    request = service_pb2.ModelInferRequest(model_name="test")
    request.parameters["max_tokens"].int64_param = TOKENS
    request.inputs.add(name="text_input", datatype="BYTES", shape=[1]).contents.bytes_contents.append(b"a")
    request.inputs.add(name="stream", datatype="BOOL", shape=[1]).contents.bool_contents.append(True)
    return service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(iter([request]))


def grpc_texts(call):
    return [reply.infer_response.raw_output_contents[0][4:] for reply in call]


def test_a_grpc_client_that_stops_reading_holds_up_nobody_and_its_text_merges(wordy):
    with grpc.insecure_channel(wordy.grpc_address, SMALL_WINDOW) as channel:
        texts = grpc_texts(stall(wordy, lambda: start_grpc_stream(channel)))
    assert b"".join(texts).decode() == WORD * TOKENS
    assert max(map(len, texts)) > len(WORD) * TOKENS / 10


def test_inside_triton_clients_that_stop_reading_hold_up_nobody(wordy, tmp_path):
    """There the unread responses wait in Triton's own buffers, and `send` still returns."""
    config = CONFIG + 'parameters { key: "REPORT_CUSTOM_METRICS" value { string_value: "true" } }'
    add_model(tmp_path / "models", "test", {"model": str(wordy.folder), "backend": BACKEND}, config)
    path = "/v2/models/test/generate_stream"
    with (
        real_triton(tmp_path / "models", tmp_path) as inside,
        inside.post_without_reading(path, STALLING[path]),
        grpc.insecure_channel(inside.grpc_address, SMALL_WINDOW) as channel,
    ):
        unread = start_grpc_stream(channel)
        wait_until(lambda: time.sleep(0.05) or generated(inside.metrics) == 2 * TOKENS)
        assert inside.post("/v2/models/test/generate", {"text_input": "a", "max_tokens": 1})[0] == 200
        assert b"".join(grpc_texts(unread)).decode() == WORD * TOKENS
