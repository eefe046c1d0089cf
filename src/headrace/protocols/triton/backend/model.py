"""The class that Triton calls. The engine has a process of its own, so this interpreter only carries messages."""

import asyncio
import json
import threading
from functools import partial
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils
import uvloop

from headrace.errors import EngineDeadError, InvalidRequestError, blaming
from headrace.llm.async_llm import AsyncLLM
from headrace.protocols.failures import to_failure
from headrace.protocols.triton import tensors
from headrace.protocols.triton.backend.metrics import Metrics
from headrace.protocols.triton.backend.responder import Responder
from headrace.protocols.triton.backend.sender import Sender
from headrace.protocols.triton.inference import infer
from headrace.protocols.triton.repository import read_adapters, read_engine_args
from headrace.settings.engine_args import engine_config

_CODES = {400: "INVALID_ARG", 503: "UNAVAILABLE"}


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config: Any) -> Any:
        declared = config.as_dict()
        for key, needed, add in (
            ("input", tensors.config_inputs(), config.add_input),
            ("output", tensors.config_outputs(), config.add_output),
        ):
            names = {tensor["name"] for tensor in declared.get(key, ())}
            for tensor in needed:
                if tensor["name"] not in names:
                    add(tensor)
        config.set_max_batch_size(0)
        config.set_model_transaction_policy({"decoupled": True})
        return config

    def initialize(self, args: dict[str, str]) -> None:
        self._name = args["model_name"]
        parameters = json.loads(args["model_config"]).get("parameters", {})
        switched_on = {name for name, value in parameters.items() if value["string_value"].lower() == "true"}
        self._unloads_when_dead = "ENABLE_VLLM_HEALTH_CHECK" in switched_on

        file = Path(pb_utils.get_model_dir()) / "model.json"
        gpu = args["model_instance_device_id"] if args["model_instance_kind"] == "GPU" else None
        engine_args = read_engine_args(file, gpu)
        sources = read_adapters(file, engine_args)
        with blaming(file):
            self._llm = AsyncLLM(engine_config(engine_args))
        try:
            self._adapters = uvloop.run(self._load_adapters(sources)) if sources else {}
        except BaseException:
            self._llm.shutdown()
            raise
        self._metrics = None
        if "REPORT_CUSTOM_METRICS" in switched_on and not engine_args.get("disable_log_stats"):
            self._metrics = Metrics(self._name, args["model_version"], self._llm.info.max_model_len)

        self._running: set[asyncio.Task[None]] = set()
        self._loop = uvloop.new_event_loop()
        self._sender = Sender(self._loop)
        self._thread = threading.Thread(target=self._loop.run_forever, name="headrace-loop", daemon=True)
        self._thread.start()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            self._loop.call_soon_threadsafe(self._start, Responder(request, self._sender))

    def is_ready(self) -> bool:
        return asyncio.run_coroutine_threadsafe(self._llm.check_health(), self._loop).exception() is None

    def finalize(self) -> None:
        asyncio.run_coroutine_threadsafe(self._stop(), self._loop).result()
        self._sender.close()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        if self._metrics:
            self._metrics.close()

    async def _load_adapters(self, sources: dict[str, str]) -> dict[str, AsyncLLM]:
        return {name: await self._llm.with_adapter(source) for name, source in sources.items()}

    def _start(self, responder: Responder) -> None:
        task = self._loop.create_task(self._answer(responder))
        self._running.add(task)
        self._sender.watch(responder.response_sender, task.cancel)
        task.add_done_callback(partial(self._finish, responder))

    async def _answer(self, responder: Responder) -> None:
        request = responder.read(self._llm.sampling_defaults)
        llm = self._adapters.get(request.lora_name) if request.lora_name else self._llm
        if llm is None:
            raise InvalidRequestError(f"this model has no adapter {request.lora_name[:200]!r}", "lora_name")
        summary = await infer(llm, request, responder.async_send)
        if self._metrics:
            self._sender.call(partial(self._metrics.record, summary))

    def _finish(self, responder: Responder, task: "asyncio.Task[None]") -> None:
        """Apart from `_answer`, which never runs if its task is cancelled first."""
        self._running.remove(task)
        if task.cancelled():
            responder.fail("Request was cancelled", "CANCELLED")
        elif isinstance(error := task.exception(), Exception):
            failure = to_failure(error)
            responder.fail(failure.message, _CODES.get(failure.status, "INTERNAL"))
            if isinstance(error, EngineDeadError) and self._unloads_when_dead:
                self._unloads_when_dead = False
                self._sender.call(partial(pb_utils.unload_model, self._name))

    async def _stop(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
        self._llm.shutdown()
