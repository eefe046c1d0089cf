"""llama.cpp as an oracle: its converter, its quantiser, its tokenizers, and what it computes from a GGUF file.

The converter has a gguf package of its own, and the library aborts at what it dislikes, so each runs in another
process. Both processes live as long as the tests do, and import what they need once. Mark such tests `full`.
"""

import ctypes
import functools
import multiprocessing
import os
import runpy
import sys
import types
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from tests.support.servers.peers import llama_cpp_library, llama_cpp_source

_LOG_ERROR = 4
_workers = {}


def convert(folder, path, kind="F32", *, own_vocabulary=False, **options):
    """Writes the checkpoint in `folder` as GGUF, and returns `path`. `kind` is F32, F16, BF16 or Q8_0.

    The tokenizer is written as byte-level BPE, which `tiny_tokenizer` is, whatever the family usually has. With
    `own_vocabulary` it is written in the family's own way. `options` are the converter's, such as `fuse_gate_up_exps`.
    """
    _call("converter", _convert, Path(folder), Path(path), kind, own_vocabulary, options)
    return path


def convert_adapter(folder, base, path, kind="f32"):
    """Writes PEFT's adapter in `folder`, for the checkpoint in `base`, as GGUF. Returns `path`."""
    _call("converter", _convert_adapter, [str(folder), f"--base={base}", f"--outfile={path}", f"--outtype={kind}"])
    return path


def convert_vocabulary(folder, path):
    """Writes only the settings and the tokenizer, and returns `path`."""
    _call("converter", _convert, Path(folder), Path(path), "F32", True, {}, "write_vocab")
    return path


def quantize(source, path, kind):
    """Every matrix whose rows allow it becomes `kind`, such as IQ4_XS or Q2_K. Returns `path`."""
    _call("library", _quantize, source, path, kind)
    return path


def logits(path, token_ids, *, context=0):
    """float32 [tokens, vocabulary], with keys and values in float32. `context` matters to some kinds of RoPE."""
    return _call("library", _evaluate, path, list(token_ids), "logits", context)


def hidden_states(path, token_ids):
    """float32 [tokens, hidden size], before any pooling."""
    return _call("library", _evaluate, path, list(token_ids), "hidden", 0)


def pooled(path, token_ids):
    """The embedding by the file's own pooling, not normalised; or a reranker's scores."""
    return _call("library", _evaluate, path, list(token_ids), "pooled", 0)


def tokenize(path, texts, *, add_special=False):
    """The ids of each text. Special tokens that it spells are read as such."""
    return _call("library", _tokenize, path, list(texts), add_special)


def end_tokens(path):
    """The ids that end a reply."""
    return _call("library", _end_tokens, path)


def _call(worker, function, *arguments):
    if worker not in _workers:
        _workers[worker] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    try:
        return _workers[worker].submit(function, *arguments).result()
    except BrokenExecutor:
        del _workers[worker]
        raise


@functools.cache
def _conversion():
    source = llama_cpp_source()
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    import conversion

    return conversion


def _convert(folder, path, kind, own_vocabulary, options, write="write"):
    conversion = _conversion()
    import gguf
    import torch

    file_type = gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"]
    settings = conversion.ModelBase.load_hparams(folder, False)
    architecture = conversion.get_model_architecture(settings, conversion.ModelType.TEXT)
    with torch.inference_mode():
        model_class = conversion.get_model_class(architecture)
        model_class.no_mtp = options.pop("no_mtp", False)  # for a checkpoint without its family's draft layers
        model = model_class(folder, file_type, path, **options)
        model = getattr(model, "impl", model)  # Mistral 3 hands its work to another class
        name_by_hash = model.get_vocab_base_pre

        def name_of_tokenizer(tokenizer):
            try:
                return name_by_hash(tokenizer)
            except NotImplementedError:  # it knows only published ones
                return "gpt-2"

        model.get_vocab_base_pre = name_of_tokenizer if own_vocabulary else lambda tokenizer: "gpt-2"
        if not own_vocabulary:
            model.set_vocab = model._set_vocab_gpt2
        getattr(model, write)()


def _convert_adapter(arguments):
    _conversion()
    sys.argv[1:] = arguments
    runpy.run_path(str(llama_cpp_source() / "convert_lora_to_gguf.py"), run_name="__main__")


@functools.cache
def _library():
    """llama-cpp-python's declarations of the C functions, without the rest of that package."""
    os.environ["LLAMA_CPP_LIB_PATH"] = str(llama_cpp_library())
    package = types.ModuleType("llama_cpp")
    package.__path__ = [str(llama_cpp_source().parents[1] / "llama_cpp")]
    sys.modules["llama_cpp"] = package
    from llama_cpp import llama_cpp as library

    def log(level, text, _):
        if level == _LOG_ERROR:
            sys.stderr.write(text.decode(errors="replace"))

    library.log_callback = library.llama_log_callback(log)  # it must outlive this call
    library.llama_log_set(library.log_callback, None)
    library.llama_backend_init()
    return library


@contextmanager
def _model(path, vocabulary_only=False):
    library = _library()
    settings = library.llama_model_default_params()
    settings.vocab_only = vocabulary_only
    model = library.llama_model_load_from_file(os.fsencode(path), settings)
    assert model, f"llama.cpp cannot load {path}"
    try:
        yield model
    finally:
        library.llama_model_free(model)


def _quantize(source, path, kind):
    library = _library()
    settings = library.llama_model_quantize_default_params()
    settings.ftype = getattr(library, f"LLAMA_FTYPE_MOSTLY_{kind}")
    settings.pure = True
    settings.nthread = 1
    assert library.llama_model_quantize(os.fsencode(source), os.fsencode(path), ctypes.byref(settings)) == 0


def _evaluate(path, token_ids, wanted, context_length):
    library = _library()
    settings = library.llama_context_default_params()
    settings.n_batch = settings.n_ubatch = max(len(token_ids), 32)
    settings.n_ctx = max(context_length, settings.n_batch)
    settings.n_threads = settings.n_threads_batch = 1
    settings.type_k = settings.type_v = library.GGML_TYPE_F32
    settings.flash_attn_type = library.LLAMA_FLASH_ATTN_TYPE_DISABLED
    settings.embeddings = wanted != "logits"
    if wanted == "hidden":
        settings.pooling_type = library.LLAMA_POOLING_TYPE_NONE

    with _model(path) as model:
        context = library.llama_init_from_model(model, settings)
        assert context, f"llama.cpp cannot run {path}"
        batch = library.llama_batch_init(len(token_ids), 0, 1)
        batch.n_tokens = len(token_ids)
        for position, token_id in enumerate(token_ids):
            batch.token[position] = token_id
            batch.pos[position] = position
            batch.n_seq_id[position] = 1
            batch.seq_id[position][0] = 0
            batch.logits[position] = True
        assert library.llama_decode(context, batch) == 0
        result = _read_result(model, context, wanted, len(token_ids)).copy()
        library.llama_batch_free(batch)
        library.llama_free(context)
    return result


def _read_result(model, context, wanted, tokens):
    library = _library()
    if wanted == "logits":
        width = library.llama_vocab_n_tokens(library.llama_model_get_vocab(model))
        return np.ctypeslib.as_array(library.llama_get_logits(context), (tokens, width))
    width = library.llama_model_n_embd_out(model)
    if wanted == "hidden":
        return np.ctypeslib.as_array(library.llama_get_embeddings(context), (tokens, width))
    if library.llama_pooling_type(context) == library.LLAMA_POOLING_TYPE_RANK:
        width = library.llama_model_n_cls_out(model)
    return np.ctypeslib.as_array(library.llama_get_embeddings_seq(context, 0), (width,))


def _tokenize(path, texts, add_special):
    library = _library()
    results = []
    with _model(path, vocabulary_only=True) as model:
        vocabulary = library.llama_model_get_vocab(model)
        for text in texts:
            data = text.encode()
            ids = (library.llama_token * (3 * len(data) + 8))()
            count = library.llama_tokenize(vocabulary, data, len(data), ids, len(ids), add_special, True)
            results.append(ids[:count])
    return results


def _end_tokens(path):
    library = _library()
    with _model(path, vocabulary_only=True) as model:
        vocabulary = library.llama_model_get_vocab(model)
        every_id = range(library.llama_vocab_n_tokens(vocabulary))
        return {token_id for token_id in every_id if library.llama_vocab_is_eog(vocabulary, token_id)}
