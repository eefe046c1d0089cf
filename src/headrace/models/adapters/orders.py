"""llama.cpp's converter reorders some rows and columns. An adapter may have one order, and its model the other."""

import numpy as np

from headrace.models.blocks import Attention, DeltaNet, Indices, Linear, Model, Origin
from headrace.models.load import DIALECTS


class Orders:
    def __init__(self, model: Model, gguf_architecture: str | None) -> None:
        """`gguf_architecture` is the adapter's, if it is a GGUF file."""
        # By the layer: for each row or column as the model stores it, where the adapter has it.
        self._rows: dict[str, Indices] = {}
        self._columns: dict[str, Indices] = {}
        adapter_pairs = _pairs_neighbours(gguf_architecture)
        for body in model.bodies:
            if isinstance(body, Attention) and adapter_pairs != _pairs_neighbours(model.gguf_architecture):
                self._move_turned_channels(body, adapter_pairs)
            elif isinstance(body, DeltaNet) and bool(gguf_architecture) != bool(model.gguf_architecture):
                self._move_value_heads(body, adapter_cycles=bool(gguf_architecture))

    def places_of(self, origin: Origin) -> tuple[Indices, Indices]:
        """The adapter's rows for a linear's outputs, and its columns for the inputs."""
        rows = origin.rows
        columns = origin.columns
        if origin.layer in self._rows:
            rows = self._rows[origin.layer][rows]
        if origin.layer in self._columns:
            columns = self._columns[origin.layer][columns]
        return rows, columns

    def _move_turned_channels(self, attention: Attention, adapter_pairs: bool) -> None:
        """GGUF has channels i and i + size / 2 of a head at 2i and 2i + 1."""
        size = attention.head_size
        in_gguf = np.arange(size).reshape(-1, 2).T.ravel()
        in_head = in_gguf if adapter_pairs else np.argsort(in_gguf)
        for origin in (*attention.query.origins, *attention.key_values.key.origins):
            rows = origin.rows
            order = self._rows.setdefault(origin.layer, np.arange(origin.shape[0]))
            order[rows] = rows - rows % size + in_head[rows % size]

    def _move_value_heads(self, net: DeltaNet, adapter_cycles: bool) -> None:
        """transformers has the value heads of one key head side by side, and GGUF cycles through the key heads."""
        numbers = np.arange(net.value_heads)
        key_head_of = numbers % net.key_heads if adapter_cycles else numbers * net.key_heads // net.value_heads
        heads = np.empty_like(numbers)
        heads[np.argsort(net.key_head_of, kind="stable")] = np.argsort(key_head_of, kind="stable")
        values = np.add.outer(heads * net.value_size, np.arange(net.value_size)).ravel()
        queries_and_keys = 2 * net.key_heads * net.key_size
        self._rows[_layer(net.qkv)] = np.concatenate([np.arange(queries_and_keys), queries_and_keys + values])
        self._rows[_layer(net.gate)] = values
        self._rows[_layer(net.decay)] = heads
        self._rows[_layer(net.strength)] = heads
        self._columns[_layer(net.output)] = values


def _pairs_neighbours(gguf_architecture: str | None) -> bool:
    return gguf_architecture is not None and DIALECTS[gguf_architecture].pairs_neighbours


def _layer(linear: Linear) -> str:
    return linear.origins[0].layer
