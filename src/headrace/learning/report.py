"""An assessment as one page that needs nothing else."""

from importlib.resources import files

import jinja2

from headrace.learning.assessment import Assessment


def report(assessment: Assessment) -> str:
    page = files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["percent"] = "{:.1%}".format
    text = environment.from_string(page).render(assessment=assessment, evaluation=assessment.evaluation)
    return text.encode(errors="replace").decode()  # a file's name may hold bytes that are no text
