// A conversation: its turns, thoughts, calls, results and images, and each trained token's probability and version.

const PART_NAMES = { thought: "thought", call: "tool call", malformed: "tool call that can't be read" };
const FAILURE_NAMES = { cut: "cut off", calls: "failed tool call", failed: "failed episode" };
const TOKENS_AT_ONCE = 3000; // of one part; its middle is drawn on request

const tokenShade = (p) => `background: rgb(235 120 40 / ${Math.min(0.7, -Math.log(p) / 7).toFixed(2)})`;
const tokenText = (part, place, pieces) => (pieces ? (part.joined[place] ?? pieces[part.ids[place]]) : `${part.ids[place]} `);
const partText = (part, pieces) => (part.ids ? part.ids.map((_, place) => tokenText(part, place, pieces)).join("") : (part.text ?? ""));

const turnsText = (turns, pieces) =>
  turns.map((turn) => turn.parts.map((part) => partText(part, pieces)).join("")).join("\n");

const failureTags = (failures) => failures.map((kind) => el("span.tag.failure", FAILURE_NAMES[kind]));

function metricsView(metrics) {
  const figure = ([name, value]) => el("span", `${visible(name.replace(/^rewards\/(.*)\/mean$/, "$1 reward"))} `, el("b", number(value)));
  return Object.keys(metrics).length > 0 && el("div.metrics", Object.entries(metrics).map(figure));
}

// `context` has the `images`. For training it also has the tokens' `pieces`, the `step`, and a `label` for trained turns.
function turnsView(turns, context) {
  return turns.map(({ role, parts }) => {
    const trained = parts.reduce((sum, part) => sum + (part.ids?.length ?? 0), 0);
    const status = context.label && (trained ? context.label : "not trained");
    const head = el("div.role", el("b", visible(role === "tool" ? "tool result" : role)), status && el("span", status));
    const body = el("div.parts");
    const before = { version: undefined };
    let flow; // the element that consecutive untrained text and markup share
    // Markup is hidden only at a turn's edges. Between its words it may be something that the text quotes.
    const isContent = (part) => part.kind !== "markup";
    const [first, last] = [parts.findIndex(isContent), parts.findLastIndex(isContent)];
    for (const [place, part] of parts.entries()) {
      if (!part.ids && ["text", "markup"].includes(part.kind)) {
        flow ??= body.appendChild(el("pre.flow"));
        flow.append(el(isContent(part) ? "span.words" : first < place && place < last ? "span.faint" : "span.markup", visible(part.text)));
      } else {
        flow = undefined;
        body.append(partView(part, context, before));
      }
    }
    const kind = trained && context.label === "trained" ? "trained" : role === "tool" ? "result" : role === "assistant" ? "reply" : "given";
    const isMarkup = parts.length > 0 && first < 0;
    return el(`div.turn.${kind}${isMarkup ? ".markup" : ""}`, head, parts.length ? body : el("div.faint", "empty"));
  });
}

function partView(part, context, before) {
  if (part.kind === "gap") return el("div.gap", `About ${counted(part.size, "token")} are left out here. Raise --max-tokens to see them.`);
  if (part.kind === "image") {
    const isSaved = Object.hasOwn(context.images, part.digest);
    return isSaved ? el("img.thumbnail", { src: context.images[part.digest], alt: "An image that the model was shown" }) : el("span.tag.no-image", "image, not saved");
  }
  const content = part.ids ? tokensView(part, context, before) : el("pre", visible(part.text.trim()));
  return part.kind === "text" ? content : el(`div.part.${part.kind}`, el("div.kind", PART_NAMES[part.kind]), content);
}

function tokensView(part, context, before) {
  const versions = part.versions.flatMap(([version, count]) => Array(count).fill(version));
  const tokens = (low, high) => {
    const fragment = new DocumentFragment();
    for (let place = low; place < high; place++) {
      const [text, version] = [tokenText(part, place, context.pieces), versions[place]];
      const token = fragment.appendChild(document.createElement("span"));
      token.className = text.includes("\n") && !text.trim() ? "token breaks" : "token";
      token.textContent = visible(text);
      token.facts = { text, version, id: part.ids[place], p: part.p[place] };
      if (version >= 0) token.style = tokenShade(part.p[place]);
      if (version >= 0 && version !== (place ? versions[place - 1] : before.version)) token.dataset.version = version;
    }
    return fragment;
  };
  const [count, half] = [versions.length, TOKENS_AT_ONCE / 2];
  const view = el("div.tokens");
  if (count <= TOKENS_AT_ONCE + half || context.isSearched) view.append(tokens(0, count));
  else {
    const more = el("button.gap", `Show the ${counted(count - TOKENS_AT_ONCE, "token")} in between`);
    more.onclick = () => {
      view.closest(".answer").focus({ preventScroll: true });
      more.replaceWith(tokens(half, count - half));
    };
    view.append(tokens(0, half), more, tokens(count - half, count));
  }
  before.version = versions.at(-1);
  return view;
}

// The turns after the prompt, with a line that describes the token that the pointer, a finger or the arrow keys choose.
function inspectedTurns(turns, context) {
  const readout = el("span.readout", { ariaLive: "polite" }, el("span.faint", "Point at or tap a token, or use ← and →."));
  const view = el("div.answer", { tabIndex: 0, role: "group", ariaLabel: "The answer. Left and right arrows move through its tokens." }, turnsView(turns, context));
  const all = () => [...view.querySelectorAll(".token")];
  let current;

  function choose(token, scrolls) {
    if (!token?.facts || token === current) return;
    current?.classList.remove("chosen");
    (current = token).classList.add("chosen");
    const { text, id, p, version } = token.facts;
    const facts = version < 0 ? "from the data, not sampled" : `probability ${p}, version ${version}, staleness ${context.step - 1 - version}`;
    readout.replaceChildren(el("code", visible(JSON.stringify(text))), ` id ${id}, ${facts}`);
    if (scrolls) token.scrollIntoView({ block: "nearest" });
  }

  function move(by) {
    const tokens = all();
    choose(tokens[clamp(tokens.indexOf(current) + by, 0, tokens.length - 1)], true);
  }

  // Each press goes on to the next least likely token.
  let unlikely;
  function nextUnlikely() {
    const tokens = all().sort((a, b) => a.facts.p - b.facts.p);
    choose((unlikely = tokens[current === unlikely ? (tokens.indexOf(current) + 1) % tokens.length : 0]), true);
  }

  view.onclick = ({ target }) => choose(target);
  view.onpointermove = ({ target, pointerType, movementX, movementY }) => void (pointerType === "mouse" && (movementX || movementY || !current) && choose(target));
  view.onkeydown = (event) => {
    const by = { ArrowRight: 1, ArrowLeft: -1, Home: -Infinity, End: Infinity }[event.key];
    if (!by || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    move(by);
  };
  const buttons = el(
    "span.steppers",
    el("button", { ariaLabel: "Previous token", onclick: () => move(-1) }, "←"),
    el("button", { ariaLabel: "Next token", onclick: () => move(1) }, "→"),
    isSampled(turns) && el("button", { onclick: nextUnlikely }, "Least likely"),
  );
  return el("div", view, el("div.inspector", readout, buttons));
}

const isSampled = (turns) => turns.some((turn) => turn.parts.some((part) => part.versions?.some(([version]) => version >= 0)));

// A long prompt scrolls, and starts at its end, where the question is.
function promptView(turns, context) {
  const view = el("div.prompt", { role: "group", ariaLabel: "The prompt" }, el("div", turnsView(turns, context)));
  requestAnimationFrame(() => view.scrollHeight > view.clientHeight && (view.tabIndex = 0)); // for the keyboard to scroll it
  return view;
}

// Marks where `query` occurs in the container's conversations, also across tokens. `name` is a highlight of answers.css.
function markMatches(name, container, query) {
  const ranges = [];
  const pattern = new RegExp(query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "gi");
  for (const block of query ? container.querySelectorAll(".parts, pre.bad") : []) {
    const [nodes, walker] = [[], document.createTreeWalker(block, NodeFilter.SHOW_TEXT)];
    while (walker.nextNode()) if (!walker.currentNode.parentElement.matches(".kind, .gap")) nodes.push(walker.currentNode);
    let [place, passed] = [0, 0];
    const at = (offset) => {
      while (offset > passed + nodes[place].length) passed += nodes[place++].length;
      return [nodes[place], offset - passed];
    };
    for (const found of nodes.map((node) => node.data).join("").matchAll(pattern)) {
      const [[startContainer, startOffset], [endContainer, endOffset]] = [at(found.index), at(found.index + found[0].length)];
      if (ranges.length < 2000) ranges.push(new StaticRange({ startContainer, startOffset, endContainer, endOffset }));
    }
  }
  CSS.highlights?.set(name, new Highlight(...ranges));
}
