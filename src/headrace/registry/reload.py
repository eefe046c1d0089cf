"""Moves names to new weights or settings while the server runs."""

from collections.abc import Sequence
from dataclasses import replace

from headrace.errors import ConfigError, HeadraceError
from headrace.registry.model import Model
from headrace.registry.registry import Registry
from headrace.registry.slot import Slot, download
from headrace.tasks import on_own_thread


async def serve_instead(registry: Registry, wanted: Sequence[Model]) -> None:
    """Make these the given models. One that cannot load keeps what it had, and the error says so."""
    async with registry.changing:
        _make_ready_for(registry, wanted)
        faults = []
        chosen: list[Model] = []
        for model in wanted:
            try:
                chosen.append(await _move(registry, model))
            except HeadraceError as error:
                faults.append(f"{model.names[0]}: {error}")
                chosen += filter(None, [_predecessor(registry, model)])
        names = {name for model in chosen for name in model.names}
        bases = names.union(*(model.names for model in registry.models if model not in registry.given))
        adapters = [model for model in registry.given if model.parent in bases and names.isdisjoint(model.names)]
        registry.give([*chosen, *(model for model in adapters if not model.is_configured)])
    if faults:
        raise ConfigError("; ".join(faults))


async def read_again(registry: Registry) -> None:
    """What SIGHUP does."""
    await registry.refresh()
    await serve_instead(registry, await on_own_thread(registry.read_wanted))


async def renew(registry: Registry, name: str) -> None:
    """Move one name to its settings and files as they are now. It may be a new one."""
    await registry.refresh()
    async with registry.changing:
        wanted = await on_own_thread(registry.read_wanted)
        _make_ready_for(registry, wanted)
        for model in wanted:
            if name in model.names:
                await _move(registry, model)


def _make_ready_for(registry: Registry, wanted: Sequence[Model]) -> None:
    if len({model.slot for model in wanted}) > 1:
        registry.loader.expect_several()


async def _move(registry: Registry, model: Model) -> Model:
    """The new engine loads beside the old, which then ends with its last request. Gives the model that now serves."""
    old = _predecessor(registry, model)
    if slot := await _reusable_slot(registry, model.slot):
        slot.pin_files = model.slot.pin_files
        slot.stays = model.slot.stays
        model.slot = slot
        if slot not in registry.loader.claims:
            slot.forget_files()
    if model.slot.on_demand:
        await download(model.slot)
    if old and old.slot is model.slot and old.attachment == model.attachment:
        old.names = model.names
        return old

    model.slot.name = model.names[0]
    if old and old.slot.llm and not model.slot.metrics and _is_last_name_on_its_engine(registry, old):
        model.slot.succeed(old.slot)
    await _prepare(registry, model, old)
    if old is None:
        registry.give([*registry.given, model])
    else:
        registry.give(_successor(each, old, model) for each in registry.given)
    return model


async def _prepare(registry: Registry, model: Model, old: Model | None) -> None:
    loader = registry.loader
    is_in_use = old is not None and old.slot in loader.claims
    if is_in_use or (not model.slot.on_demand and await loader.has_room_for(model.slot)):
        try:
            await loader.lease(model, beside=old.slot if old else None)
        except BaseException:
            if model.slot not in registry.slots:  # it loads all the same if the caller left, or an attachment failed
                loader.retire(model.slot)
            raise


def _is_last_name_on_its_engine(registry: Registry, model: Model) -> bool:
    """But for its adapters, which move with it."""
    return all(each is model or each.parent or each.slot is not model.slot for each in registry.given)


def _successor(each: Model, old: Model, new: Model) -> Model:
    if each is old:
        return new
    adapts_it = each.parent in old.names and each.version == old.version
    return replace(each, slot=new.slot) if adapts_it and each.slot is not new.slot else each


def _predecessor(registry: Registry, model: Model) -> Model | None:
    rivals = (each for each in registry.given if each.version == model.version)
    return next((each for each in rivals if not set(each.names).isdisjoint(model.names)), None)


async def _reusable_slot(registry: Registry, wanted: Slot) -> Slot | None:
    for slot in dict.fromkeys(model.slot for model in registry.given):
        is_alike = slot.has_settings_of(wanted) and slot.on_demand == wanted.on_demand
        if is_alike and (slot.llm is None or not await on_own_thread(slot.is_out_of_date)):
            return slot
    return None
