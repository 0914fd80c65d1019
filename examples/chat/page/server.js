// Talks to the server: requests that are repeated until they get a reply, and server-sent events.
import { $ } from "./dom.js";

export const TRIES = 300; // about a second apart, which outlasts a restart
export const GAVE_UP = "The server cannot be reached.";
export const pause = () => new Promise((done) => setTimeout(done, 1000));

localStorage.user ??= crypto.randomUUID();
document.cookie = `chat_user=${localStorage.user}; SameSite=Strict`;
export const id = new URLSearchParams(location.search).get("chat") || crypto.randomUUID();
history.replaceState(null, "", `?${new URLSearchParams({ chat: id })}`);
export const chat = `/chats/${encodeURIComponent(id)}`;

const troubled = new Set(); // the paths that are being tried again

export function setOffline(path, isOffline) {
  troubled[isOffline ? "add" : "delete"](path);
  $("#offline").hidden = !troubled.size;
}

// Every request is safe to repeat, so one that gets no reply is sent again.
export async function call(method, path, body) {
  try {
    for (let tries = 0; tries < TRIES; tries++, await pause()) {
      const response = await fetch(path, { method, body }).catch(() => null);
      if (response && ![502, 503, 504].includes(response.status)) return await replyOf(response);
      for (const value of body?.values() ?? []) if (value instanceof File) await check(value);
      setOffline(path, true);
    }
    throw new Error(GAVE_UP);
  } finally {
    setOffline(path, false);
  }
}

async function replyOf(response) {
  const reply = await response.json().catch(() => null);
  if (response.ok) return reply;
  throw new Error(typeof reply?.detail === "string" ? reply.detail : response.statusText);
}

// fetch fails in the same way for a file that it cannot read as for a server that is away.
async function check(file) {
  const reader = file.stream().getReader();
  await reader.read().catch(() => {
    throw new Error(`${file.name} was moved or changed after you chose it.`);
  });
  await reader.cancel();
}

// Hands over each event of one connection, and gives its HTTP status, if any, when it has closed.
// EventSource would not tell the status, and a new one cannot start from a cursor.
export async function listen(path, handle, { cursor, signal } = {}) {
  const headers = cursor ? { "Last-Event-ID": cursor } : {};
  const response = await fetch(path, { headers, signal }).catch(() => null);
  if (response?.status !== 200) return response?.status;
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "", fields = {};
  for (let piece; (piece = (await reader.read().catch(() => null))?.value) && !signal?.aborted; ) {
    const lines = (rest + piece).split(/\r?\n/);
    rest = lines.pop();
    for (const line of lines) {
      const [name] = line.split(":", 1);
      fields[name] = line.slice(name.length + 2);
      if (line) continue;
      // The first frame has only an id, and a ping has not even that.
      if (fields.id) handle(fields.event ?? "open", JSON.parse(fields.data ?? "null"), fields.id);
      fields = {};
    }
  }
  return response.status;
}
