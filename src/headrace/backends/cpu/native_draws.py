"""Draws and their answers, to and from the native sampler's form."""

from headrace.backends.cpu import kernels
from headrace.backends.interface import Draw, Drawn, TokenLogprobs


def to_native(draw: Draw, vocabulary: int) -> kernels.Draw:
    params = draw.params
    native = kernels.Draw()
    native.logprobs = draw.logprobs
    if draw.candidates:
        native.candidates = draw.candidates
    if draw.given is not None:
        native.given = draw.given
        return native
    if params.logit_bias:
        native.bias = list(params.logit_bias.items())
    if draw.reads_history:
        native.history, native.prompt_length = draw.penalized()
        native.repetition_penalty = params.repetition_penalty
        native.frequency_penalty = params.frequency_penalty
        native.presence_penalty = params.presence_penalty
    if draw.banned:
        native.banned = [token for token in draw.banned if token < vocabulary]  # a config may name any id as EOS
    if draw.allowed is not None:
        native.allow(draw.allowed)
    if params.temperature:
        native.temperature = params.temperature
        native.min_p = params.min_p
        native.top_k = min(params.top_k, vocabulary)
        native.top_p = params.top_p
        native.seed = draw.seed
        native.position = draw.position
    return native


def from_native(draw: Draw, result: kernels.Drawn) -> Drawn:
    if draw.logprobs is None:
        return Drawn(result.token)
    return Drawn(result.token, TokenLogprobs(result.logprob, result.rank, result.top_ids, result.top_logprobs))
