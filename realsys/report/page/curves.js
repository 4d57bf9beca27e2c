// The section with a chart for each metric: a few at first, and all others on request or by the filter.
// Its link has `axis`, `zoom`, `filter`, `all`, and a `metric` to point out.

const MAIN_CURVES = [
  "reward", "eval/reward", "completions/mean_length", "entropy", "tokens_per_second", "staleness/mean",
  "sampling/sampling_logp_difference/mean", "grad_norm", "loss", "kl", "frac_reward_zero_std", "completions/clipped_ratio",
];
const SHOWN_CURVES = 8;

const hasCurve = (run, name) =>
  name !== "step" && Object.hasOwn(run.curves, name) && (Object.hasOwn(run.gaps, name) || run.curves[name].some((value) => value !== null));

// The charts that are shown at first: the rewards, or the loss where there is none, then those that show trouble.
function mainCurves(runs, names) {
  const leading = names.includes("reward") ? [] : ["loss"];
  const troubled = runs.flatMap((run) => [...(run.skipped.length ? ["loss"] : []), ...run.findings.flatMap((finding) => finding.metrics)]);
  const chosen = [...new Set([...leading, ...MAIN_CURVES.slice(0, 2), ...troubled, ...MAIN_CURVES])];
  return chosen.filter((name) => names.includes(name)).slice(0, SHOWN_CURVES);
}

function curvesSection(runs) {
  const names = [...new Set(runs.flatMap((run) => Object.keys(run.curves).filter((name) => hasCurve(run, name))))].sort();
  if (!names.length) return [el("div.bar", el("h2", "Curves")), el("div.card.faint", "No step has ended yet.")];
  const main = mainCurves(runs, names);
  const ordered = [...new Set([...main, ...names])];
  const [range, cards, grid, note] = [new Extent("curves"), new Map(), el("div.charts"), el("p.note", { role: "status" })];
  const axes = choice("Horizontal axis", [["", "by step"], ["time", "by time"]], (axis) => link.set("curves", { axis, zoom: null }));
  const search = el("input", { type: "search", placeholder: "Filter metrics", ariaLabel: "Filter metrics", autocapitalize: "none" });
  // Typing on in a filter is one change for Back to undo.
  search.oninput = () => link.set("curves", { filter: search.value, metric: null }, { replace: "filter" in link.get("curves") });
  const more = el("button.more", { onclick: () => link.set("curves", { all: !link.get("curves").all && 1 }) });

  link.watch("curves", ({ axis, zoom, filter = "", all, metric }) => {
    const words = filter.toLowerCase().split(/\s+/).filter(Boolean);
    const isShown = (name) => (words.length ? words.every((word) => name.toLowerCase().includes(word)) : all || main.includes(name) || name === metric);
    const shown = ordered.filter(isShown);
    for (const name of shown) if (!cards.has(name)) cards.set(name, curveCard(name, runs, range));
    for (const [name, card] of cards) card.classList.toggle("linked", name === metric);
    // Putting a chart back would take the keyboard's focus from it.
    const wanted = shown.map((name) => cards.get(name));
    if (wanted.length !== grid.children.length || wanted.some((card, n) => card !== grid.children[n])) grid.replaceChildren(...wanted);
    if (search.value !== filter) search.value = filter;
    axes.value = axis === "time" ? axis : "";
    note.textContent = shown.length || !words.length ? "" : `No match for “${visible(filter.trim())}” among ${counted(names.length, "metric")}.`;
    more.textContent = all ? "Show fewer metrics" : `Show all ${counted(names.length, "metric")}`;
    Object.assign(more, { hidden: words.length > 0 || names.length === main.length, ariaExpanded: Boolean(all) });
    range.show(Math.max(...runs.map((run) => (axes.value ? run.elapsed : run.curves.step).at(-1) ?? 0)), Boolean(axes.value), zoom);
  });
  return [el("div.bar", el("h2", "Curves"), search, axes, range.buttons(), plotHint()), curvesLegend(runs), grid, note, more];
}

function curvesLegend(runs) {
  const entries = [
    ...(runs.length > 1 ? runs.map((run) => el("span", dot(run.colour), run.name)) : []),
    runs.some((run) => Object.keys(run.gaps).length) && el("span", el("span.dot.gap"), "not finite"),
    runs.some((run) => run.skipped.length) && el("span", el("span.dot.skipped"), "update skipped"),
    runs.some((run) => run.changes.length) && el("span", el("span.dot.changed"), link.anchor("settings", null, "settings changed")),
  ].filter(Boolean);
  return entries.length > 0 && el("div.legend", entries);
}
