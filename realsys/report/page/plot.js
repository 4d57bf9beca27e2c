// A canvas with a horizontal axis, which is read and zoomed by mouse, touch or keys. Curves and timelines draw on it.

const [AXIS_HEIGHT, PLOT_FONT] = [18, "11px system-ui, sans-serif"];
const PLOT_KEYS = "← → move. ↑ ↓ change the run or lane.\n+ − 0 zoom. Enter opens the answers.";

// How to use a plot. The style sheet shows the sentence for the device at hand.
const plotHint = () => el(
  "span.hint.faint.end",
  el("span.for-mouse", "Drag to zoom. Click a step for its answers."),
  el("span.for-touch", "Drag or pinch to zoom. Tap a step for its answers."),
);

// Where a step's training answers are, or its evaluation's. A destination without a section is only a note.
function destinationOf(run, step, { isEvaluation, set, lost }) {
  const values = { run: run.number, step };
  if (!isEvaluation && step === 0) return { text: "Step 0 comes before training, and has no rollouts" };
  if (!isEvaluation) return { text: `Rollouts of step ${step}`, section: "rollouts", values: { ...values, lost: lost && 1 } };
  if (lost) return { text: "A rollback undid this evaluation, and moved its answers to undone/" };
  if (!byId("evaluations")) return { text: "This report has no answers of evaluations" };
  return { text: `Evaluation of step ${step}`, section: "evaluations", values: { ...values, set } };
}

// `content` has what is particular to a chart. A cursor is `{track, index}`: a run's point, or a lane's span.
//   tracks                    each with `count` items, in the order of `at(index)`, their place on the axis
//   labels(plot)              those on the left, as `[text, y]`
//   draw(context, plot)
//   cursorAt(x, y, plot)      the item at a pixel, if there is one
//   y(cursor, plot)
//   describe(cursor, plot)    the tooltip's lines
//   destinations(cursor)      where its answers are. The first is that of the cursor's own item
class Plot {
  static active = null; // the plot whose tooltip is shown

  constructor(range, label, height, content) {
    Object.assign(this, { range, height, content, bottom: height - AXIS_HEIGHT, fingers: new Map() });
    this.canvas = el("canvas", { role: "application", ariaRoleDescription: "chart", ariaLabel: label, ariaDescription: PLOT_KEYS, tabIndex: 0 });
    this.canvas.style.height = `${height}px`;
    [this.marker, this.selection] = [el("div.marker", { hidden: true }), el("div.selection", { hidden: true })];
    this.element = el("div.plot", this.canvas, this.marker, this.selection);
    this.followPointers();
    this.followKeys();
    range.plots.push(this);
    new ResizeObserver(() => this.redraw()).observe(this.canvas);
    darkTheme.addEventListener("change", () => this.redraw());
  }

  x(value) {
    return this.left + ((value - this.range.low) / (this.range.high - this.range.low)) * this.width;
  }

  value(x) {
    return this.range.low + ((x - this.left) / this.width) * (this.range.high - this.range.low);
  }

  redraw() {
    const { canvas, content } = this;
    if (Plot.active === this) Plot.hideTip();
    if (!canvas.clientWidth) return;
    [canvas.width, canvas.height] = [canvas.clientWidth, this.height].map((size) => Math.round(size * devicePixelRatio));
    const context = canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(context, { font: PLOT_FONT, textBaseline: "middle", textAlign: "right", fillStyle: themed("faint") });
    const labels = content.labels(this);
    this.left = Math.ceil(clamp(Math.max(...labels.map(([text]) => context.measureText(text).width)), 24, 110)) + 8;
    this.width = Math.max(1, canvas.clientWidth - this.left - 6);
    for (const [text, y] of labels) context.fillText(text, this.left - 7, y, this.left - 7);
    this.drawAxis(context);
    context.save();
    context.beginPath();
    context.rect(this.left - 3, 0, this.width + 9, this.bottom);
    context.clip();
    content.draw(context, this);
    context.restore();
  }

  drawAxis(context) {
    const { low, high, timed } = this.range;
    const spell = (value, apart) => (timed ? clock(value, decimalsFor(apart)) : Math.round(value).toLocaleString("en"));
    const room = Math.max(40, context.measureText(spell(high, (high - low) / 20)).width + 22);
    const [values, apart] = ticks(low, high, Math.max(2, this.width / room), timed);
    let free = 0; // where the label before ends
    context.textAlign = "left";
    for (const value of values.filter((each) => timed || Math.abs(each - Math.round(each)) < 1e-6)) {
      const text = spell(value, apart);
      const { width } = context.measureText(text);
      const start = Math.min(this.x(value) - width / 2, this.canvas.clientWidth - width);
      context.fillStyle = themed("rule");
      context.fillRect(Math.round(this.x(value)), 0, 1, this.bottom);
      if (start < free) continue;
      context.fillStyle = themed("faint");
      context.fillText(text, start, this.bottom + 11);
      free = start + width + 4;
    }
  }

  // Shows the cursor's item. A tooltip that `isPinned` stays when the mouse leaves, and has links to the answers.
  point(cursor, isPinned, at = cursor && this.content.tracks[cursor.track].at(cursor.index)) {
    Plot.hideTip();
    if (!cursor) return;
    const [x, y] = [clamp(this.x(at), this.left, this.left + this.width), clamp(this.content.y(cursor, this), 0, this.bottom)];
    Object.assign(this, { cursor, isPinned });
    Plot.active = this;
    Object.assign(this.marker, { hidden: false, style: `left: ${x}px; top: ${y}px` });
    const links = (isPinned ? this.content.destinations(cursor) : []).map(({ run, text, section, values }) => {
      const words = run ? [dot(run.colour), `${run.name}: ${text}`] : [text];
      return section ? link.anchor(section, values, ...words, " →") : el("div.faint", words);
    });
    const help = this.canvas.matches(":focus-visible") ? [el("div.keys.faint", { ariaHidden: "true" }, PLOT_KEYS)] : [];
    const box = this.canvas.getBoundingClientRect();
    showTip({ clientX: box.left + x, clientY: box.top + y }, this.content.describe(cursor, this), links, help);
    byId("tip").classList.toggle("pinned", isPinned);
  }

  static hideTip() {
    if (Plot.active) Plot.active.marker.hidden = true;
    Plot.active = null;
    hideTip();
  }

  openAnswers(cursor) {
    const [{ section, values } = {}] = cursor ? this.content.destinations(cursor) : [];
    if (section) link.open(section, values);
    else this.point(cursor, true);
  }

  followPointers() {
    const { canvas, range, fingers } = this;
    const xOf = (event) => event.clientX - canvas.getBoundingClientRect().left;
    const under = (event) => this.content.cursorAt(xOf(event), event.offsetY, this);
    const isPinned = () => Plot.active === this && this.isPinned;
    // On an item that has a length, which is a span, the marker follows the pointer.
    const pointAt = (event, pins) => {
      const cursor = under(event);
      this.point(cursor, pins, cursor && this.content.tracks[cursor.track].hasLength ? this.value(xOf(event)) : undefined);
    };
    let gesture = null; // "drag" or "pinch", from when it is recognised until the next press

    // Two fingers keep the values that they came down on.
    const pinch = () => {
      const [first, second] = fingers.values();
      const perPixel = (second.value - first.value) / (second.x - first.x);
      if (!(perPixel > 0 && perPixel < Infinity)) return;
      const low = first.value - (first.x - this.left) * perPixel;
      range.zoom(low, low + this.width * perPixel, { replace: gesture === "pinch" });
      gesture = "pinch";
    };
    canvas.onpointerdown = (event) => {
      if (event.button) return;
      if (!fingers.size) gesture = null;
      fingers.set(event.pointerId, { from: xOf(event), x: xOf(event), value: this.value(xOf(event)) });
      canvas.setPointerCapture(event.pointerId);
    };
    canvas.onpointermove = (event) => {
      const finger = fingers.get(event.pointerId);
      if (!finger) return isPinned() || pointAt(event, false);
      finger.x = xOf(event);
      this.selection.hidden = true;
      if (fingers.size > 1) return pinch();
      const width = Math.abs(finger.x - finger.from);
      if (gesture === "pinch" || (!gesture && width <= (event.pointerType === "mouse" ? 4 : 15))) return;
      gesture = "drag";
      Plot.hideTip();
      const [left, right] = [finger.from, finger.x].map((x) => clamp(x, this.left, this.left + this.width)).sort((a, b) => a - b);
      Object.assign(this.selection, { hidden: false, style: `left: ${left}px; width: ${right - left}px; height: ${this.bottom}px` });
    };
    canvas.onpointerup = canvas.onpointercancel = (event) => {
      const finger = fingers.get(event.pointerId);
      const isSelected = finger && !this.selection.hidden && event.type === "pointerup" && Math.abs(finger.x - finger.from) > 4;
      fingers.delete(event.pointerId);
      this.selection.hidden = true;
      if (isSelected) range.zoom(...[finger.value, this.value(finger.x)].map((each) => clamp(each, range.low, range.high)).sort((a, b) => a - b));
    };
    // Otherwise Chrome takes a quick drag for a fling, and ignores the next tap.
    canvas.addEventListener("touchmove", (event) => gesture && event.cancelable && event.preventDefault(), { passive: false });
    canvas.onclick = (event) => {
      if (gesture) return;
      if (event.shiftKey) this.openAnswers(under(event));
      else pointAt(event, true);
    };
    canvas.onpointerleave = () => Plot.active === this && !this.isPinned && Plot.hideTip();
    canvas.ondblclick = () => range.reset();
  }

  followKeys() {
    const { canvas, range, content: { tracks } } = this;
    const placeOf = ({ track, index }) => tracks[track].at(index);
    const nearestIn = (track, value) => ({ track, index: nearest(tracks[track].count, tracks[track].at, value) });
    const isInView = (cursor) => range.low - 0.001 <= placeOf(cursor) && placeOf(cursor) <= range.high + 0.001; // a link rounds
    // The keys start from the last item in view, unless the cursor is in view already.
    const current = () => {
      if (this.cursor && isInView(this.cursor)) return this.cursor;
      const track = this.cursor?.track ?? 0;
      return { track, index: Math.max(0, bisect(tracks[track].count, (index) => tracks[track].at(index) > range.high) - 1) };
    };
    const moveTo = (cursor) => {
      if (!isInView(cursor)) range.pan(placeOf(cursor) - (range.low + range.high) / 2, { replace: true });
      this.point(cursor, true);
    };
    const along = ({ track }, index) => moveTo({ track, index: clamp(index, 0, tracks[track].count - 1) });
    const leap = (cursor, direction) => {
      const { index } = nearestIn(cursor.track, placeOf(cursor) + (direction * (range.high - range.low)) / 10);
      along(cursor, index === cursor.index ? index + direction : index);
    };
    const across = (cursor, direction) => moveTo(nearestIn(clamp(cursor.track + direction, 0, tracks.length - 1), placeOf(cursor)));
    const zoom = (cursor, factor) => {
      range.scale(factor, placeOf(cursor));
      this.point(cursor, true);
    };
    const actions = {
      ArrowLeft: (cursor) => along(cursor, cursor.index - 1),
      ArrowRight: (cursor) => along(cursor, cursor.index + 1),
      PageUp: (cursor) => leap(cursor, -1),
      PageDown: (cursor) => leap(cursor, 1),
      Home: (cursor) => along(cursor, 0),
      End: (cursor) => along(cursor, Infinity),
      ArrowUp: (cursor) => across(cursor, -1),
      ArrowDown: (cursor) => across(cursor, 1),
      "+": (cursor) => zoom(cursor, 1 / 3),
      "=": (cursor) => zoom(cursor, 1 / 3),
      "-": (cursor) => zoom(cursor, 3),
      0: (cursor) => zoom(cursor, range.end / (range.high - range.low)),
      Enter: (cursor) => this.openAnswers(cursor),
    };
    canvas.onkeydown = (event) => {
      if (event.ctrlKey || event.metaKey || event.altKey || !tracks.length || !Object.hasOwn(actions, event.key)) return;
      event.preventDefault();
      actions[event.key](current());
    };
    canvas.onfocus = () => canvas.matches(":focus-visible") && tracks.length && this.point(current(), true);
    canvas.onblur = () => Plot.active === this && Plot.hideTip();
  }
}

// A press on the tooltip must not take the focus from its plot, or the tooltip would be gone before the click.
byId("tip").onmousedown = (event) => event.preventDefault();
byId("tip").onclick = (event) => event.target.closest("a") && Plot.hideTip();
addEventListener("pointerdown", (event) => event.target.closest?.("#tip") || Plot.hideTip());
addEventListener("keydown", (event) => event.key === "Escape" && Plot.hideTip());
