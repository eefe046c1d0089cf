"""Collects native operations, and the buffers that they pass rows in."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from headrace.backends.cpu import kernels
from headrace.backends.cpu.adapters import Adapters
from headrace.backends.cpu.weights import PackedMatrix, Weights
from headrace.models.blocks import Activation, Attention, Body, ClampedGate, LayerNorm, Linear, Model, Norm, Recurrent


@dataclass(frozen=True)
class Source:
    """The rows `norm(activation(gate) * buffer)`, or without a gate `norm(activation(buffer))`.

    They are worked out by the operation that reads them, and never stored.
    """

    buffer: kernels.Buffer
    gate: kernels.Buffer | None = None  # as wide as `buffer`, or one column for all
    activation: Activation | Literal["sigmoid", "tanh"] | None = None
    norm: Norm | None = None

    def native(self) -> kernels.RowSource:
        activation = None
        if isinstance(self.activation, ClampedGate):
            kind = kernels.ActivationKind.clamped_gate
            activation = kernels.Activation(kind, self.activation.limit, self.activation.slope)
        elif self.activation:
            activation = kernels.Activation(kernels.ActivationKind[self.activation])
        return kernels.RowSource(self.buffer, self.gate, activation, native_norm(self.norm) if self.norm else None)


@dataclass(frozen=True)
class Sink:
    """Where rows go, times `scale`."""

    buffer: kernels.Buffer
    scale: float = 1.0
    adds: bool = False  # to what the buffer holds

    def native(self) -> kernels.RowSink:
        return kernels.RowSink(self.buffer, self.scale, self.adds)


Target = tuple[Linear, Sink]


class Builder:
    """Each body is lowered by a function that reads a `Source` and writes a `Sink`.

    The two may be one buffer, so it reads all that it needs before it writes.
    """

    def __init__(self, model: Model, weights: Weights, max_rows: int, adapters: Adapters | None = None) -> None:
        self.weights = weights
        self.max_rows = max_rows
        self.ops: list[tuple[str, kernels.Op]] = []
        self._adapters = adapters
        self._buffers: dict[tuple[str, int, int], kernels.Buffer] = {}
        self._lasting: list[kernels.Buffer] = []
        self._last_to_remember = _last_to_remember(model)

    def add(self, name: str, op: kernels.Op) -> None:
        """The time of all operations with one name is added up."""
        self.ops.append((name, op))

    def buffer(self, role: str, width: int, rows: int | None = None) -> kernels.Buffer:
        """For use within one body. The next body that asks for this role and shape gets the same one."""
        rows = rows or self.max_rows
        if (role, rows, width) not in self._buffers:
            self._buffers[role, rows, width] = kernels.Buffer(rows, width)
        return self._buffers[role, rows, width]

    def lasting_buffer(self, width: int) -> kernels.Buffer:
        """A new one, for rows that later bodies read."""
        buffer = kernels.Buffer(self.max_rows, width)
        self._lasting.append(buffer)
        return buffer

    def remembered(self, body: Body, still_needed: Sequence[kernels.Buffer]) -> None:
        """The body has stored all that it remembers. If no later one stores anything, unwanted rows are dropped.

        Only the lasting buffers and those `still_needed` are of use after that.
        """
        if body is self._last_to_remember:
            buffers = dict.fromkeys([*self._lasting, *still_needed])
            self.add("keep_rows", kernels.KeepRows(list(buffers)))

    def add_linears(self, name: str, source: Source, targets: Sequence[Target]) -> None:
        for op in self.linears(source, targets):
            self.add(name, op)
        if self._adapters:
            sinks = {linear: sink.native() for linear, sink in targets}
            if low_rank := self._adapters.op_for(source.native(), sinks):
                self.add("adapters", low_rank)

    @contextmanager
    def fusing_mlp(self, name: str) -> Iterator[None]:
        """Around an MLP whose units nothing later reads. If it is just two products, they become one operation."""
        start = len(self.ops)
        yield
        match self.ops[start:]:
            case [(_, kernels.LinearOp() as up), (_, kernels.LinearOp() as down)] if kernels.FusedMlp.fits(up, down):
                self.ops[start:] = [(name, kernels.FusedMlp(up, down))]

    def add_transfer(self, name: str, source: Source, sink: Sink) -> None:
        self.add(name, kernels.Transfer(source.native(), sink.native()))

    def finish(self) -> kernels.Program:
        """After a run, the lasting buffers hold only the wanted rows."""
        if self._last_to_remember is None:
            self.add("keep_rows", kernels.KeepRows(self._lasting))
        return kernels.Program([op for _, op in self.ops])

    def linears(self, source: Source, targets: Sequence[Target]) -> list[kernels.Linear]:
        return [kernels.Linear(source.native(), projections) for _, projections in self.projections(targets)]

    def projections(self, targets: Sequence[Target]) -> list[tuple[kernels.MatrixLayout, kernels.Projections]]:
        """Grouped by the form in which their matrices want the input."""
        groups: dict[PackedMatrix, list[kernels.Projection]] = {}
        for linear, sink in targets:
            packed = self.weights[linear.weight]
            bias = [] if linear.bias is None else linear.bias.tolist()
            leader = next((other for other in groups if other.shares_input_with(packed)), packed)
            groups.setdefault(leader, []).append(kernels.Projection(packed.native, sink.native(), bias))
        return [(leader.layout, _native_projections(leader, group)) for leader, group in groups.items()]


def _native_projections(leader: PackedMatrix, group: list[kernels.Projection]) -> kernels.Projections:
    order = [] if leader.order is None else leader.order.tolist()
    gains = [] if leader.input_gains is None else leader.input_gains.tolist()
    return kernels.Projections(group, order, gains)


def native_norm(norm: Norm) -> kernels.Norm:
    bias = norm.bias.tolist() if isinstance(norm, LayerNorm) else []
    return kernels.Norm(norm.weight.tolist(), bias, norm.eps)


def _last_to_remember(model: Model) -> Body | None:
    if not model.is_causal:
        return None
    last: Body | None = None
    stored = set()
    for body in model.bodies:
        if isinstance(body, Attention) and body.key_values not in stored:
            stored.add(body.key_values)
            last = body
        elif isinstance(body, Recurrent):
            last = body
    return last
