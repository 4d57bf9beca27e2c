// A canvas with a horizontal axis: dragging zooms, and a double click zooms out. The curves and the timeline draw on it.

// The part of an axis that some plots show together.
class Extent {
  constructor(low, high, timed) {
    this.plots = [];
    this.setWhole(low, high, timed);
  }

  setWhole(low, high, timed) {
    Object.assign(this, { whole: [low, high > low ? high : low + 1], timed });
    this.zoom(...this.whole);
  }

  zoom(low, high) {
    const [first, last] = this.whole;
    const size = Math.min(last - first, Math.max(high - low, this.timed ? 0.05 : 2));
    this.low = Math.max(first, Math.min(low, last - size));
    this.high = this.low + size;
    for (const plot of this.plots) plot.redraw();
  }

  buttons() {
    const button = (text, ariaLabel, from, to) => {
      const at = (share) => this.low + share * (this.high - this.low);
      return el("button", { ariaLabel, title: ariaLabel, onclick: () => this.zoom(at(from), at(to)) }, text);
    };
    return [
      button("+", "Zoom in", 1 / 3, 2 / 3),
      button("−", "Zoom out", -1, 2),
      button("←", "Earlier", -0.5, 0.5),
      button("→", "Later", 0.5, 1.5),
      el("button", { onclick: () => this.zoom(...this.whole) }, "All"),
    ];
  }
}

// Round values from `low` to `high`, and the distance between them.
function ticks(low, high, count, timed) {
  const rough = (high - low) / count;
  const clockwise = [10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200].find((each) => each >= rough);
  const power = 10 ** Math.floor(Math.log10(rough));
  const apart = (timed && rough > 5 && clockwise) || [1, 2, 5, 10].map((each) => each * power).find((each) => each >= rough);
  const first = Math.ceil(low / apart);
  return [Array.from({ length: Math.floor(high / apart) - first + 1 }, (_, n) => (first + n) * apart), apart];
}

const AXIS_HEIGHT = 18;

class Plot {
  // `draw(context, plot)` paints, `describe(value, y)` gives the tooltip, and `pick(value, y)` takes a click.
  constructor(range, label, { left, height, draw, describe, pick }) {
    Object.assign(this, { range, left, height, draw, bottom: height - AXIS_HEIGHT });
    const canvas = (this.canvas = el("canvas", { role: "img", ariaLabel: label, style: `height: ${height}px` }));
    canvas.onpointerdown = (event) => {
      this.drag = [event.offsetX, event.offsetX];
      canvas.setPointerCapture(event.pointerId);
    };
    canvas.onpointermove = (event) => {
      if (this.drag) {
        this.drag[1] = event.offsetX;
        this.redraw();
      }
      showTip(event, this.drag || event.offsetX < left ? [] : describe(this.value(event.offsetX), event.offsetY));
    };
    canvas.onpointerup = (event) => {
      const [from, to] = (this.drag ?? [0, 0]).sort((a, b) => a - b);
      this.drag = null;
      if (to - from > 4) range.zoom(this.value(from), this.value(to));
      else if (event.shiftKey) pick(this.value(event.offsetX), event.offsetY);
      this.redraw();
    };
    canvas.onpointercancel = () => (this.drag = null);
    canvas.onpointerleave = hideTip;
    canvas.ondblclick = () => range.zoom(...range.whole);
    range.plots.push(this);
    new ResizeObserver(() => this.redraw()).observe(canvas);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.redraw());
  }

  x(value) {
    return this.left + ((value - this.range.low) / (this.range.high - this.range.low)) * this.width;
  }

  value(x) {
    return this.range.low + ((x - this.left) / this.width) * (this.range.high - this.range.low);
  }

  redraw() {
    const { canvas, range } = this;
    if (!canvas.clientWidth) return;
    this.width = Math.max(1, canvas.clientWidth - this.left - 6);
    [canvas.width, canvas.height] = [canvas.clientWidth, this.height].map((size) => Math.round(size * devicePixelRatio));
    const context = canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(context, { font: "11px system-ui, sans-serif", textBaseline: "middle", textAlign: "center" });
    const [values, apart] = ticks(range.low, range.high, Math.max(2, this.width / (range.timed ? 80 : 50)), range.timed);
    for (const value of values.filter((each) => range.timed || Number.isInteger(each))) {
      const text = range.timed ? clock(value, Math.max(0, -Math.floor(Math.log10(apart)))) : number(value);
      const x = this.x(value);
      context.fillStyle = themed("rule");
      context.fillRect(Math.round(x), 0, 1, this.bottom);
      context.fillStyle = themed("faint");
      context.fillText(text, Math.min(x, canvas.clientWidth - context.measureText(text).width / 2), this.bottom + 11);
    }
    context.save();
    this.draw(context, this);
    context.restore();
    if (this.drag) {
      context.fillStyle = "#8884";
      context.fillRect(this.drag[0], 0, this.drag[1] - this.drag[0], this.bottom);
    }
  }

  // For the labels on the left. After `clip`, nothing is drawn over them.
  label(context, text, y) {
    Object.assign(context, { fillStyle: themed("faint"), textAlign: "right" });
    context.fillText(text, this.left - 7, y, this.left - 7);
  }

  clip(context) {
    context.beginPath();
    context.rect(this.left - 3, 0, this.width + 9, this.bottom);
    context.clip();
  }
}
