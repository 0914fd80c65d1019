// Whatever comes from the server goes into the page as text, never as markup.
const $ = (selector, within = document) => within.querySelector(selector);
const copy = (template) => $(template).content.firstElementChild.cloneNode(true);
const size = (bytes) => (bytes < 1024 ? `${bytes} B` : `${Math.round(bytes / 1024)} KiB`);
const ENDINGS = { aborted: "Stopped.", failed: "This answer failed.", damaged: "Unreadable." };

const chat = `/chats/${(localStorage.chat ??= crypto.randomUUID())}`;
const form = $("form");
let key = crypto.randomUUID();
let answers = Promise.resolve();

async function call(method, path, body) {
  const response = await fetch(chat + path, { method, body });
  if (response.ok) return response.status === 204 ? null : response.json();
  const { detail } = await response.json().catch(() => ({}));
  throw new Error(typeof detail === "string" ? detail : response.statusText);
}

function report(error) {
  $("#problem").textContent = error.message;
}

function show({ id, text, files }) {
  if (document.getElementById(id)) return;
  const turn = copy("#turn");
  turn.id = id;
  $(".question", turn).textContent = text;
  files.forEach((file, number) => {
    const link = $(".files", turn).appendChild(document.createElement("a"));
    link.href = `${chat}/messages/${id}/files/${number}`;
    link.textContent = `${file.name} · ${size(file.size)}`;
  });
  $("#turns").append(turn);
  // A chat is answered in order, so one connection at a time is enough.
  answers = answers.then(() => new Promise((done) => watch(turn, done)));
}

function watch(turn, done) {
  const answer = $(".answer", turn);
  const status = $(".status", turn);
  const events = new EventSource(`${chat}/messages/${turn.id}/answer`);
  const on = (name, handle) => events.addEventListener(name, (e) => handle(JSON.parse(e.data)));
  const finish = () => {
    events.close();
    $("#stop").hidden = true;
    done();
  };
  $("#stop").hidden = false;
  on("chunk", (text) => {
    if (!answer.hasChildNodes() && !$("details", turn)) showOutputs().catch(report);
    answer.append(text);
  });
  on("reset", ({ attempt }) => {
    answer.replaceChildren();
    status.textContent = `Restarted: attempt ${attempt}.`;
  });
  on("result", ({ content, preview }) => {
    answer.textContent = content ?? preview;
    if (content === null) status.textContent = "Expired: only a preview is left.";
  });
  on("end", ({ state }) => {
    if (state === "erased") return startAnew();
    turn.dataset.state = state;
    if (state in ENDINGS) status.textContent = ENDINGS[state];
    if (!$("details", turn)) showOutputs().catch(report);
    finish();
  });
  // EventSource resumes by itself after a lost connection, but not after an HTTP error.
  events.onerror = () => {
    if (events.readyState !== EventSource.CLOSED) return;
    status.textContent = "The answer could not be loaded. Reload the page.";
    finish();
  };
}

async function showOutputs() {
  for (const output of await call("GET", "/outputs")) {
    const turn = document.getElementById(output.turn);
    if (!turn || document.getElementById(output.id)) continue;
    const details = copy("#output");
    details.id = output.id;
    $("summary", details).textContent =
      `${output.tool} · ${size(output.size)}${output.expired ? " · expired" : ""}`;
    $("pre", details).textContent = output.preview;
    if (output.expired) $("a", details).remove();
    else $("a", details).href = `${chat}/outputs/${output.id}`;
    $(".outputs", turn).append(details);
  }
}

// A draft keeps its key until it is edited, so sending it twice gives one answer.
form.oninput = () => (key = crypto.randomUUID());
form.onsubmit = async (event) => {
  event.preventDefault();
  const sent = key;
  const body = new FormData(form);
  if (!form.files.files.length) body.delete("files");
  $("#problem").textContent = "";
  try {
    const message = await call("PUT", `/messages/${sent}`, body);
    if (key === sent) form.reset();
    await loaded;
    show(message);
  } catch (error) {
    report(error);
  }
};
form.text.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
};
$("#stop").onclick = () => call("POST", "/abort").catch(report);
$("#delete").onclick = () => {
  if (!confirm("Delete this chat for good?")) return;
  call("DELETE", "").then(startAnew, report);
};

// An erased chat's id cannot be used again.
function startAnew() {
  localStorage.removeItem("chat");
  location.reload();
}
addEventListener("storage", (event) => event.key === "chat" && location.reload());

const loaded = call("GET", "/messages")
  .then((messages) => messages.forEach(show))
  .then(showOutputs)
  .catch(report);
