// The live plots. The server gives totals, so each point is the change between two readings.

const WINDOW_SECONDS = 120;
const SHORTEST_SPAN_SECONDS = 10;
const WIDTH = 240;
const HEIGHT = 60;

// A value is null where nothing happened that it could be measured on.
const ratio = (part, whole) => (whole > 0 ? part / whole : null);

const PLOTS = [
  {
    title: "Requests/s",
    value: (change) => change.requests / change.seconds,
    format: (value) => (value < 100 ? value.toFixed(1) : count(value)),
    lowestTop: 1,
  },
  {
    title: "First token, mean",
    value: (change) => ratio(change.firstTokenSeconds, change.firstTokens),
    format: duration,
    lowestTop: 0.01,
  },
  {
    title: "Queue",
    tenantTitle: "Waiting or running",
    value: (_, reading) => reading.queue,
    format: count,
    lowestTop: 4,
  },
  {
    title: "Cache hits",
    value: (change) => ratio(change.cachedTokens, change.inputTokens),
    format: percent,
    lowestTop: 1,
  },
];

let readings = [];

function totalsOf(overview) {
  const ofTenants = (figure) => sum(overview.tenants.map(figure));
  return {
    seconds: performance.now() / 1000,
    requests: ofTenants((tenant) => tenant.usage.requests),
    inputTokens: ofTenants((tenant) => tenant.usage.input_tokens),
    cachedTokens: ofTenants((tenant) => tenant.usage.cached_tokens),
    firstTokens: ofTenants((tenant) => tenant.first_tokens),
    firstTokenSeconds: ofTenants((tenant) => tenant.first_token_seconds),
    queue: sum(overview.engines.map((engine) => engine.waiting ?? engine.running)),
  };
}

function showPlots(overview) {
  const now = totalsOf(overview);
  const serverRestarted = now.requests < readings.at(-1)?.requests;
  readings = serverRestarted ? [] : readings.filter((reading) => now.seconds - reading.seconds < WINDOW_SECONDS);
  readings.push(now);
  byId("plots").replaceChildren(...PLOTS.map((plot) => figureOf(plot, overview.is_operator)));
}

function clearPlots() {
  readings = [];
  byId("plots").replaceChildren();
}

function pointsOf(plot) {
  return readings.slice(1).map((reading, index) => {
    const before = readings[index];
    const change = Object.fromEntries(Object.keys(reading).map((name) => [name, reading[name] - before[name]]));
    return { age: readings.at(-1).seconds - reading.seconds, value: plot.value(change, reading) };
  });
}

function figureOf(plot, isOperator) {
  const title = isOperator ? plot.title : (plot.tenantTitle ?? plot.title);
  const points = pointsOf(plot).filter((point) => point.value !== null);
  const peak = Math.max(0, ...points.map((point) => point.value));
  const span = Math.max(SHORTEST_SPAN_SECONDS, readings.at(-1).seconds - (readings[1] ?? readings[0]).seconds);
  const axis = [`last ${count(span)} s`, `peak ${plot.format(peak)}`];
  return element(
    "figure",
    "card",
    element("figcaption", "quiet", title),
    element("strong", "", points.length ? plot.format(points.at(-1).value) : "–"),
    drawing(points, span, Math.max(peak, plot.lowestTop)),
    element("div", "axis", ...axis.map((text) => element("span", "", text))),
  );
}

function drawing(points, span, top) {
  const svg = shape("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": true });
  if (points.length) {
    const xs = points.map((point) => WIDTH * (1 - point.age / span));
    const line = points.map((point, index) => `${xs[index]},${HEIGHT * (1 - point.value / top)}`).join(" ");
    svg.append(
      shape("path", { class: "area", d: `M${xs[0]},${HEIGHT} ${line} V${HEIGHT}Z` }),
      shape("path", { class: "line", d: `M${line} h0` }), // h0 makes a lone point a dot
    );
  }
  return svg;
}

function shape(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) {
    made.setAttribute(name, value);
  }
  return made;
}

