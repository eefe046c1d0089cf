"""One page that needs nothing else: the plot, the findings and the figures."""

from collections.abc import Mapping, Sequence

import jinja2

from headrace.bench.figures import Figures
from headrace.bench.plot import plot
from headrace.bench.tables import SUMMARY_COLUMNS, caveats, cell
from headrace.findings.evidence import Finding

_PAGE = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>headrace bench</title>
<style>
  body { font: 16px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 60rem; margin: 2rem auto;
         padding: 0 1rem; overflow-wrap: anywhere }
  h1 { margin-bottom: 0 }
  .wide { overflow-x: auto }
  svg { min-width: 40rem }
  section { border-left: 4px solid #0072b2; padding: .3rem 1rem; margin: .8rem 0 }
  section.problem { border-color: #d55e00; background: #fdf3ec }
  section.doubt { border-color: #999 }
  section p { margin: .2rem 0 }
  table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; white-space: nowrap }
  th, td { padding: .2rem .6rem; text-align: right; border-bottom: 1px solid #e5e5e5 }
  tr > :first-child { text-align: left }
</style>
<h1>headrace bench</h1>
<p>{{ description }}</p>
<div class="wide">{{ plot | safe }}</div>
{% for label, found in findings.items() %}
<h2>Findings for {{ label }}</h2>
{% for finding in found %}
<section class="{{ finding.kind }}">
  <p><strong>{{ "Problem: " if finding.kind == "problem" }}{{ finding.headline }}</strong></p>
  <p>{{ finding.detail }}</p>
  {% if finding.advice %}<p><em>{{ finding.advice }}</em></p>{% endif %}
</section>
{% endfor %}
{% endfor %}
<h2>Figures</h2>
<p>Latencies are medians: to the first token (TTFT), for each later token (TPOT) and to the last (E2EL).</p>
<div class="wide"><table>
  <tr>{% for heading in columns %}<th>{{ heading }}</th>{% endfor %}</tr>
  {% for level in levels %}
  <tr>{% for key in columns.values() %}<td>{{ cell(level[key]) }}</td>{% endfor %}</tr>
  {% endfor %}
</table></div>
{% for level in levels %}{% for caveat in caveats(level) %}
<p>{{ level.label }}, {{ level.max_concurrent_requests }} at once: {{ caveat }}</p>
{% endfor %}{% endfor %}
</html>
"""


def report(description: str, levels: Sequence[Figures], findings: Mapping[str, Sequence[Finding]]) -> str:
    page = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(_PAGE)
    return page.render(
        description=description,
        plot=plot(levels),
        findings=findings,
        levels=levels,
        columns=SUMMARY_COLUMNS,
        cell=cell,
        caveats=caveats,
    )
