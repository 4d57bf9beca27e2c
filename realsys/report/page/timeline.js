// For each run: where its time goes, and when each part worked.

// A lane's name, and for each kind of span in it: its colour, and its words before a step's number.
const LANES = [
  ["generation", { generation: ["generation", "generating the groups of step"] }],
  ["environment", { workflow: ["workflow", "the longest time in the environment, tools and workflow code of a group of step"] }],
  ["reward", { reward: ["reward", "the slowest scoring of a group of step"] }],
  ["filter", { filter: ["filter", "the slowest should_accept of a group of step"] }],
  ["trainer", {
    batch: ["waiting", "waiting for the batch of step"],
    train: ["training", "training step"],
    lost: ["bad", "made again later: step"],
  }],
  ["offload", { sleep: ["offload", "offloading the servers before step"], wake_up: ["offload", "reloading the servers after step"] }],
  ["updates", { publish: ["updates", "writing version"], update: ["updates", "bringing the servers to version"] }],
  ["evaluation", { evaluation: ["evaluation", "evaluating step"] }],
  ["checkpoints", { checkpoint: ["checkpoints", "writing the checkpoint of step"] }],
];
const CONCURRENT_LANES = ["generation", "environment", "reward", "filter"]; // several steps' groups are in these at once
const MARKS = {
  start: (mark) => `started, ${new Date(mark.time * 1000).toLocaleString()}`,
  end: (mark) => mark.state,
  fault: (mark) => `${mark.worker} failed: ${mark.error}`,
  recovery: (mark) => `${mark.worker} runs again`,
  rollback: (mark) => `went back to step ${mark.step}`,
  stall: (mark) => mark.error,
  scale: (mark) => `scaled to ${mark.count} of ${mark.worker}`,
  pause: () => "paused",
  resume: () => "resumed",
};
const [LANE_HEIGHT, ROW_HEIGHT, MAX_ROWS, LISTED_MARKS] = [16, 12, 6, 500];

const markText = (mark) => visible(String(Object.hasOwn(MARKS, mark.kind) ? MARKS[mark.kind](mark) : mark.kind));
const isTrouble = (mark) => ["fault", "rollback", "stall"].includes(mark.kind) || mark.state === "failed";

function timelineSection(runs) {
  const range = new Extent("timeline");
  link.watch("timeline", ({ zoom }) => range.show(Math.max(...runs.map((run) => run.timeline.end)), true, zoom));
  const cards = runs.map((run) => {
    const [lanes, { marks }] = [new Lanes(run), run.timeline];
    return el(
      "div.card",
      runs.length > 1 && el("div.bar", el("h3", dot(run.colour), run.name)),
      run.verdict && verdict(run.verdict),
      lanes.tracks.length ? new Plot(range, `The timeline of ${run.name}`, lanes.height, lanes).element : el("p.faint", "This run has no timeline."),
      marks.length > 0 && folded(`Events: ${marks.length}`, () => eventList(marks)),
    );
  });
  const legend = [["batch", "waiting", "the trainer waits for a batch"], ["lost", "bad", "a rollback undid the step"]]
    .filter(([kind]) => runs.some((run) => Object.hasOwn(run.timeline.spans, kind)))
    .map(([, colour, words]) => el("span.faint", dot(`var(--${colour})`), words));
  return [el("div.bar", el("h2", "Timeline"), range.buttons(), legend, plotHint()), el("div.stack", cards)];
}

function verdict({ shares, finding, setting, reason }) {
  const parts = Object.entries(shares).filter(([, share]) => share >= 0.005);
  const words = (part) => (part === "training" ? part : `waiting for ${part}`);
  return [
    el("p.verdict", el("b", finding), " ", advice({ setting, reason })),
    el("div.shares", parts.map(([part, share]) => el("span", { style: `flex: ${share}; background: var(--${part})` }))),
    el("div.legend", parts.map(([part, share]) => el("span", dot(`var(--${part})`), `${words(part)} ${Math.round(100 * share)}%`))),
  ];
}

function eventList(marks) {
  const rows = marks.slice(-LISTED_MARKS).map((mark) =>
    el("tr", el("td.faint", clock(mark.at, 1)), el(isTrouble(mark) ? "td.bad" : "td", el("pre", markText(mark)))));
  return el("div.events", { tabIndex: 0 }, marks.length > LISTED_MARKS && `The last ${LISTED_MARKS}:`, el("table", rows));
}

// A lane's spans in the order of their starts, each in a row where it overlaps no other.
function layOut(name, kinds, given, lostSteps) {
  const spans = [];
  for (const [kind, [colour, words]] of Object.entries(kinds)) {
    const [flat, redone] = [given[kind] ?? [], new Set()];
    // A span of a step that a rollback undid is lost too, if a later one of its kind took its place.
    for (let n = flat.length - 3; n >= 0; n -= 3) {
      const step = flat[n + 2];
      spans.push({ kind, colour, words, start: flat[n], end: flat[n] + flat[n + 1], step, row: 0, lost: kind === "lost" || redone.has(step) });
      if (lostSteps.has(step)) redone.add(step);
    }
  }
  spans.reverse().sort((a, b) => a.start - b.start);
  const ends = [];
  for (const span of CONCURRENT_LANES.includes(name) ? spans : []) {
    const free = ends.findIndex((end) => end <= span.start);
    span.row = free >= 0 ? free : ends.length < MAX_ROWS ? ends.length : ends.indexOf(Math.min(...ends));
    ends[span.row] = span.end;
  }
  return { name, spans, rows: Math.max(1, ends.length), rowHeight: ends.length > 1 ? ROW_HEIGHT : LANE_HEIGHT };
}

// The content of a `Plot`. The last lane has the events, as spans without a length.
class Lanes {
  constructor(run) {
    const { spans, marks } = run.timeline;
    const lostSteps = new Set((spans.lost ?? []).filter((_, n) => n % 3 === 2));
    const events = marks.map((mark) => ({ mark, start: mark.at, end: mark.at, row: 0 })).sort((a, b) => a.start - b.start);
    this.run = run;
    this.events = { name: "events", spans: events, rows: 1, rowHeight: ROW_HEIGHT };
    this.lanes = [...LANES.map(([name, kinds]) => layOut(name, kinds, spans, lostSteps)), this.events].filter((lane) => lane.spans.length);
    let top = 4;
    for (const lane of this.lanes) [lane.top, top] = [top, top + lane.rows * lane.rowHeight + 5];
    this.height = top + AXIS_HEIGHT;
    this.tracks = this.lanes.map(({ spans }) => ({ count: spans.length, at: (index) => spans[index].start, hasLength: spans !== events }));
  }

  labels() {
    return this.lanes.map((lane) => [lane.name, lane.top + (lane.rows * lane.rowHeight) / 2]);
  }

  draw(context, plot) {
    for (const lane of this.lanes) {
      const shown = lane.spans.filter((span) => span.end >= plot.range.low && span.start <= plot.range.high);
      (lane === this.events ? drawEvents : shown.length > plot.width / 2 ? drawDensity : drawSpans)(context, plot, lane, shown);
    }
  }

  // The lane's span that is nearest to the pixel, within a fingertip's reach.
  cursorAt(x, y, plot) {
    const track = this.lanes.findLastIndex((lane) => lane.top - 3 <= y);
    if (track < 0 || x < plot.left - 3 || y > plot.bottom) return null;
    const { spans, top, rowHeight } = this.lanes[track];
    let [found, least] = [null, 12];
    spans.forEach((span, index) => {
      const [across, above] = [Math.max(0, plot.x(span.start) - x, x - plot.x(span.end)), top + span.row * rowHeight];
      const distance = across + Math.max(0, above - y, y - (above + rowHeight - 1));
      if (distance < least) [found, least] = [{ track, index }, distance];
    });
    return found;
  }

  y({ track, index }) {
    const { spans, top, rowHeight } = this.lanes[track];
    return top + (spans[index].row + 0.5) * rowHeight;
  }

  describe({ track, index }, plot) {
    const { spans } = this.lanes[track];
    const { mark, kind, words, step, start, end, lost } = spans[index];
    if (!mark) return [el("div", `${words} ${step}: ${duration(end - start)}${lost && kind !== "lost" ? ", undone by a rollback" : ""}`)];
    const beside = spans.filter((each) => each.mark !== mark && Math.abs(plot.x(each.start) - plot.x(start)) <= 3).slice(0, 4);
    return [spans[index], ...beside].map((each, n) => el(n ? "div.faint" : "div", `${clock(each.start, 1)} ${markText(each.mark).slice(0, 400)}`));
  }

  destinations({ track, index }) {
    const { mark, kind, step, lost } = this.lanes[track].spans[index];
    return mark ? [] : [destinationOf(this.run, step, { isEvaluation: kind === "evaluation", lost })];
  }
}

function drawEvents(context, plot, lane, events) {
  for (const { mark } of events.sort((a, b) => isTrouble(a.mark) - isTrouble(b.mark))) {
    context.fillStyle = themed(isTrouble(mark) ? "bad" : "faint");
    context.fillRect(plot.x(mark.at) - 2, lane.top, 4, lane.rowHeight);
    if (isTrouble(mark)) context.fillRect(plot.x(mark.at) - 0.5, 0, 1, lane.top);
  }
}

function drawSpans(context, plot, lane, spans) {
  Object.assign(context, { textAlign: "center", font: "10px system-ui, sans-serif" });
  for (const span of spans) {
    const [from, to] = [Math.max(plot.left, plot.x(span.start)), Math.min(plot.left + plot.width, plot.x(span.end))];
    const y = lane.top + span.row * lane.rowHeight;
    context.fillStyle = themed(span.colour);
    context.fillRect(from, y, Math.max(1, to - from - (to - from > 4 ? 1 : 0)), lane.rowHeight - 1);
    context.fillStyle = "#fff";
    const fits = span.colour !== "waiting" && to - from > 6 + 7 * String(span.step).length;
    if (fits) context.fillText(span.step, (from + to) / 2, y + lane.rowHeight / 2);
  }
}

// Where spans are narrower than pixels, a column's height is the share of its time that they fill.
function drawDensity(context, plot, lane, spans) {
  const [columns, height] = [Math.ceil(plot.width), lane.rows * lane.rowHeight - 1];
  const filled = new Map();
  for (const span of spans) {
    if (!filled.has(span.colour)) filled.set(span.colour, new Float32Array(columns));
    const [shares, from, to] = [filled.get(span.colour), plot.x(span.start) - plot.left, plot.x(span.end) - plot.left];
    for (let column = Math.max(0, Math.floor(from)); column < Math.min(columns, to); column++) {
      shares[column] += (Math.min(to, column + 1) - Math.max(from, column)) / lane.rows;
    }
  }
  const below = new Float32Array(columns);
  for (const [colour, shares] of [...filled].sort(([a], [b]) => (a === "waiting") - (b === "waiting"))) {
    context.fillStyle = themed(colour);
    shares.forEach((share, column) => {
      const size = share && Math.min(height - below[column], Math.max(1, share * height));
      context.fillRect(plot.left + column, lane.top + height - (below[column] += size), 1, size);
    });
  }
}
