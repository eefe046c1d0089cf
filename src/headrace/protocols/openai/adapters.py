"""vLLM's routes that load and unload adapters. The server lets only an operator get here."""

from headrace.errors import CheckpointError, InvalidRequestError
from headrace.limits import MAX_ADAPTER_NAME_CHARACTERS
from headrace.protocols.body import ModelRequest, read_request
from headrace.protocols.http import Exchange
from headrace.registry import Registry, adapters


class UnloadAdapterRequest(ModelRequest, kw_only=True):
    lora_name: str


class LoadAdapterRequest(UnloadAdapterRequest, kw_only=True):
    lora_path: str
    load_inplace: bool = False
    base_model_name: str | None = None


async def load_adapter(registry: Registry, exchange: Exchange) -> None:
    registry.check_is_alone("loading an adapter")
    request = await read_request(exchange, LoadAdapterRequest)
    name = request.lora_name
    if not (name.strip() and name.isprintable() and len(name) <= MAX_ADAPTER_NAME_CHARACTERS):
        raise InvalidRequestError(f"lora_name must be 1 to {MAX_ADAPTER_NAME_CHARACTERS} characters", "lora_name")
    try:
        await adapters.load(registry, name, request.lora_path, request.base_model_name, request.load_inplace)
    except CheckpointError as error:
        raise InvalidRequestError(str(error), "lora_path") from None
    await exchange.reply_text(f"Success: LoRA adapter '{name}' added successfully.")


async def unload_adapter(registry: Registry, exchange: Exchange) -> None:
    registry.check_is_alone("unloading an adapter")
    request = await read_request(exchange, UnloadAdapterRequest)
    await adapters.unload(registry, request.lora_name)
    await exchange.reply_text(f"Success: LoRA adapter '{request.lora_name}' removed successfully.")
