// The models, the findings and the use by tenant.

const COLUMNS = [
  { name: "Requests", value: (usage) => usage.requests },
  { name: "Tokens in", value: (usage) => usage.input_tokens },
  { name: "Cached", value: (usage) => usage.cached_tokens },
  { name: "Tokens out", value: (usage) => usage.output_tokens },
  { name: "Refused", value: (usage) => sum(Object.values(usage.refusals)), isLoss: true },
  { name: "Aborted", value: (usage) => usage.aborts, isLoss: true },
];

// What has not changed is left alone, so that it can be selected and copied.
function fill(id, children) {
  const parent = byId(id);
  const isSame = (child, index) => child.isEqualNode(parent.children[index]);
  if (children.length !== parent.children.length || !children.every(isSame)) {
    parent.replaceChildren(...children);
  }
}

function showModels(engines, notLoaded) {
  const items = engines.map((engine) => {
    const copies = engines.filter((other) => other.model === engine.model);
    const replica = copies.length > 1 ? `replica ${copies.indexOf(engine) + 1} of ${copies.length}; ` : "";
    return element(
      "li",
      "",
      element("h3", "", engine.model),
      element("p", "quiet", replica + engine.description),
      element("dl", "", ...factsOf(engine)),
    );
  });
  if (notLoaded) {
    items.push(element("li", "quiet", `Not loaded until asked for: ${count(notLoaded)}`));
  }
  fill("models", items);
}

function factsOf(engine) {
  const facts = [];
  if (engine.memory_bytes !== null) {
    facts.push([engine.on_gpu ? "Host memory" : "Memory", size(engine.memory_bytes)]);
  }
  facts.push(["Context", count(engine.context_length)]);
  if (engine.kv_capacity_tokens) {
    facts.push(["KV cache", `${count(engine.kv_capacity_tokens)} tokens`]);
  }
  if (engine.kv_usage !== null) {
    if (engine.kv_capacity_tokens) {
      facts.push(["In use", percent(engine.kv_usage)]);
    }
    facts.push(["Running", count(engine.running)]);
  }
  return facts.map(([name, value]) => element("div", "", element("dt", "quiet", name), element("dd", "", value)));
}

function showFindings(findings) {
  const items = findings.map((finding) =>
    element(
      "li",
      finding.kind,
      element("h3", "", finding.kind === "problem" ? `Problem: ${finding.headline}` : finding.headline),
      element("p", "quiet", finding.detail),
      element("p", "", finding.advice),
    ),
  );
  if (!findings.some((finding) => finding.kind === "problem")) {
    items.unshift(element("li", "fine", element("h3", "", "No problem was found.")));
  }
  fill("findings", items);
}

function showTenants(overview) {
  byId("use-title").textContent = overview.is_operator ? "Use by tenant" : "Your use";
  const names = ["Tenant", ...COLUMNS.map((column) => column.name)];
  fill("use-columns", names.map((name) => element("th", "", name)));
  fill("tenants", overview.tenants.map(rowOf));
}

function rowOf(tenant) {
  const cells = COLUMNS.map((column) => {
    const value = column.value(tenant.usage);
    const cell = element("td", column.isLoss && value ? "bad" : "", count(value));
    cell.dataset.name = column.name;
    return cell;
  });
  return element("tr", "", element("th", "", tenant.name), ...cells);
}

function clearFigures() {
  for (const id of ["models", "findings", "tenants"]) {
    fill(id, []);
  }
}

