// Draws the chat's entries. It draws only what the events say, so every tab shows the same.
import { $, all, byId, copy, link, report, size, write } from "./dom.js";
import { edit } from "./form.js";
import { GAVE_UP, TRIES, call, chat, listen, pause } from "./server.js";

const textOf = (value) => value?.content ?? value?.preview ?? "";
const STATUS = {
  queued: "Queued.",
  running: "Answering…",
  waiting: "Waiting for you.",
  aborted: "Stopped.",
  failed: "This answer failed.",
};

// An entry comes again whenever it changes, so this finds its element or adds one.
function place(entry, template, parent) {
  if (byId(entry.id)) return byId(entry.id);
  const element = copy(template, { id: entry.id, position: entry.position });
  return parent.insertBefore(element, [...parent.children].find((e) => e.position > entry.position) ?? null);
}

export function showTurn(entry) {
  const turn = place(entry, "#turn", $("#turns"));
  const path = `${chat}/messages/${entry.id}`;
  const text = textOf(entry.value);
  const files = entry.attachments.map((file, number) => ({ ...file, number }));
  byId(`sending-${entry.meta?.key}`)?.remove();
  turn.dataset.state = entry.state;
  turn.signals = entry.waits.map((wait) => wait.name);
  write($(".question", turn), text);
  if (!$(".files a", turn)) {
    $(".files", turn).append(...files.map((f) => link(`${path}/files/${f.number}`, `${f.name} · ${size(f.size)}`)));
  }
  $(".status", turn).textContent = STATUS[entry.state] ?? "";
  $(".stop", turn).hidden = ["completed", "failed", "aborted"].includes(entry.state);
  $(".stop", turn).onclick = () => call("POST", `${path}/stop`).catch(report);
  $(".edit", turn).hidden = false;
  $(".edit", turn).onclick = () => edit({ text, files, replaces: entry.id });
  offerChoices();
}

// Other entries, such as those with the role "session", are the model's own copy.
export function showPart(entry) {
  const turn = byId(entry.submission);
  if (!turn) return;
  const part = (template) => place(entry, template, $(".parts", turn));
  if (entry.kind === "stream") {
    const stream = part("#stream");
    if (entry.value && stream.said !== textOf(entry.value)) { // it ended while the page was away
      redraw(stream, [{ type: "text", data: textOf(entry.value) }]);
      stream.classList.add("flat");
    }
    placeCards(turn);
  } else if (entry.kind === "output") {
    const card = Object.assign(part(entry.value ? "#output" : "#tool"), { tool: entry.tool });
    if (entry.value) {
      $("summary", card).textContent = `${entry.tool} · ${entry.expired ? "expired" : size(entry.value.size)}`;
      $("pre", card).textContent = textOf(entry.value);
      Object.assign($("a", card), { href: `${chat}/outputs/${entry.id}`, hidden: entry.expired });
    } else { // the server reveals no results
      card.textContent = `${entry.tool} · ${entry.meta?.is_error ? "failed" : "finished"}`;
    }
    placeCards(turn);
  } else if (entry.role === "approval_request") {
    const { signal, tool, arguments: given } = JSON.parse(entry.value.content);
    const request = Object.assign(part("#request"), { signal });
    $("b", request).textContent = tool;
    $("pre", request).textContent = given;
    for (const button of all("button", request)) {
      const body = new URLSearchParams({ signal, approved: button.value });
      button.onclick = () => call("POST", `${chat}/messages/${turn.id}/approval`, body).catch(report);
    }
    offerChoices();
  } else if (entry.role === "approval") {
    const { signal, approved, reason } = JSON.parse(entry.value.content);
    const request = all(".request", turn).find((each) => each.signal === signal);
    $(".decision", request).textContent = approved ? "Approved." : (reason ?? "Rejected.");
  }
}

// One stream holds the text both before and after a call, so it leaves a slot for each result.
export function showChunk(stream, { type, data }) {
  if (type === "tool_result") {
    stream.append(copy("#slot", { tool: data.tool }));
    placeCards(stream.closest("article"));
  } else if (type === "text") {
    const text = $(":scope > .answer:last-child", stream) ?? stream.appendChild(copy("#text"));
    const words = text.hasChildNodes() ? data : data.trimStart();
    if (words) text.append(words);
    stream.said = (stream.said ?? "") + data;
  }
}

export function remove(element) {
  if (element.matches(".stream")) redraw(element, []);
  element.remove();
  offerChoices();
}

// The cards in its slots are entries of their own, which outlast a retried stream.
function redraw(stream, chunks) {
  stream.after(...all(".card", stream));
  stream.replaceChildren();
  stream.said = "";
  for (const chunk of chunks) showChunk(stream, chunk);
}

// Each tool's results fill its slots in order. Either of the two may come first.
function placeCards(turn) {
  const cards = all(".card", turn).sort((a, b) => a.position - b.position);
  const slots = Map.groupBy(all(".slot", turn), (slot) => slot.tool);
  for (const card of cards) {
    const slot = slots.get(card.tool)?.shift();
    if (slot && card.parentNode !== slot) slot.append(card);
  }
  if (cards.length && $(".flat", turn)) nearby.observe(turn);
}

// The entry of a stream that has ended is flat text. Its chunks say where the calls were, and the
// page asks for them as the reader comes near.
const nearby = new IntersectionObserver((changes) => {
  for (const { target: turn } of changes.filter((change) => change.isIntersecting)) {
    nearby.unobserve(turn);
    unflatten(turn).catch(report);
  }
}, { root: $("main"), rootMargin: "200%" });

async function unflatten(turn) {
  const streams = all(".flat", turn);
  for (const stream of streams) stream.classList.remove("flat");
  const chunks = await Promise.all(streams.map(chunksOf));
  streams.forEach((stream, n) => stream.isConnected && chunks[n] && redraw(stream, chunks[n]));
}

async function chunksOf(stream) {
  for (let tries = 0; tries < TRIES; tries++, await pause()) {
    let chunks = [], state;
    const status = await listen(`${chat}/streams/${stream.id}`, (name, data) => {
      if (name === "typed") chunks.push(data);
      else if (name === "end") state = data.state;
      else if (name !== "open") chunks.push({ type: "text", data: name === "result" ? textOf(data) : data });
    });
    if ([404, 410].includes(status) || ["erased", "damaged"].includes(state)) return null;
    if (state) return chunks;
  }
  throw new Error(GAVE_UP);
}

// A message that is sent after a request might say "stop", so run_turn then honours no approval.
function offerChoices() {
  const latest = all("#turns > :not([data-state=aborted], [data-state=failed])").at(-1);
  for (const request of all(".request")) {
    $(".choice", request).hidden = !request.closest("article").signals.includes(request.signal);
    request.classList.toggle("overtaken", latest?.position > request.position);
  }
}
