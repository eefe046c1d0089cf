// What the other scripts share. They are joined into one module, in the order that __init__.py gives.

const byId = (id) => document.getElementById(id);
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

// Children that are strings become text nodes, so nothing from the server or a model is read as HTML.
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

const count = (number) => Math.round(number).toLocaleString("en");
const percent = (share) => `${Math.round(100 * share)}%`;
const duration = (seconds) => (seconds < 1 ? `${Math.round(1000 * seconds)} ms` : `${seconds.toFixed(1)} s`);
const size = (bytes) => (bytes < 2 ** 30 ? `${count(bytes / 2 ** 20)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`);

// A proxy may show the server under a prefix, with or without a closing slash.
const ROOT = location.origin + location.pathname.replace(/\/$/, "");

let key = ""; // kept nowhere else

class ServerError extends Error {
  constructor(status, body) {
    super(body?.error?.message ?? body?.error ?? `The server answered HTTP ${status}.`);
    this.status = status;
  }
}

async function request(path, signal, body) {
  const headers = {};
  if (key) {
    // A header is bytes, and the server reads a key as UTF-8.
    headers.authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  }
  if (body) {
    headers["content-type"] = "application/json";
  }
  const method = body ? "POST" : "GET";
  const response = await fetch(ROOT + path, { method, headers, signal, body: JSON.stringify(body) });
  if (!response.ok) {
    throw new ServerError(response.status, await response.json().catch(() => null));
  }
  return response;
}

const explain = (error) => (error instanceof ServerError ? error.message : "The server cannot be reached.");

