// Keeps the page up to date. Stored text reaches it only as the server's HTML or as text nodes.
"use strict";

const status = document.getElementById("status");
const chunksHeld = new WeakMap();
const opened = history.state ?? {}; // by id, which rows the reader has opened or closed
let version = document.body.dataset.version;

const pause = (milliseconds) => new Promise((done) => setTimeout(done, milliseconds));
const ask = (url, headers) => fetch(url, { headers, signal: AbortSignal.timeout(30000) });
const isInUse = (node) => node.contains(document.activeElement) || getSelection().containsNode(node, true);
// A node with no id is known by its class, a link by its words, and text by the row before it.
const key = (node) => `${node.nodeName} ${node.id || (node.href ? node.text : node.className ?? node.previousSibling?.id)}`;

function report(state, words) {
  status.dataset.state = state;
  if (status.textContent !== words) status.textContent = words;
}

function reopen(page) {
  for (const row of page.querySelectorAll("details")) row.open = opened[row.id] ?? row.open;
}

// Changes only what differs, so that the focus, the selection and the scroll stay.
function merge(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    let same = 0;
    while (same < old.length && old.data[same] === fresh.data[same]) same++;
    return old.replaceData(same, old.length, fresh.data.slice(same));
  }
  for (const { name } of [...old.attributes]) if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  if (fresh.dataset.chunks) return; // its text comes from readChunks
  const spare = Map.groupBy(old.childNodes, key);
  const pairs = [...fresh.childNodes].map((child) => [spare.get(key(child))?.shift(), child]);
  for (const gone of [...spare.values()].flat()) gone.remove();
  let next = old.firstChild;
  for (const [kept, child] of pairs) {
    // A node that is moved loses the focus and the selection, so the others move around it.
    while (kept && kept !== next && isInUse(kept)) {
      next = next.nextSibling;
      next.previousSibling.remove();
    }
    if (kept && kept === next) next = next.nextSibling;
    else old.insertBefore(kept ?? child, next);
    if (kept) merge(kept, child);
  }
}

function keepingToTheEnd(isWanted, change) {
  const root = document.documentElement;
  const isAtEnd = scrollY + innerHeight >= root.scrollHeight - 4;
  change();
  if (isWanted && isAtEnd && getSelection().isCollapsed) scrollTo(0, root.scrollHeight);
}

async function refresh() {
  const response = await ask(location.href, version ? { "If-None-Match": version } : {});
  if (response.status === 403) return report("failed", "Restarted: open the new link");
  if (response.status !== 304) {
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    const fresh = page.querySelector("main");
    if (!fresh) return report("failed", `Error ${response.status}: trying again`);
    version = page.body.dataset.version;
    reopen(page);
    const isGrowing = page.querySelector("#timeline, #attempts") && (scrollY > 0 || page.querySelector(".live"));
    keepingToTheEnd(isGrowing, () => merge(document.querySelector("main"), fresh));
  }
  report("completed", "Up to date");
}

async function readChunks() {
  for (const answer of document.querySelectorAll("[data-chunks]")) {
    const response = await ask(`${answer.dataset.chunks}&from=${chunksHeld.get(answer) ?? 0}`);
    if (!response.ok) continue; // the next refresh says why
    const { text, notes, next } = await response.json();
    if (!answer.dataset.chunks || !(text || notes)) continue; // it may have ended meanwhile
    chunksHeld.set(answer, next);
    keepingToTheEnd(true, () => {
      answer.append(text);
      if (notes) answer.appendChild(document.createElement("small")).append(notes);
      // The text is one node, as in the finished answer, with the notes after it.
      answer.append(...answer.children);
      answer.normalize();
    });
  }
}

// A slow answer earns a longer pause, so that an open tab cannot keep the database busy.
async function repeat(work, milliseconds) {
  for (;;) {
    const start = performance.now();
    if (!document.hidden) await work().catch(() => report("failed", "No connection: trying again"));
    await pause(Math.min(Math.max(milliseconds, 4 * (performance.now() - start)), 15000));
  }
}

// The history keeps the open rows and a timeline's first entry, for refreshes and for Back.
history.replaceState(opened, "", document.body.dataset.address || location.href);
addEventListener("toggle", ({ target }) => history.replaceState(Object.assign(opened, { [target.id]: target.open }), ""), true);
reopen(document);
repeat(refresh, 1000);
repeat(readChunks, 200);
