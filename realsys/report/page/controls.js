// Controls whose state lives in the page's address, and a list from which one entry is picked.

// Makes a section's controls. `sync(values)` then shows the address in them, without taking the focus from any.
function linkedControls(section) {
  const made = [];
  const options = new Map();

  // `others` are the values that change along with this one.
  function input(key, properties, others) {
    const element = el("input", properties);
    element.oninput = () => link.set(section, { ...others(), [key]: element.value }, { replace: true });
    made.push([key, element]);
    return element;
  }

  function select(label, changes) {
    return el("select", { ariaLabel: label, onchange: ({ target }) => link.set(section, changes(target.value)) });
  }

  // Gives a select its options, as [value, text], and its value.
  function offer(element, entries, value) {
    const signature = JSON.stringify(entries);
    if (options.get(element) !== signature) element.replaceChildren(...entries.map(([own, text]) => el("option", { value: own }, text)));
    options.set(element, signature);
    element.value = entries.some(([own]) => String(own) === String(value)) ? value : entries[0]?.[0];
  }

  function sync(values) {
    for (const [key, element] of made) if (element.value !== (values[key] ?? "")) element.value = values[key] ?? "";
  }

  return { input, select, offer, sync };
}

// A list box that draws only the entries in sight, so that it may have any number. All entries are equally high.
function pickList(label, draw, pick, lines = 2) {
  const [HEIGHT, DRAWN, CHUNK] = [14 + 19 * lines, 36, 8];
  const inside = el("div", { role: "presentation" });
  const box = el("div.picker", { role: "listbox", tabIndex: 0, ariaLabel: label }, inside);
  const idOf = (place) => `${label}-${place}`;
  let [entries, current, first] = [[], -1, -1];

  function paint(isChanged) {
    const start = Math.max(0, Math.floor(box.scrollTop / HEIGHT / CHUNK - 1) * CHUNK);
    if (start === first && !isChanged) return;
    first = start;
    inside.replaceChildren(...entries.slice(start, start + DRAWN).map((entry, offset) => {
      const place = start + offset;
      const about = { role: "option", id: idOf(place), ariaSelected: place === current, ariaSetSize: entries.length, ariaPosInSet: place + 1 };
      return el("div.entry", about, { style: `top: ${place * HEIGHT}px; height: ${HEIGHT}px`, onclick: () => pick(entry, false) }, draw(entry));
    }));
  }

  function reveal() {
    const top = Math.max(0, current) * HEIGHT;
    box.scrollTop = clamp(box.scrollTop, top + HEIGHT - box.clientHeight, top);
    paint(true);
  }

  box.onscroll = () => paint(false);
  box.onkeydown = (event) => {
    const move = { ArrowDown: 1, ArrowUp: -1, PageDown: 10, PageUp: -10, Home: -Infinity, End: Infinity }[event.key];
    if (!move || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    pick(entries[clamp(current + move, 0, entries.length - 1)], true);
  };

  function show(all, chosen) {
    [entries, current] = [all, all.indexOf(chosen)];
    box.hidden = !all.length;
    inside.style.height = `${all.length * HEIGHT}px`;
    if (current < 0) box.removeAttribute("aria-activedescendant");
    else box.setAttribute("aria-activedescendant", idOf(current));
    queueMicrotask(reveal); // by then the list is in the page, and has a height
  }

  return { box, show };
}

// The number that a link's value spells, or undefined.
const linkedNumber = (text) => (text?.trim() && Number.isFinite(Number(text)) ? Number(text) : undefined);

// A block of answers, which is parsed when it is first needed.
const answerBlocks = new Map();
function answerBlock(id) {
  if (!answerBlocks.has(id)) answerBlocks.set(id, readBlock(id));
  return answerBlocks.get(id);
}

// The steps of `steps` that come last before `step`, and first after it.
const stepsAround = (steps, step) => [steps.findLast((each) => each < step), steps.find((each) => each > step)];

// Links to those of `stepsAround` that exist, as a sentence.
function linksAround(section, run, steps, step, others = {}) {
  const near = stepsAround(steps, step).filter((each) => each !== undefined);
  const links = near.map((each) => link.anchor(section, { ...others, run: run.number, step: each }, `step ${each}`));
  return near.length > 0 && el("span", " Nearest in this report: ", links.flatMap((each, place) => [each, place + 1 < near.length ? " and " : "."]));
}

// Gives a container new children. If the focus was in it, a control with the same `data-key` gets it, or else the container.
function redraw(container, ...children) {
  const focused = container.contains(document.activeElement) && document.activeElement;
  container.replaceChildren(...children.flat().filter(Boolean));
  if (!focused || focused.isConnected) return;
  const twin = [...container.querySelectorAll("[data-key]")].find((each) => each.dataset.key === focused.dataset.key);
  if (!twin) container.tabIndex = -1;
  (twin ?? container).focus({ preventScroll: true });
}

function keyed(key, element) {
  element.dataset.key = key;
  return element;
}
