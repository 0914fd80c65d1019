// Follows the chat's events, and lists and deletes chats.
import { $, byId, link, report } from "./dom.js";
import { GAVE_UP, TRIES, call, chat, id, listen, pause, setOffline } from "./server.js";
import { remove, showChunk, showPart, showTurn } from "./turns.js";

const events = `${chat}/events`;
let connection;
let cursor; // says what the page holds, so a new connection brings only the rest
let failures; // in a row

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

function handle(name, data, eventId) {
  if (name === "end") return end(data.state);
  if (name === "open") {
    if (!cursor) $("#turns").replaceChildren();
    failures = 0;
    setOffline(events, false);
    listChats().catch(report);
  } else if (name === "entry" && data.kind === "submission") {
    showTurn(data);
    if (!$("#list [aria-current=true]")) listChats().catch(report);
  } else if (name === "entry") showPart(data);
  else if (name === "chunk" && byId(data.stream)) showChunk(byId(data.stream), data);
  else if (name === "retracted" && byId(data.id)) remove(byId(data.id));
  cursor = eventId;
}

function end(state) {
  connection.abort();
  if (state === "erased") return startAnew();
  if (state !== "restored") return report(new Error("The rest of this chat cannot be read."));
  cursor = null;
  connect();
}

async function connect() {
  connection?.abort();
  if (document.hidden) return; // a browser has only six connections for all of its tabs
  const { signal } = (connection = new AbortController());
  for (failures = 0; failures < TRIES; failures++, await pause()) {
    const status = await listen(events, handle, { cursor, signal });
    if (signal.aborted) return;
    if ([404, 410].includes(status)) return end("erased");
    if (status === 400 && cursor) return end("restored"); // the cursor is ahead of the store
    setOffline(events, true);
  }
  setOffline(events, false);
  report(new Error(`${GAVE_UP} Reload the page to try again.`));
}

$("#delete").onclick = () => {
  if (confirm("Delete this chat for good?")) call("DELETE", chat).then(startAnew, report);
};
onclick = oninput = () => void ($("#problem").textContent = "");
onfocus = () => listChats().catch(report);
document.onvisibilitychange = connect;
connect();
