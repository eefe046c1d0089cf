"""A stage takes a `Setting`, and yields rows of figures as it gets them. A row with `passed` false fails the stage."""

from typing import NamedTuple


class Stage(NamedTuple):
    function: str  # `module:name`, in this package
    seconds: int  # its share of the time
    summary: str


# Early stages have time to compile the kernels, which later ones find in Triton's cache.
STAGES = {
    "kernels": Stage("kernels:run", 105, "each kernel against plain PyTorch"),
    "model": Stage("model:run", 35, "a small random model against transformers, eager and with graphs"),
    "memory": Stage("memory:run", 65, "one rank of Qwen2-72B GPTQ under a cap of 23.5 GiB"),
    "serve-7b": Stage("serving:serve_7b", 40, "the server on intent and chat, with Qwen2-7B's shapes"),
    "baseline": Stage("baseline:run", 35, "the same model and prompts in transformers' batched generation"),
    "serve-72b": Stage("serving:serve_72b", 75, "the server on intent and chat, with the whole Qwen2-72B int4's"),
    "peaks": Stage("peaks:run", 60, "each kernel's share of the card's peak, block sizes, and PyTorch's own kernels"),
    "steps": Stage("steps:run", 30, "whole steps' share of the card's peak"),
    "crowd": Stage("crowd:run", 20, "whether an answer is the same alone and in a crowd"),
    "families": Stage("families:run", 55, "tiny hybrids, mixtures and an encoder, with graphs, drafts and adapters"),
}
