"use strict";
// Elements and the wording of numbers. A string always becomes a text node, so nothing in a run can be markup.

const RUN_COLOURS = ["#2f7fd1", "#e08a1e", "#2a9d62", "#d1568f", "#a45fd0", "#12a3b4", "#b5892b", "#7d889b"];

const byId = (id) => document.getElementById(id);
const readBlock = (id) => JSON.parse(byId(id).textContent);
const clamp = (value, low, high) => Math.max(low, Math.min(value, high));
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

const themeColours = new Map();
const darkTheme = matchMedia("(prefers-color-scheme: dark)");
darkTheme.addEventListener("change", () => themeColours.clear());

// The colour of a CSS variable, for a canvas.
function themed(name) {
  if (!themeColours.has(name)) themeColours.set(name, getComputedStyle(document.documentElement).getPropertyValue(`--${name}`));
  return themeColours.get(name);
}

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
  if (size >= 1e12) return value.toExponential(2).replace("+", "");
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

// A name with places at which a line may break: after each slash, dot and underscore.
const breakable = (name) => visible(name).split(/(?<=[/._])/).flatMap((part) => [part, el("wbr")]);

// "Try `setting`: reason", or the reason alone if no setting would help.
const advice = ({ setting, reason }) => (setting ? ["Try ", el("code", visible(setting)), `: ${visible(reason)}`] : [visible(reason)]);

// The first index below `count` at which `isPast(index)` holds, or `count`. It must hold from there on.
function bisect(count, isPast) {
  let [low, high] = [0, count];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (isPast(middle)) high = middle;
    else low = middle + 1;
  }
  return low;
}

// The index below `count` whose `at(index)` is nearest to `value`. `at` must not decrease.
function nearest(count, at, value) {
  const after = Math.min(count - 1, bisect(count, (index) => at(index) >= value));
  return after > 0 && value - at(after - 1) <= at(after) - value ? after - 1 : after;
}

// The tooltip stands clear of the point, so that a finger does not cover it and a second tap does not hit it.
function showTip({ clientX, clientY }, ...children) {
  const tip = byId("tip");
  tip.replaceChildren(...children.flat());
  Object.assign(tip, { hidden: !tip.hasChildNodes(), className: "", style: "" });
  const beside = (at, size, room) => (at + 18 + size < room - 8 ? at + 18 : Math.max(8, at - 18 - size));
  const left = beside(clientX, tip.offsetWidth, document.documentElement.clientWidth);
  tip.style = `left: ${scrollX + left}px; top: ${scrollY + beside(clientY, tip.offsetHeight, innerHeight)}px`;
}

const hideTip = () => (byId("tip").hidden = true);
