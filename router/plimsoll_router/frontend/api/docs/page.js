// Sends a route's form, and shows the response as it arrives.
async function send(form, show, signal) {
  const { body, model } = Object.fromEntries(new FormData(form));
  const headers = { "content-type": "application/json" };
  const key = document.getElementById("key").value.trim();
  if (key) headers.authorization = `Bearer ${key}`;
  // Relative to this page, since a proxy may serve everything under a prefix.
  const url = "." + form.dataset.path.replace("{id}", encodeURIComponent(model));
  const response = await fetch(url, { method: form.dataset.method, headers, body, signal });
  const status = `${response.status} ${response.statusText}\n\n`;
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let text = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    show(status + (text += part.value));
  }
  const isJson = response.headers.get("content-type") === "application/json";
  show(status + (isJson ? JSON.stringify(JSON.parse(text, keepDigits), null, 2) : text));
}

// A seed has 64 bits, which a JavaScript number would round.
function keepDigits(_, value, context) {
  return typeof value === "number" && context ? JSON.rawJSON(context.source) : value;
}

for (const form of document.forms) {
  const output = form.querySelector("pre");
  const show = (text) => Object.assign(output, { hidden: false, textContent: text });
  let latest;
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    latest?.abort();
    const { signal } = (latest = new AbortController());
    show("Waiting for the server");
    send(form, show, signal).catch((error) => signal.aborted || show(String(error)));
  });
}
