// Asks for a key if the server wants one, and then keeps the figures fresh.

const POLL_MILLISECONDS = 2000;
const POLLS_PER_DIAGNOSIS = 5; // findings cost the server more than figures do

let watching = new AbortController();

const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

async function watch() {
  watching.abort();
  watching = new AbortController();
  const { signal } = watching;
  let polls = 0;
  while (!signal.aborted) {
    if (!document.hidden || polls === 0) {
      await poll(polls % POLLS_PER_DIAGNOSIS === 0, signal);
      polls += 1;
    }
    await pause(POLL_MILLISECONDS);
  }
}

async function poll(withFindings, signal) {
  const impatience = setTimeout(notify, POLL_MILLISECONDS, "Waiting for the server. Its model may still be loading.");
  try {
    const response = await request(withFindings ? "/overview?findings" : "/overview", signal);
    show(await response.json());
  } catch (error) {
    if (error.status === 401) {
      askForKey(key ? "The server does not accept that key." : "");
    } else if (!signal.aborted) {
      notify(explain(error));
    }
  } finally {
    clearTimeout(impatience);
  }
}

function show(overview) {
  notify("");
  byId("who").textContent = key ? overview.tenant : "";
  byId("forget").hidden = !key;
  byId("sign-in").hidden = true;
  byId("figures").hidden = false;
  const loaded = overview.engines.filter((engine) => engine.is_loaded);
  showPlots({ ...overview, engines: loaded });
  showModels(loaded, overview.engines.length - loaded.length);
  showTenants(overview);
  offerModels(overview.engines);
  if (overview.findings) {
    showFindings(overview.findings);
  }
}

function notify(text) {
  byId("notice").textContent = text;
  byId("notice").hidden = !text;
  byId("figures").classList.toggle("stale", Boolean(text));
}

// Nothing that the last key saw stays in the page.
function askForKey(complaint) {
  watching.abort();
  key = "";
  notify("");
  clearPlots();
  clearFigures();
  byId("trial").reset();
  showMode();
  byId("who").textContent = "";
  byId("forget").hidden = true;
  byId("figures").hidden = true;
  byId("sign-in").hidden = false;
  byId("key-error").textContent = complaint;
  byId("key").focus();
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  key = byId("key").value.trim();
  byId("key").value = "";
  watch();
});
byId("forget").addEventListener("click", () => askForKey(""));

showMode(); // a browser may have restored the form
watch();
