// A chart for each metric, with a line for each run.

const MAIN_CURVES = [
  "reward", "eval/reward", "completions/mean_length", "entropy", "tokens_per_second", "staleness/mean",
  "sampling/sampling_logp_difference/mean", "grad_norm", "loss", "kl", "frac_reward_zero_std", "completions/clipped_ratio",
];
const SHOWN_CURVES = 8;

function curvesSection(runs, showStep) {
  const range = new Extent(0, 1, false);
  const along = (run) => (range.timed ? run.elapsed : run.curves.step);
  const setAxis = (axis) => {
    const timed = axis === "time";
    range.setWhole(0, Math.max(...runs.map((run) => (timed ? run.elapsed : run.curves.step).at(-1) ?? 0)), timed);
  };
  setAxis("step");
  const names = [...new Set(runs.flatMap((run) => Object.keys(run.curves)))].filter((name) => name !== "step").sort();
  const main = MAIN_CURVES.filter((name) => names.includes(name)).slice(0, SHOWN_CURVES);
  const others = names.filter((name) => !main.includes(name));
  const chart = (name) => el("div.card", el("h3", { title: name }, visible(name)), curve(name, runs, range, along, showStep).canvas);
  const searchable = () => {
    const charts = others.map(chart);
    const filter = ({ target }) => charts.forEach((each, n) => (each.hidden = !others[n].includes(target.value)));
    const search = el("input", { type: "search", placeholder: "Filter by name", ariaLabel: "Filter by name", oninput: filter });
    return el("div.stack", search, el("div.charts", charts));
  };
  const axes = choice("Horizontal axis", [["step", "by step"], ["time", "by training time"]], setAxis);
  const hint = el("span.faint.end", "Drag to zoom. Shift-click a step for its rollouts.");
  return [
    el("div.bar", el("h2", "Curves"), axes, range.buttons(), hint),
    names.length ? el("div.charts", main.map(chart)) : el("div.card.faint", "No step has ended yet."),
    others.length > 0 && folded(`${others.length} more metrics`, searchable),
  ];
}

function curve(name, runs, range, along, showStep) {
  // Of each run, the lines of its metrics that have this one.
  const series = runs.filter((run) => Object.hasOwn(run.curves, name)).map((run) => {
    const values = run.curves[name];
    return { run, values, lines: [...values.keys()].filter((line) => values[line] !== null) };
  }).filter((each) => each.lines.length);
  const nearest = ({ run, lines }, at) =>
    lines.reduce((best, line) => (Math.abs(along(run)[line] - at) < Math.abs(along(run)[best] - at) ? line : best));

  function draw(context, plot) {
    const drawn = series.map(({ run, values, lines }) =>
      ({ run, sparse: lines.length < values.length / 2, points: thinned(plot, along(run), values, lines) }));
    const all = drawn.flatMap((each) => each.points);
    if (!all.length) return;
    let [low, high] = [Math.min(...all.map((each) => each.low)), Math.max(...all.map((each) => each.high))];
    if (high - low <= 1e-9 * Math.abs(high)) [low, high] = [low - (Math.abs(low) || 1) / 2, high + (Math.abs(high) || 1) / 2];
    const y = (value) => plot.bottom - 6 - ((value - low) / (high - low)) * (plot.bottom - 14);
    for (const value of ticks(low, high, 5.5)[0]) {
      context.fillStyle = themed("rule");
      context.fillRect(plot.left, Math.round(y(value)), plot.width, 1);
      plot.label(context, number(value), y(value));
    }
    plot.clip(context);
    for (const { run, sparse, points } of drawn) {
      context.setLineDash(sparse ? [3, 4] : []); // nothing was measured in between
      Object.assign(context, { strokeStyle: run.colour, fillStyle: run.colour, lineWidth: 1.6, lineJoin: "round" });
      context.globalAlpha = 0.18;
      for (const each of points) context.fillRect(each.x - 1, y(each.high), 2, y(each.low) - y(each.high));
      context.globalAlpha = 1;
      context.beginPath();
      for (const each of points) context.lineTo(each.x, y(each.mean));
      context.stroke();
      for (const each of points.length <= 12 ? points : []) context.fillRect(each.x - 2, y(each.mean) - 2, 4, 4);
    }
  }

  const describe = (at) => series.map((each) => {
    const line = nearest(each, at);
    const whose = runs.length > 1 ? `${each.run.name}, ` : "";
    return el("div", dot(each.run.colour), `${whose}step ${each.run.curves.step[line]}: `, el("b", String(each.values[line])));
  });
  const pick = (at) => series.length && showStep(series[0].run, series[0].run.curves.step[nearest(series[0], at)]);
  return new Plot(range, name, { left: 46, height: 130, draw, describe, pick });
}

// At most a point for every two pixels, with the mean and the range of those that it stands for.
function thinned(plot, xs, values, lines) {
  const points = [];
  lines.forEach((line, n) => {
    // One point beyond each edge is kept, so that the line runs up to the edge.
    if (xs[lines[n + 1]] < plot.range.low || xs[lines[n - 1]] > plot.range.high) return;
    const [x, value] = [2 * Math.round(plot.x(xs[line]) / 2), values[line]];
    if (points.at(-1)?.x !== x) points.push({ x, low: value, high: value, mean: 0, count: 0 });
    const point = points.at(-1);
    [point.low, point.high] = [Math.min(point.low, value), Math.max(point.high, value)];
    point.mean += (value - point.mean) / ++point.count;
  });
  return points;
}
