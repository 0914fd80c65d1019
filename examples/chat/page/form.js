// The form in which a message is written or edited, and the outbox that sends it.
import { $, copy, size } from "./dom.js";
import { call, chat } from "./server.js";

const form = $("form");
let outbox = Promise.resolve();
let edited = null; // the message that the form holds in place of the draft
let draft = null;

// A message has `text` and `files`, and perhaps the id of the one that it `replaces`. Each file is
// a File, or has the `number` of an attachment of that one. `unsent` is its place in the outbox.
export function edit(message) {
  const chosen = new DataTransfer(); // the input's own list is emptied with the input
  for (const file of form.files.files) chosen.items.add(file);
  draft = { text: form.text.value, files: chosen.files };
  edited = message;
  form.reset();
  form.text.value = message.text;
  $("#kept").replaceChildren(...message.files.map((file) => {
    const item = copy("#file", { file });
    $("span", item).textContent = `${file.name} · ${size(file.size)}`;
    $("button", item).ariaLabel = `Remove ${file.name}`;
    $("button", item).onclick = () => item.remove();
    return item;
  }));
  $("#editing span").textContent = message.replaces
    ? "This replaces that message and all after it."
    : "This replaces the message that was not sent.";
  $("#editing").hidden = false;
  form.text.focus();
}

// Empties the form, or after an edit gives the draft back.
function finish() {
  form.reset();
  if (draft) [form.text.value, form.files.files] = [draft.text, draft.files];
  edited = draft = null;
  $("#kept").replaceChildren();
  $("#editing").hidden = true;
  form.text.focus();
}

// The outbox sends one message at a time, in order.
function send(message) {
  const key = crypto.randomUUID();
  const body = new FormData();
  body.set("text", message.text);
  body.set("replaces", message.replaces ?? "");
  for (const file of message.files) {
    if (file instanceof File) body.append("files", file);
    else body.append("keep", file.number);
  }
  const sending = $("#outbox").appendChild(copy("#turn", { id: `sending-${key}` }));
  $(".question", sending).textContent = message.text;
  $(".files", sending).textContent = message.files.map((file) => file.name).join(", ");
  $(".status", sending).textContent = "Sending…";
  $("main").scrollTop = 0;
  outbox = outbox.then(() => call("PUT", `${chat}/messages/${key}`, body)).then(
    () => (sending.dataset.state = "sent"),
    (error) => {
      sending.dataset.state = "refused";
      $(".status", sending).textContent = `Not sent. ${error.message}`;
      Object.assign($(".edit", sending), { hidden: false, onclick: () => edit({ ...message, unsent: sending }) });
      Object.assign($(".discard", sending), { hidden: false, onclick: () => sending.remove() });
    },
  );
}

form.onsubmit = (event) => {
  event.preventDefault();
  const text = form.text.value.trim();
  const files = [...[...$("#kept").children].map((item) => item.file), ...form.files.files];
  if (!text && !files.length) return;
  edited?.unsent?.remove();
  send({ text, files, replaces: edited?.replaces });
  finish();
};
form.text.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
};
$("#editing button").onclick = finish;
onbeforeunload = (event) => void ($("#outbox article:not([data-state])") && event.preventDefault());
