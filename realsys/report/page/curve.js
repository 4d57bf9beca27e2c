// One metric's chart, with a curve for each run. A `line` is one of metrics.jsonl: an index into the run's values.

const CURVE_HEIGHT = 130;
const UPDATE_METRICS = ["loss", "grad_norm"]; // their charts mark a skipped update as a gap

// What one run has of a metric. `lines` have a value or a gap, and the curve breaks at each gap.
function seriesOf(run, name) {
  const values = Object.hasOwn(run.curves, name) ? run.curves[name] : [];
  const gaps = new Set(Object.hasOwn(run.gaps, name) ? run.gaps[name] : []);
  const lines = [];
  values.forEach((value, line) => (value !== null || gaps.has(line)) && lines.push(line));
  const isMarked = (line) => gaps.has(line) || (UPDATE_METRICS.includes(name) && run.skippedSteps.has(run.curves.step[line]));
  return { run, values, lines, gaps, marked: lines.filter(isMarked) };
}

function curveCard(name, runs, range) {
  const series = runs.map((run) => seriesOf(run, name)).filter((each) => each.lines.length);
  const gaps = series.reduce((sum, each) => sum + each.gaps.size, 0);
  const plot = new Plot(range, visible(name), CURVE_HEIGHT, new Curve(name, series, range, runs.length > 1));
  const title = el("div.title", el("h3", breakable(name)), gaps > 0 && el("span.bad", `not finite at ${counted(gaps, "step")}`));
  return el("div.card.chart", title, plot.element);
}

// The content of a `Plot`.
class Curve {
  constructor(name, series, range, isCompared) {
    Object.assign(this, { name, series, range, isCompared });
    this.tracks = series.map(({ run, lines }) => ({ count: lines.length, at: (index) => this.along(run)[lines[index]] }));
  }

  along(run) {
    return this.range.timed ? run.elapsed : run.curves.step;
  }

  // The indices that are in view, and one beyond each edge, so that the curve runs up to the edge.
  inView({ count, at }) {
    const [first, beyond] = [bisect(count, (index) => at(index) >= this.range.low), bisect(count, (index) => at(index) > this.range.high)];
    return first === count || beyond === 0 ? [0, -1] : [Math.max(0, first - 1), Math.min(count - 1, beyond)];
  }

  // Also fits the vertical axis to what is in view.
  labels(plot) {
    let [low, high] = [Infinity, -Infinity];
    this.series.forEach(({ values, lines }, track) => {
      const [first, last] = this.inView(this.tracks[track]);
      for (let index = first; index <= last; index++) {
        const value = values[lines[index]];
        if (value !== null && value < low) low = value;
        if (value !== null && value > high) high = value;
      }
    });
    const isEmpty = low > high;
    if (isEmpty) [low, high] = [0, 1];
    if (high - low <= 1e-9 * Math.abs(high)) [low, high] = [low - (Math.abs(low) || 1) / 2, high + (Math.abs(high) || 1) / 2];
    this.heightOf = (value) => plot.bottom - 8 - ((value - low) / (high - low)) * (plot.bottom - 16);
    const [values, apart] = isEmpty ? [[], 1] : ticks(low, high, 5.5);
    this.rules = values.map(this.heightOf);
    return tickLabels(values, apart).map((text, n) => [text, this.rules[n]]);
  }

  draw(context, plot) {
    context.fillStyle = themed("rule");
    for (const y of this.rules) context.fillRect(plot.left, Math.round(y), plot.width, 1);
    this.series.forEach((each, track) => this.drawMarks(context, plot, each, track));
    this.drawn = this.series.map((each, track) => this.thinned(plot, each, track));
    this.series.forEach((each, track) => this.drawCurve(context, each, this.drawn[track]));
    if (this.drawn.some((points) => points.length)) return;
    const hasGaps = this.series.some(({ lines, gaps }, track) => gaps.has(lines[this.inView(this.tracks[track])[1]]));
    Object.assign(context, { fillStyle: themed(hasGaps ? "bad" : "faint"), textAlign: "center" });
    context.fillText(hasGaps ? "no finite value" : "no value here", plot.left + plot.width / 2, plot.bottom / 2);
  }

  // Gaps are bands, skipped updates are ticks on the axis, and changes of settings are dashed lines.
  drawMarks(context, plot, { run, marked }, track) {
    const xs = this.along(run);
    for (const [from, to] of pixelStretches(plot, xs, marked)) {
      Object.assign(context, { fillStyle: themed("bad"), globalAlpha: 0.16 });
      context.fillRect(from, 0, to - from, plot.bottom);
      Object.assign(context, { fillStyle: this.isCompared ? run.colour : themed("bad"), globalAlpha: 1 });
      context.fillRect(from, 3 * track, to - from, 3);
    }
    context.fillStyle = themed("bad");
    for (const [from, to] of pixelStretches(plot, xs, run.skippedLines)) context.fillRect(from, plot.bottom - 3, to - from, 3);
    context.fillStyle = this.isCompared ? run.colour : themed("ink");
    for (const line of new Set(run.changes.map((change) => change.line))) {
      const x = Math.round(plot.x(xs[line] ?? 0));
      for (let y = 0; y < plot.bottom; y += 6) context.fillRect(x, y, 1, 3);
    }
  }

  drawCurve(context, { run, values, lines }, points) {
    const y = this.heightOf;
    context.setLineDash(lines.length < values.length / 2 ? [3, 4] : []); // nothing was measured in between
    Object.assign(context, { strokeStyle: run.colour, fillStyle: run.colour, lineWidth: 1.6, lineJoin: "round", globalAlpha: 0.18 });
    for (const each of points) context.fillRect(each.x - 1, y(each.high), 2, y(each.low) - y(each.high));
    context.globalAlpha = 1;
    context.beginPath();
    for (const each of points) context[each.isAfterGap ? "moveTo" : "lineTo"](each.x, y(each.mean));
    context.stroke();
    points.forEach((each, n) => {
      const isAlone = (each.isAfterGap || n === 0) && (points[n + 1]?.isAfterGap ?? true);
      const half = points.length <= 12 ? 2 : isAlone ? 1.5 : 0;
      context.fillRect(each.x - half, y(each.mean) - half, 2 * half, 2 * half);
    });
  }

  // At most a point for every two pixels, with the mean and the range of the values that it stands for.
  thinned(plot, { values, lines }, track) {
    const [points, [first, last]] = [[], this.inView(this.tracks[track])];
    let [point, column, isAfterGap] = [null, null, false];
    for (let index = first; index <= last; index++) {
      const [x, value] = [plot.x(this.tracks[track].at(index)), values[lines[index]]];
      if (value === null) {
        isAfterGap = true;
        continue;
      }
      if (column !== Math.round(x / 2)) {
        column = Math.round(x / 2);
        points.push((point = { x: 2 * column, low: value, high: value, mean: 0, count: 0, isAfterGap }));
        isAfterGap = false;
      }
      point.low = Math.min(point.low, value);
      point.high = Math.max(point.high, value);
      point.mean += (value - point.mean) / ++point.count;
    }
    return points;
  }

  // The run whose curve passes nearest to the pixel, and its nearest step. Of curves that coincide, the one on top.
  cursorAt(x, y, plot) {
    if (x < plot.left - 3 || !this.series.length) return null;
    const candidates = this.series.map((each, track) => {
      const { count, at } = this.tracks[track];
      const index = this.markedNear(each, x, plot) ?? nearest(count, at, plot.value(x));
      const away = Math.max(0, plot.x(at(0)) - x, x - plot.x(at(count - 1)));
      const curveY = each.gaps.has(each.lines[index]) ? this.y({ track, index }, plot) : this.curveHeight(track, x);
      return { track, index, distance: Math.hypot(away, curveY - y) };
    });
    return candidates.reduce((best, each) => (each.distance <= best.distance ? each : best));
  }

  // Where steps are denser than pixels, a gap could not be pointed at, so one that is near wins.
  markedNear({ run, lines, marked }, x, plot) {
    const xs = this.along(run);
    const line = marked[nearest(marked.length, (n) => xs[marked[n]], plot.value(x))];
    const isDense = plot.x(xs.at(-1)) - plot.x(xs[0]) < 3 * lines.length;
    return isDense && Math.abs(plot.x(xs[line]) - x) <= 3 ? bisect(lines.length, (index) => lines[index] >= line) : null;
  }

  curveHeight(track, x) {
    const points = this.drawn[track];
    if (!points.length) return Infinity;
    const next = bisect(points.length, (n) => points[n].x >= x);
    const [before, after] = [points[next - 1] ?? points[next], points[next] ?? points[next - 1]];
    return this.heightOf(before.mean + (after.mean - before.mean) * (after === before ? 0 : (x - before.x) / (after.x - before.x)));
  }

  y({ track, index }) {
    const { values, lines } = this.series[track];
    return values[lines[index]] === null ? 3 * track + 2 : this.heightOf(values[lines[index]]);
  }

  // Each run's line that is nearest to the cursor.
  rows(cursor) {
    const place = this.tracks[cursor.track].at(cursor.index);
    return this.series.map(({ run, values, lines }, track) => {
      const line = lines[track === cursor.track ? cursor.index : nearest(lines.length, this.tracks[track].at, place)];
      return { run, line, step: run.curves.step[line], value: values[line], isChosen: track === cursor.track };
    });
  }

  describe(cursor, plot) {
    return this.rows(cursor).flatMap(({ run, line, step, value, isChosen }) => {
      const xs = this.along(run);
      const isNear = (change) => Math.abs(change.line + 0.5 - line) < 1 || Math.abs(plot.x(xs[change.line]) - plot.x(xs[line])) <= 3;
      const figure = value === null ? el("b.bad", "not finite") : el("b", String(value));
      const skipped = run.skippedSteps.has(step) && el("span.bad", ", update skipped");
      return [
        el(isChosen ? "div" : "div.faint", dot(run.colour), `${this.isCompared ? `${run.name}, ` : ""}step ${step}: `, figure, skipped),
        ...run.changes.filter(isNear).slice(0, 6).map((change) => el("div.faint", `after step ${change.step}, ${changeText(change).slice(0, 200)}`)),
      ];
    });
  }

  destinations(cursor) {
    const isEvaluation = this.name.startsWith("eval/") || this.name === "time/eval";
    // A named set's metrics are eval/<set>/...
    const [, set, rest] = this.name.split("/");
    const setOf = (run) => rest && Object.keys(run.config).some((key) => `${key}.`.startsWith(`data.eval.${set}.`)) && set;
    return this.rows(cursor)
      .sort((a, b) => b.isChosen - a.isChosen)
      .map(({ run, step }) => ({ run: this.isCompared && run, ...destinationOf(run, step, { isEvaluation, set: setOf(run) }) }));
  }
}

// The stretches of pixels that these lines cover, each reaching halfway to its neighbours and at least 3 pixels wide.
function pixelStretches(plot, xs, lines) {
  const stretches = [];
  for (const line of lines) {
    const [before, x, after] = [xs[line - 1] ?? xs[line], xs[line], xs[line + 1] ?? xs[line]].map((each) => plot.x(each));
    const [from, to] = [Math.round(Math.min((before + x) / 2, x - 1.5)), Math.round(Math.max((x + after) / 2, x + 1.5))];
    if (from <= stretches.at(-1)?.[1]) stretches.at(-1)[1] = to;
    else stretches.push([from, to]);
  }
  return stretches;
}
