// What the page shows is kept in the address, so that a link opens the same view and Back undoes a change.
// An example: #rollouts&rollouts.step=12&curves.zoom=3_9. The first word is the section to scroll to.

const link = (() => {
  const watchers = [];
  let state = parse(location.hash);

  function parse(hash) {
    const pairs = [...new URLSearchParams(hash.slice(1))];
    return { at: pairs[0]?.[1] === "" ? pairs[0][0] : "", values: new Map(pairs.filter(([, value]) => value !== "")) };
  }

  const format = ({ at, values }) => `#${[at, String(new URLSearchParams([...values]))].filter(Boolean).join("&")}`;

  // The values of one section, as strings. The address is anyone's to edit, so a section checks each value.
  function get(section) {
    const own = [...state.values].filter(([key]) => key.startsWith(`${section}.`));
    return Object.assign(Object.create(null), Object.fromEntries(own.map(([key, value]) => [key.slice(section.length + 1), value])));
  }

  function changed(section, changes, keepOthers) {
    const values = new Map([...state.values].filter(([key]) => keepOthers || !key.startsWith(`${section}.`)));
    for (const [key, value] of Object.entries(changes)) {
      if ([null, undefined, false, ""].includes(value)) values.delete(`${section}.${key}`);
      else values.set(`${section}.${key}`, String(value));
    }
    return { at: section, values };
  }

  function notify(watcher) {
    const values = get(watcher.section);
    const text = JSON.stringify(Object.entries(values).sort());
    if (text === watcher.seen) return;
    watcher.seen = text;
    watcher.show(values);
  }

  function enter(next, replace) {
    try {
      if (format(next) !== format(state)) history[replace ? "replaceState" : "pushState"](null, "", format(next));
    } catch {
      // A sandboxed frame has no history, and Safari limits how often it may change. The view changes all the same.
    }
    state = next;
    watchers.forEach(notify);
  }

  // Scrolls to the section that the address names, or to its `.linked` element, and moves the keyboard's focus there.
  function reveal() {
    const section = [...document.querySelectorAll("main > section")].find((each) => each.id === state.at);
    const target = section?.querySelector(".linked") ?? section;
    if (!target) return;
    if (target.tabIndex < 0) target.tabIndex = -1;
    target.focus({ preventScroll: true });
    target.scrollIntoView();
  }

  // Changes some of a section's values, in place. With `replace` (while typing, say), Back skips this change.
  const set = (section, changes, { replace = false } = {}) => enter(changed(section, changes, true), replace);

  // Goes to a section. If `values` are given, they replace all of the section's values.
  function open(section, values) {
    enter(changed(section, values ?? {}, !values), false);
    reveal();
  }

  // A link that does what `open` does, and that can be copied or opened in another tab.
  function anchor(section, values, ...children) {
    const address = () => format(changed(section, values ?? {}, !values));
    const element = el("a", { href: address() }, ...children);
    element.onfocus = element.onpointerenter = element.oncontextmenu = () => (element.href = address());
    element.onclick = (event) => {
      if (event.ctrlKey || event.metaKey || event.shiftKey) return;
      event.preventDefault();
      open(section, values);
    };
    return element;
  }

  // Calls `show(values)` now, and whenever the section's values change.
  function watch(section, show) {
    watchers.push({ section, show });
    notify(watchers.at(-1));
  }

  // Back and Forward restore the scroll position themselves. An address that was typed or pasted has none to restore.
  let isTyped = false;
  window.navigation?.addEventListener("navigate", (event) => (isTyped = event.navigationType !== "traverse"));
  addEventListener("hashchange", () => {
    state = parse(location.hash);
    watchers.forEach(notify);
    if (isTyped || !window.navigation) reveal();
  });

  return { get, set, open, anchor, watch, reveal };
})();

// The whole number that a link's value spells, or undefined.
const linkedInteger = (text) => (/^\d{1,15}$/.test(text ?? "") ? Number(text) : undefined);
