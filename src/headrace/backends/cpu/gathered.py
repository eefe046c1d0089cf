"""Lowers products in which each row meets only the matrices that it is routed to."""

from collections.abc import Sequence
from dataclasses import dataclass

from headrace.backends.cpu import kernels
from headrace.backends.cpu.builder import Builder, Source, Target


@dataclass
class _Job:
    """Matrices that want their input in one form."""

    form: kernels.MatrixLayout
    groups: list[kernels.Projections | None]


def gathered_linears(
    builder: Builder,
    routes: kernels.Routes,
    source: Source,
    targets_by_group: Sequence[Sequence[Target]],
    is_sorted: bool,
) -> list[kernels.GatheredLinear]:
    """Usually one operation. The sinks have a row for each slot of the routes, and so has a source that `is_sorted`."""
    jobs: list[_Job] = []
    for group, targets in enumerate(targets_by_group):
        for form, projections in builder.projections(targets):
            job = next((job for job in jobs if job.groups[group] is None and job.form.same_input_form(form)), None)
            if job is None:
                job = _Job(form, [None] * len(targets_by_group))
                jobs.append(job)
            job.groups[group] = projections
    return [kernels.GatheredLinear(routes, source.native(), is_sorted, job.groups) for job in jobs]
