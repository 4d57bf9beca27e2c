// For each run: where its time goes, and when each part worked.

// A lane's name, and for each kind of span in it: its colour, and its words before a step's number.
const LANES = [
  ["generation", { generation: ["generation", "generating the groups of step"] }],
  ["reward", { reward: ["reward", "the slowest scoring of a group of step"] }],
  ["trainer", {
    batch: ["waiting", "waiting for the batch of step"],
    train: ["training", "training step"],
    lost: ["bad", "made again later: step"],
  }],
  ["updates", { publish: ["updates", "writing version"], update: ["updates", "bringing the servers to version"] }],
  ["evaluation", { evaluation: ["evaluation", "evaluating step"] }],
  ["checkpoints", { checkpoint: ["checkpoints", "writing the checkpoint of step"] }],
];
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

const markText = (mark) => visible(MARKS[mark.kind]?.(mark) ?? mark.kind);
const isTrouble = (mark) => ["fault", "rollback", "stall"].includes(mark.kind) || mark.state === "failed";

function timelineSection(runs, showStep) {
  const range = new Extent(0, Math.max(...runs.map((run) => run.timeline.end)), true);
  const cards = runs.map((run) => el(
    "div.card",
    runs.length > 1 && el("div.bar", el("h3", dot(run.colour), run.name)),
    run.verdict && verdict(run.verdict),
    lanesPlot(run, range, showStep).canvas,
    run.timeline.marks.length > 0 && folded(`Events: ${run.timeline.marks.length}`, () => eventList(run.timeline.marks)),
  ));
  const hint = el("span.faint.end", "In the trainer's lane, grey is the wait for a batch, and red a step that was lost.");
  return [el("div.bar", el("h2", "Timeline"), range.buttons(), hint), el("div.stack", cards)];
}

function verdict({ shares, finding, setting, reason }) {
  const parts = Object.entries(shares).filter(([, share]) => share >= 0.005);
  const words = (part) => (part === "training" ? part : `waiting for ${part}`);
  return [
    el("p.verdict", el("b", finding), " Try ", el("code", setting), `: ${reason}`),
    el("div.shares", parts.map(([part, share]) => el("span", { style: `flex: ${share}; background: var(--${part})` }))),
    el("div.legend", parts.map(([part, share]) => el("span", dot(`var(--${part})`), `${words(part)} ${Math.round(100 * share)}%`))),
  ];
}

function eventList(marks) {
  const rows = marks.slice(-LISTED_MARKS).map((mark) =>
    el("tr", el("td.faint", clock(mark.at, 1)), el(isTrouble(mark) ? "td.bad" : "td", el("pre", markText(mark)))));
  return el("div.events", marks.length > LISTED_MARKS && `The last ${LISTED_MARKS}:`, el("table", rows));
}

// Several steps' groups are generated at once, so a lane has as many rows as its spans need.
function layOut(name, kinds, given) {
  const spans = Object.entries(kinds).flatMap(([kind, [colour, words]]) => {
    const flat = given[kind] ?? [];
    return Array.from({ length: flat.length / 3 }, (_, n) =>
      ({ colour, words, start: flat[3 * n], end: flat[3 * n] + flat[3 * n + 1], step: flat[3 * n + 2], row: 0 }));
  }).sort((a, b) => a.start - b.start);
  const ends = [];
  for (const span of name === "generation" || name === "reward" ? spans : []) {
    const free = ends.findIndex((end) => end <= span.start);
    span.row = free >= 0 ? free : ends.length < MAX_ROWS ? ends.length : ends.indexOf(Math.min(...ends));
    ends[span.row] = span.end;
  }
  return { name, spans, rows: Math.max(1, ends.length), rowHeight: ends.length > 1 ? ROW_HEIGHT : LANE_HEIGHT };
}

function lanesPlot(run, range, showStep) {
  const { marks } = run.timeline;
  const lanes = LANES.map(([name, kinds]) => layOut(name, kinds, run.timeline.spans)).filter((lane) => lane.spans.length);
  let top = 4;
  for (const lane of lanes) [lane.top, top] = [top, top + lane.rows * lane.rowHeight + 5];

  function draw(context, plot) {
    for (const lane of lanes) plot.label(context, lane.name, lane.top + (lane.rows * lane.rowHeight) / 2);
    if (marks.length) plot.label(context, "events", top + 6);
    plot.clip(context);
    for (const lane of lanes) {
      const shown = lane.spans.filter((span) => span.end >= range.low && span.start <= range.high);
      (shown.length > plot.width / 2 ? drawDensity : drawSpans)(context, plot, lane, shown);
    }
    for (const mark of marks.toSorted((a, b) => isTrouble(a) - isTrouble(b))) {
      context.fillStyle = themed(isTrouble(mark) ? "bad" : "faint");
      context.fillRect(plot.x(mark.at) - 2, top, 4, 12);
      if (isTrouble(mark)) context.fillRect(plot.x(mark.at) - 0.5, 0, 1, top);
    }
  }

  const near = (at, start, end) => plot.x(start) - 3 <= plot.x(at) && plot.x(at) <= plot.x(end) + 3;
  const spanAt = (at, y) => {
    const lane = lanes.findLast((each) => each.top <= y);
    const row = lane && Math.floor((y - lane.top) / lane.rowHeight);
    const close = lane?.spans.filter((span) => span.row === row && near(at, span.start, span.end));
    return close?.find((span) => span.start <= at && at <= span.end) ?? close?.[0];
  };
  const describe = (at, y) => {
    if (y >= top) return marks.filter((mark) => near(at, mark.at, mark.at)).slice(0, 5).map((mark) => el("div", markText(mark).slice(0, 400)));
    const span = spanAt(at, y);
    return span ? [`${span.words} ${span.step}: ${duration(span.end - span.start)}`] : [];
  };
  const pick = (at, y) => spanAt(at, y) && showStep(run, spanAt(at, y).step);
  const height = top + (marks.length ? 16 : 0) + AXIS_HEIGHT;
  const plot = new Plot(range, `The timeline of ${run.name}`, { left: 78, height, draw, describe, pick });
  return plot;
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
