"use strict";
// Elements and the wording of numbers. A string always becomes a text node, so nothing in a run can be markup.

const RUN_COLOURS = ["#2f7fd1", "#e08a1e", "#2a9d62", "#d1568f", "#a45fd0", "#12a3b4", "#b5892b", "#7d889b"];

const byId = (id) => document.getElementById(id);
const readBlock = (id) => JSON.parse(byId(id).textContent);
const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

// el("div.card", {onclick}, child, [children]). Children that are null or false are left out.
function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const child of children.flat(2)) {
    if (typeof child === "string" || child instanceof Node) element.append(child);
    else if (child) Object.assign(element, child);
  }
  return element;
}

const dot = (colour) => el("span.dot", { style: `background: ${colour}` });

function choice(label, options, onChange) {
  const select = el("select", { ariaLabel: label }, options.map(([value, text]) => el("option", { value }, text)));
  select.onchange = () => onChange(select.value);
  return select;
}

// Its content is made when it is first opened.
function folded(title, make) {
  const details = el("details", el("summary", title));
  details.addEventListener("toggle", () => details.append(make()), { once: true });
  return details;
}

function number(value) {
  const size = Math.abs(value);
  if (size >= 1000) return Math.round(value).toLocaleString("en");
  if (size && size < 0.001) return value.toExponential(1).replace(".0", "");
  return String(+value.toPrecision(3));
}

function duration(seconds) {
  if (seconds < 60) return `${number(seconds)} s`;
  return clock(Math.round(seconds), 0);
}

function clock(seconds, decimals) {
  const two = (value) => String(value).padStart(2, "0");
  const [whole, fraction] = seconds.toFixed(decimals).split(".");
  const [hours, minutes] = [Math.floor(whole / 3600), Math.floor(whole / 60) % 60];
  return `${hours ? `${hours}:${two(minutes)}` : minutes}:${two(whole % 60)}${fraction ? `.${fraction}` : ""}`;
}

// Control characters, and those that reorder text, are shown instead of obeyed.
const visible = (text) =>
  text.replace(/[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g, (char) => `\\u{${char.codePointAt(0).toString(16)}}`);

function showTip(event, ...children) {
  const tip = byId("tip");
  tip.replaceChildren(...children.flat());
  tip.hidden = !tip.hasChildNodes();
  const beside = (at, size, room) => Math.max(0, at + 14 + size < room ? at + 14 : at - 14 - size);
  tip.style.left = `${beside(event.clientX, tip.offsetWidth, innerWidth - 16)}px`;
  tip.style.top = `${beside(event.clientY, tip.offsetHeight, innerHeight)}px`;
}

const hideTip = () => (byId("tip").hidden = true);
