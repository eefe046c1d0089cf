"""ModelStreamInfer, through tritonclient."""

import math

import grpc
import pytest
import tritonclient.grpc as triton_grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from tests.support.servers.server import is_idle, wait_until
from tests.support.servers.triton import Stream, inputs, text_of

FOR_EVER = {"text_input": "a", "sampling_parameters": {"max_tokens": 8000}}


def test_the_final_flag_rides_on_the_last_text(either, script):
    script.say("Hello", " world", step_seconds=0.06)
    options = {"request_id": "r", "enable_empty_final_response": True}
    with Stream(either.grpc_address) as stream:
        responses = stream.ask(options=options, text_input="a", stream=True, return_finish_reason=True)
    assert (text_of(responses), responses[-1]["finish_reason"]) == ("Hello world", [b"stop"])
    assert len(responses) > 1
    assert {response["id"] for response in responses} == {"r"}


def test_extra_outputs_have_their_types(either):
    switches = ("finish_reason", "cumulative_logprob", "logprobs", "num_input_tokens", "num_output_tokens")
    with Stream(either.grpc_address) as stream:
        (response,) = stream.ask(text_input="añ", **{f"return_{name}": True for name in switches})
    assert math.isnan(*response.pop("cumulative_logprob"))
    assert response == {
        "text_output": ["añok".encode()],
        "finish_reason": [b"stop"],
        "logprobs": [b"null"],
        "num_input_tokens": [3],
        "num_output_tokens": [2],
        "id": "",
        "final": True,
    }


def test_requested_outputs_filter_the_response_and_switch_nothing_on(either):
    wanted = [triton_grpc.InferRequestedOutput(name) for name in ("finish_reason", "logprobs")]
    with Stream(either.grpc_address) as stream:
        (response,) = stream.ask(options={"outputs": wanted}, text_input="a", return_finish_reason=True)
    assert response == {"finish_reason": [b"stop"], "id": "", "final": True}


def test_parameters_sample_and_tritons_own_do_not(either, script):
    script.say(end="ok")
    options = {"parameters": {"max_tokens": 3, "temperature": "0.5", "ignore_eos": False}, "timeout": 10**9}
    with Stream(either.grpc_address) as stream:
        assert text_of(stream.ask(options=options, text_input="a")) == "aokokok"


def test_one_stream_carries_many_requests_and_outlives_the_clients_close(either, script):
    script.say(end="ok", step_seconds=0.005)
    texts = dict.fromkeys(map(str, range(1, 21)), "")
    with Stream(either.grpc_address) as stream:
        for name in texts:
            sampling = {"max_tokens": name}
            stream.send(options={"request_id": name}, text_input="a", stream=True, sampling_parameters=sampling)
        stream.client.stop_stream()
        unfinished = len(texts)
        while unfinished:
            response = stream.next()
            texts[response["id"]] += text_of([response])
            unfinished -= response["final"]
    assert texts == {name: "ok" * int(name) for name in texts}


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        ({"model": "other", "text_input": "a"}, "other"),
        ({"text_input": ""}, "at least one token"),
        ({"text_input": b"\xff"}, "not UTF-8"),
        ({"text_input": True}, "BOOL"),
        ({"text_input": "a", "colour": "red"}, "colour"),
        ({"text_input": "a", "sampling_parameters": {"top_p": 7}}, "top_p is wrong: Expected `float` <= 1"),
        ({"text_input": "a", "options": {"outputs": [triton_grpc.InferRequestedOutput("sound")]}}, "sound"),
    ],
)
def test_an_error_leaves_the_stream_open(either, request_, words):
    with Stream(either.grpc_address) as stream:
        with pytest.raises(InferenceServerException, match=words):
            stream.ask(**request_)
        assert text_of(stream.ask(text_input="a")) == "aok"


def test_an_error_ends_the_stream_on_request(either):
    with Stream(either.grpc_address, {"triton_grpc_error": "true"}) as stream:
        with pytest.raises(InferenceServerException, match="at least one token") as caught:
            stream.ask(text_input="")
        assert caught.value.status() == "StatusCode.INVALID_ARGUMENT"


def test_inputs_may_come_as_typed_contents_and_raw_ones_are_checked(server, submitted):
    def request(**fields):
        message = service_pb2.ModelInferRequest(model_name="test", id="r", **fields)
        message.parameters["temperature"].double_param = 0.5
        message.inputs.add(name="text_input", datatype="BYTES", shape=[1]).contents.bytes_contents.append(b"a")
        message.inputs.add(name="stream", datatype="BOOL", shape=[1]).contents.bool_contents.append(False)
        return message

    with grpc.insecure_channel(server.grpc_address) as channel:
        infer = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer
        (good,) = infer(iter([request()]))
        (cut,) = infer(iter([request(raw_input_contents=[b"\x09\0\0\0a", b"\0"])]))
        (short,) = infer(iter([request(raw_input_contents=[b"\0"])]))
    assert good.infer_response.raw_output_contents == [b"\x03\0\0\0aok"]
    assert submitted[0].params.temperature == 0.5
    assert ("4-byte length" in cut.error_message, "1 entries for 2 inputs" in short.error_message) == (True, True)
    assert (cut.infer_response.id, cut.infer_response.parameters["triton_final_response"].bool_param) == ("r", True)


def test_cancelling_the_stream_aborts_all_its_requests(server, script, caplog):
    script.say_for_ever()
    with Stream(server.grpc_address) as stream:
        stream.send(**FOR_EVER, stream=True)
        stream.send(**FOR_EVER, stream=False)
        wait_until(lambda: server.llm.stats.running == 2)
    wait_until(lambda: is_idle(server.llm))
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_unary_inference_is_refused_as_for_any_decoupled_model(either):
    with triton_grpc.InferenceServerClient(either.grpc_address) as client:
        with pytest.raises(InferenceServerException, match="decoupled") as caught:
            client.infer("test", inputs(text_input="a"))
        assert caught.value.status() == "StatusCode.UNIMPLEMENTED"
