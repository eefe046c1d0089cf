"""From the front's first message to an engine: its back end, and what guesses for it."""

import logging

from headrace.backends.interface import BackendInfo, Progress
from headrace.backends.load import load_backend
from headrace.engine.drafts.draft_model import DraftModel
from headrace.engine.drafts.drafter import Drafter
from headrace.engine.drafts.lookup import Lookup
from headrace.engine.engine import Engine
from headrace.engine.messages import Ready, Start
from headrace.errors import HeadraceError

logger = logging.getLogger(__name__)


def start_engine(start: Start, progress: Progress) -> tuple[Engine, Ready]:
    draft_engine = _load_draft(start)  # first, since the model's cache may take all the memory that is left
    backend = load_backend(start.config, start.model_path, start.tokenizer_size, progress)
    engine = Engine(start.config, backend, start.pinned, own_adapter=start.own_adapter)
    drafters = _choose_drafters(start, backend.info, draft_engine)
    if drafters:
        engine.speculate(drafters, start.speculation.longest_draft)
    return engine, _ready(engine, drafters, start)


def _load_draft(start: Start) -> Engine | None:
    source = start.speculation.draft
    if source is None:
        return None
    try:
        backend = load_backend(source.config, source.model_path, start.tokenizer_size, lambda done, total: None)
        return Engine(source.config, backend)
    except HeadraceError as error:
        logger.warning("Ignoring the draft model: %s", error)
        return None


def _choose_drafters(start: Start, info: BackendInfo, draft_engine: Engine | None) -> list[Drafter]:
    speculation = start.speculation
    if not (info.generates and info.max_draft):
        if speculation.is_on or draft_engine:
            logger.warning("Ignoring speculation for %s, which takes no drafts", start.config.model)
        return []
    lookup = Lookup(speculation.shortest_match, speculation.longest_match)
    if draft_engine:
        if _can_draft_for(info, draft_engine.info):
            return [lookup, DraftModel(draft_engine)]
        logger.warning("Ignoring the draft model: it cannot write all of the model's tokens")
    is_on = not info.on_gpu if speculation.is_on is None else speculation.is_on
    return [lookup] if is_on else []


def _can_draft_for(model: BackendInfo, draft: BackendInfo) -> bool:
    return draft.generates and (draft.vocabulary_size or 0) >= (model.vocabulary_size or 0)


def _ready(engine: Engine, drafters: list[Drafter], start: Start) -> Ready:
    info = engine.info
    return Ready(
        max_model_len=engine.max_model_len,
        kv_capacity_tokens=info.page_count * info.page_size,
        description=info.description,
        vocabulary_size=info.vocabulary_size,
        on_gpu=info.on_gpu,
        generates=info.generates,
        pooling=info.pooler.pooling if info.pooler else None,
        needs_landmarks=bool(engine.cache.memories),
        has_draft_model=any(isinstance(drafter, DraftModel) for drafter in drafters),
        adapter_places=0 if start.own_adapter else info.adapter_places,
        instruction_sets=info.instruction_sets,
    )
