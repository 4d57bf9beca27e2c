// Ticks and their labels, and the zoom that a section's plots share.

// Round values from `low` to `high`, about `count` of them, and the distance between them.
function ticks(low, high, count, timed) {
  const rough = (high - low) / count;
  const clockwise = [10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400].find((each) => each >= rough);
  const power = 10 ** Math.floor(Math.log10(rough));
  const apart = (timed && rough > 5 && clockwise) || [1, 2, 5, 10, 20].map((each) => each * power).find((each) => each >= rough);
  const first = Math.ceil(low / apart - 1e-9);
  return [Array.from({ length: Math.floor(high / apart + 1e-9) - first + 1 }, (_, n) => (first + n) * apart + 0), apart];
}

const exponentOf = (value) => Math.floor(Math.log10(Math.abs(value)) + 1e-9);
const decimalsFor = (apart) => clamp(-exponentOf(apart), 0, 20);

// Labels with as many digits as tell ticks `apart`. Very large and very small ones share an exponent.
function tickLabels(values, apart) {
  const largest = Math.max(...values.map(Math.abs));
  const exponent = largest >= 1e6 || (largest && largest < 0.001) ? exponentOf(largest) : 0;
  const digits = decimalsFor(apart / 10 ** exponent);
  const spell = (value) => value.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });
  return values.map((value) => (value === 0 ? "0" : spell(value / 10 ** exponent) + (exponent ? `e${exponent}` : "")));
}

// The part of the horizontal axis that a section's plots show. The link holds it, as `zoom=low_high`.
class Extent {
  constructor(section) {
    Object.assign(this, { section, plots: [] });
  }

  // Takes the axis from 0 to `end`, in seconds if it is `timed` and else in steps, and the link's value.
  show(end, timed, zoom) {
    Object.assign(this, { end: end > 0 ? end : 1, timed });
    const [low, high] = (zoom ?? "").split("_").map(Number);
    [this.low, this.high] = Number.isFinite(low + high) && low < high ? this.within(low, high) : [0, this.end];
    for (const plot of this.plots) plot.redraw();
  }

  within(low, high) {
    const size = Math.min(this.end, Math.max(high - low, this.timed ? 0.05 : 2));
    const start = clamp(low, 0, this.end - size);
    return [start, start + size];
  }

  zoom(low, high, options) {
    const ends = this.within(low, high);
    const isWhole = ends[1] - ends[0] >= this.end * 0.9999;
    link.set(this.section, { zoom: !isWhole && ends.map((each) => +each.toFixed(3)).join("_") }, options);
  }

  // Shows `factor` times as much, and leaves `value` where it is.
  scale(factor, value = (this.low + this.high) / 2) {
    const size = clamp((this.high - this.low) * factor, this.timed ? 0.05 : 2, Infinity);
    const low = value - ((value - this.low) / (this.high - this.low)) * size;
    this.zoom(low, low + size);
  }

  pan(distance, options) {
    this.zoom(this.low + distance, this.high + distance, options);
  }

  reset() {
    this.zoom(0, this.end);
  }

  buttons() {
    const button = (text, ariaLabel, onclick) => el("button", { ariaLabel, title: ariaLabel, onclick }, text);
    return el(
      "span.buttons",
      button("+", "Zoom in", () => this.scale(1 / 3)),
      button("−", "Zoom out", () => this.scale(3)),
      button("←", "Earlier", () => this.pan((this.low - this.high) / 2)),
      button("→", "Later", () => this.pan((this.high - this.low) / 2)),
      button("All", "Show all", () => this.reset()),
    );
  }
}
