// The page draws only what the chat's events say, so every tab shows the same.
// Whatever comes from the server goes into the page as text, never as markup.
const $ = (selector, within = document) => within.querySelector(selector);
const byId = (id) => document.getElementById(id);
const copy = (template) => $(template).content.firstElementChild.cloneNode(true);
const link = (href, textContent) => Object.assign(document.createElement("a"), { href, textContent });
const size = (bytes) => (bytes < 1024 ? `${bytes} B` : `${Math.round(bytes / 1024)} KiB`);
const textOf = (value) => value?.content ?? value?.preview ?? "";
const pause = () => new Promise((done) => setTimeout(done, 1000));
const TRIES = 300; // about a second apart, which outlasts a restart
const GAVE_UP = "The server cannot be reached.";
const STATUS = {
  queued: "Queued.",
  running: "Answering…",
  waiting: "Waiting for you.",
  aborted: "Stopped.",
  failed: "This answer failed.",
};

localStorage.user ??= crypto.randomUUID();
document.cookie = `chat_user=${localStorage.user}; SameSite=Strict`;
const id = new URLSearchParams(location.search).get("chat") || crypto.randomUUID();
history.replaceState(null, "", `?${new URLSearchParams({ chat: id })}`);
const chat = `/chats/${encodeURIComponent(id)}`;
const form = $("form");
let events;
let failures = 0; // of the events' connection, in a row
let outbox = Promise.resolve();

// Every request is safe to repeat, so one that gets no reply is sent again.
async function call(method, path, body) {
  for (let tries = 0; tries < TRIES; tries++, await pause()) {
    const response = await fetch(path, { method, body }).catch(() => null);
    const isAway = !response || [502, 503, 504].includes(response.status);
    if (isAway || events?.readyState === EventSource.OPEN) $("#offline").hidden = !isAway;
    if (isAway) continue;
    const reply = await response.json().catch(() => null);
    if (response.ok) return reply;
    throw new Error(typeof reply?.detail === "string" ? reply.detail : response.statusText);
  }
  $("#offline").hidden = true;
  throw new Error(GAVE_UP);
}

function report(error) {
  $("#problem").textContent = error.message;
}

function startAnew() {
  onbeforeunload = null;
  location.replace("/"); // the id is erased or another user's
}

async function listChats() {
  const chats = (await call("GET", "/chats")) ?? [];
  $("#list").replaceChildren(...chats.map((each) => {
    const item = link(`?${new URLSearchParams({ chat: each.id })}`, each.title);
    item.ariaCurrent = each.id === id;
    return item;
  }));
}

function connect() {
  events?.close();
  if (document.hidden) return; // a browser has only six connections for all of its tabs
  const source = (events = new EventSource(`${chat}/events`));
  const on = (name, handle) => source.addEventListener(name, (e) => handle(JSON.parse(e.data)));
  source.addEventListener("open", () => $("#turns").replaceChildren(), { once: true });
  source.onopen = () => {
    failures = 0;
    listChats().catch(report);
  };
  on("entry", (entry) => (entry.kind === "submission" ? showTurn(entry) : showPart(entry)));
  on("chunk", ({ stream, type, data }) => {
    const answer = byId(stream);
    if (type === "text") answer?.append(answer.textContent ? data : data.trimStart());
  });
  on("retracted", (entry) => byId(entry.id)?.remove());
  on("end", ({ state }) => {
    source.close();
    if (state === "erased") startAnew();
    else if (state === "restored") connect();
    else report(new Error("The rest of this chat cannot be read."));
  });
  source.onerror = async () => {
    $("#offline").hidden = ++failures >= TRIES;
    if (failures >= TRIES) {
      source.close();
      return report(new Error(`${GAVE_UP} Reload the page to try again.`));
    }
    // EventSource resumes by itself, except after an HTTP error, and it does not say which.
    if (source.readyState !== EventSource.CLOSED) return;
    const response = await fetch(source.url).catch(() => null);
    response?.body?.cancel();
    if ([404, 410].includes(response?.status)) return startAnew();
    await pause();
    connect();
  };
}

// An entry comes again whenever it changes, so this finds its element or adds one.
function place(entry, template, parent) {
  if (byId(entry.id)) return byId(entry.id);
  const element = Object.assign(copy(template), { id: entry.id, position: entry.position });
  return parent.insertBefore(element, [...parent.children].find((e) => e.position > entry.position) ?? null);
}

function showTurn(entry) {
  const turn = place(entry, "#turn", $("#turns"));
  const path = `${chat}/messages/${entry.id}`;
  byId(`sending-${entry.meta?.key}`)?.remove();
  if (!$("#list [aria-current=true]")) listChats().catch(report);
  turn.dataset.state = entry.state;
  turn.signals = entry.waits.map((wait) => wait.name);
  $(".question", turn).textContent = textOf(entry.value);
  $(".files", turn).replaceChildren(
    ...entry.attachments.map((file, n) => link(`${path}/files/${n}`, `${file.name} · ${size(file.size)}`)),
  );
  $(".status", turn).textContent = STATUS[entry.state] ?? "";
  $(".stop", turn).hidden = ["completed", "failed", "aborted"].includes(entry.state);
  $(".stop", turn).onclick = () => call("POST", `${path}/stop`).catch(report);
  $(".edit", turn).hidden = false;
  $(".edit", turn).onclick = () => draft(textOf(entry.value), entry.id);
  offerChoices(turn);
}

// Other entries, such as those with the role "session", are the model's own copy.
function showPart(entry) {
  const turn = byId(entry.submission);
  if (!turn) return;
  const part = (template) => place(entry, template, $(".parts", turn));
  if (entry.kind === "stream") {
    const answer = part("#text");
    if (entry.value) answer.textContent = textOf(entry.value).trimStart();
  } else if (entry.kind === "output" && !entry.value) { // the server reveals no results
    part("#tool").textContent = `${entry.tool} · ${entry.meta?.is_error ? "failed" : "finished"}`;
  } else if (entry.kind === "output") {
    const output = part("#output");
    $("summary", output).textContent = `${entry.tool} · ${entry.expired ? "expired" : size(entry.value.size)}`;
    $("pre", output).textContent = textOf(entry.value);
    Object.assign($("a", output), { href: `${chat}/outputs/${entry.id}`, hidden: entry.expired });
  } else if (entry.role === "approval_request") {
    const { signal, tool, arguments: given } = JSON.parse(entry.value.content);
    const request = Object.assign(part("#request"), { signal });
    $("b", request).textContent = tool;
    $("pre", request).textContent = given;
    for (const button of request.querySelectorAll("button")) {
      const body = new URLSearchParams({ signal, approved: button.value });
      button.onclick = () => call("POST", `${chat}/messages/${turn.id}/approval`, body).catch(report);
    }
    offerChoices(turn);
  } else if (entry.role === "approval") {
    const { signal, approved, reason } = JSON.parse(entry.value.content);
    const request = [...turn.querySelectorAll(".request")].find((each) => each.signal === signal);
    $(".decision", request).textContent = approved ? "Approved." : (reason ?? "Rejected.");
  }
}

function offerChoices(turn) {
  for (const request of turn.querySelectorAll(".request")) {
    $(".choice", request).hidden = !turn.signals.includes(request.signal);
  }
}

function draft(text, replaces) {
  form.text.value = text;
  form.replaces.value = replaces;
  $("#editing").hidden = !replaces;
  form.text.focus();
}

// The form is emptied at once, and the outbox sends one message at a time, in order.
form.onsubmit = (event) => {
  event.preventDefault();
  const text = form.text.value.trim();
  if (!text) return;
  const body = new FormData(form);
  if (!form.files.files.length) body.delete("files");
  form.reset();
  const key = crypto.randomUUID();
  const sending = $("#outbox").appendChild(Object.assign(copy("#turn"), { id: `sending-${key}` }));
  $(".question", sending).textContent = text;
  $(".status", sending).textContent = "Sending…";
  $("main").scrollTop = 0;
  outbox = outbox.then(() => call("PUT", `${chat}/messages/${key}`, body)).then(
    () => (sending.dataset.state = "sent"),
    (error) => {
      sending.dataset.state = "refused";
      $(".status", sending).textContent = `Not sent. ${error.message}`;
      $(".edit", sending).hidden = false;
      $(".edit", sending).onclick = () => {
        sending.remove();
        draft(text, body.get("replaces"));
      };
    },
  );
};
form.onreset = () => ($("#editing").hidden = true);
form.text.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
};
$("#delete").onclick = () => {
  if (confirm("Delete this chat for good?")) call("DELETE", chat).then(startAnew, report);
};
onclick = form.oninput = () => void ($("#problem").textContent = "");
onbeforeunload = (event) => void ($("#outbox article:not([data-state])") && event.preventDefault());
onfocus = () => listChats().catch(report);
document.onvisibilitychange = connect;
connect();
