// Helpers for the page. Whatever comes from the server goes into it as text, never as markup.
export const $ = (selector, within = document) => within.querySelector(selector);
export const all = (selector, within = document) => [...within.querySelectorAll(selector)];
export const byId = (id) => document.getElementById(id);
export const copy = (template, fields) => Object.assign($(template).content.firstElementChild.cloneNode(true), fields);
export const link = (href, textContent) => Object.assign(document.createElement("a"), { href, textContent });
export const size = (bytes) => (bytes < 1024 ? `${bytes} B` : `${Math.round(bytes / 1024)} KiB`);
export const report = (error) => void ($("#problem").textContent = error.message);

// Writing the same text again would clear the reader's selection.
export function write(element, text) {
  if (element.textContent !== text) element.textContent = text;
}
