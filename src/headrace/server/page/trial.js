// The box that tries a chat, or a classifier.

let messages = [];
let running = null; // the AbortController of the request under way

const isChat = () => byId("trial").elements.mode.value === "chat";

function offerModels(engines) {
  const names = [...new Set(engines.map((engine) => engine.model))];
  fill("model", names.map((name) => new Option(name, name)));
  byId("model-field").hidden = names.length < 2;
}

async function chat(text, signal) {
  const asked = [...messages, { role: "user", content: text }];
  const body = { model: byId("model").value, messages: asked, stream: true, stream_options: { include_usage: true } };
  const began = performance.now();
  const response = await request("/v1/chat/completions", signal, body);

  const reply = { role: "assistant", content: "" };
  messages = [...asked, reply];
  const thought = element("p", "quiet");
  const answer = element("p", "");
  const turns = byId("turns");
  turns.append(element("div", "user", text), element("div", "assistant", thought, answer));
  byId("text").value = "";

  for await (const chunk of eventsOf(response)) {
    if (chunk.error) {
      throw new ServerError(chunk.error.code, chunk);
    }
    const delta = chunk.choices[0]?.delta ?? {};
    reply.content += delta.content ?? "";
    thought.append(delta.reasoning ?? "");
    answer.append(delta.content ?? "");
    turns.scrollTop = turns.scrollHeight;
    if (chunk.usage) {
      showCost(chunk.usage.prompt_tokens, chunk.usage.completion_tokens, began);
    }
  }
}

async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  while (true) {
    const { done, value } = await reader.read();
    if (done) {
      return;
    }
    const events = (unread + value).split("\n\n");
    unread = events.pop();
    for (const event of events.filter((each) => each.startsWith("data: {"))) {
      yield JSON.parse(event.slice("data: ".length));
    }
  }
}

async function classify(text, signal) {
  byId("verdict").replaceChildren();
  const labels = byId("labels").value.split("\n").map((label) => label.trim());
  const choices = labels.filter(Boolean).map((value) => ({ value }));
  const questions = [{ type: "choice", instructions: byId("question").value, choices }];
  const began = performance.now();
  const response = await request("/v1/decisions", signal, { model: byId("model").value, input: text, questions });
  const { answers, usage } = await response.json();
  const ranked = answers[0].probabilities.sort((one, other) => other.probability - one.probability);
  byId("verdict").replaceChildren(...ranked.map(barOf));
  showCost(usage.input_tokens, usage.output_tokens, began);
}

function barOf({ value, probability }) {
  const bar = element("div", "bar");
  bar.style.setProperty("--share", percent(probability));
  return element("li", "", element("span", "", value), bar, element("span", "", percent(probability)));
}

function showCost(tokensIn, tokensOut, began) {
  const seconds = (performance.now() - began) / 1000;
  byId("cost").textContent = `${count(tokensIn)} in, ${count(tokensOut)} out, ${duration(seconds)}`;
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = controller !== null;
  byId("stop").hidden = controller === null;
}

function clearTrial() {
  running?.abort();
  messages = [];
  for (const id of ["turns", "verdict", "cost", "trial-error"]) {
    byId(id).replaceChildren();
  }
}

function showMode() {
  clearTrial();
  byId("classifier-fields").hidden = isChat();
  byId("text-label").textContent = isChat() ? "Message" : "Text to classify";
}

byId("trial").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) {
    return;
  }
  setRunning(new AbortController());
  const { signal } = running;
  byId("trial-error").textContent = "";
  try {
    await (isChat() ? chat : classify)(byId("text").value, signal);
  } catch (error) {
    byId("trial-error").textContent = signal.aborted ? "" : explain(error);
  } finally {
    setRunning(null);
  }
});

byId("text").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    byId("trial").requestSubmit();
  }
});

byId("stop").addEventListener("click", () => running?.abort());
byId("clear").addEventListener("click", clearTrial);
for (const option of byId("trial").elements.mode) {
  option.addEventListener("change", showMode);
}

