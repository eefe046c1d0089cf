"""Lowers mixtures of experts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from headrace.backends.cpu import kernels
from headrace.backends.cpu.builder import Builder, Sink, Source
from headrace.backends.cpu.gathered import gathered_linears
from headrace.backends.cpu.heavy_units import SplitMlp
from headrace.backends.cpu.mlp import unit_targets, units_of
from headrace.models.blocks import Experts, Mlp, Router


def add_experts(builder: Builder, mixture: Experts, splits: Mapping[Mlp, SplitMlp], source: Source, sink: Sink) -> None:
    routes = _add_router(builder, mixture.router, source)
    results = builder.buffer("results", mixture.experts[0].down.weight.shape[0], routes.max_slots)
    light_parts = [splits[expert].light if expert in splits else expert for expert in mixture.experts]
    heavy_parts = [splits[expert].heavy if expert in splits else None for expert in mixture.experts]
    _add_routed_mlps(builder, routes, light_parts, source, Sink(results))
    if any(heavy_parts):
        _add_routed_mlps(builder, routes, heavy_parts, source, Sink(results, adds=True))
    builder.add("experts_sum", kernels.SumRouted(routes, results, sink.native()))


def _add_routed_mlps(
    builder: Builder, routes: kernels.Routes, mlps: Sequence[Mlp | None], source: Source, sorted_sink: Sink
) -> None:
    units = units_of(builder, next(filter(None, mlps)), routes.max_slots)
    ups = [unit_targets(mlp, units) if mlp else [] for mlp in mlps]
    downs = [[(mlp.down, sorted_sink)] if mlp else [] for mlp in mlps]
    with builder.fusing_mlp("experts"):
        for op in gathered_linears(builder, routes, source, ups, is_sorted=False):
            builder.add("experts_gate_up", op)
        for op in gathered_linears(builder, routes, units, downs, is_sorted=True):
            builder.add("experts_down", op)


def _add_router(builder: Builder, router: Router, source: Source) -> kernels.Routes:
    count = router.logits.weight.shape[0]
    logits = builder.buffer("router", count)
    builder.add_linears("router", replace(source, norm=router.norm or source.norm), [(router.logits, Sink(logits))])
    rule = kernels.RoutingRule(
        is_softmax=router.scoring == "softmax",
        choice_bias=[0.0] * count if router.choice_bias is None else router.choice_bias.tolist(),
        normalizes=router.normalizes,
        gains=[1.0] * count if router.gains is None else router.gains.tolist(),
    )
    routes = kernels.Routes(count, router.top_k, builder.max_rows)
    builder.add("router", kernels.ChooseExperts(logits, rule, routes))
    return routes
