// The top of the page: each run's figures, what is going wrong with its learning, and what could not be read.

const LIVE_STATES = ["starting", "running", "paused"];

// "4–7, 9", for at most five stretches of steps.
function stepRanges(steps) {
  const ranges = [];
  for (const step of steps) {
    if (ranges.at(-1)?.[1] === step - 1) ranges.at(-1)[1] = step;
    else ranges.push([step, step]);
  }
  return ranges.slice(0, 5).map(([first, last]) => (first === last ? first : `${first}–${last}`)).join(", ") + (ranges.length > 5 ? ", …" : "");
}

function summarySection(runs) {
  const known = (run, name) => (run.curves[name] ?? []).filter((value) => value !== null);
  const sum = (values) => values.reduce((total, value) => total + value, 0);
  const change = (values, part) =>
    values.length > 1 ? `${number(sum(values.slice(0, part)) / part)} → ${number(sum(values.slice(-part)) / part)}` : values.map(number).join();
  // Means over a fifth of the run at each end, and at most 20 steps, as in `realsys top`.
  const trend = (values) => change(values, clamp(Math.floor(values.length / 5), 1, 20));
  const faults = (run) => run.timeline.marks.filter((mark) => mark.kind === "fault").length;
  const columns = {
    run: (run) => el("b", dot(run.colour), run.name),
    state: (run) => el(["failed", "lost"].includes(run.state) ? "span.bad" : "span", run.state),
    step: (run) => `${run.curves.step.at(-1) ?? 0}${run.steps ? ` of ${run.steps}` : ""}`,
    time: (run) => duration(run.timeline.end || (run.elapsed.at(-1) ?? 0)),
    "reward, early → late": (run) => trend(known(run, "reward")),
    "loss, early → late": (run) => (hasCurve(run, "reward") ? "" : trend(known(run, "loss"))),
    "eval reward": (run) => change(known(run, "eval/reward"), 1),
    "tokens a second, all steps": (run) => (run.elapsed.at(-1) ? number(sum(known(run, "completions/tokens")) / run.elapsed.at(-1)) : ""),
    "skipped steps": (run) => (run.skipped.length ? el("span.bad", `${run.skipped.length} (${stepRanges(run.skipped)})`) : ""),
    faults: (run) => (run.timeline.marks.length ? el(faults(run) ? "span.bad" : "span", String(faults(run))) : ""),
    bottleneck: (run) => run.verdict?.bottleneck ?? "",
  };
  const shown = Object.entries(columns).filter(([, cell]) => runs.some(cell));
  const labelled = (name, content) => {
    const cell = el("td", content || null);
    cell.dataset.label = name; // a narrow screen has no head row
    return cell;
  };
  const rows = runs.map((run) => el("tr", shown.map(([name, cell]) => labelled(name, cell(run)))));
  const whose = (run) => (runs.length > 1 ? `${run.name}: ` : "");
  const errors = runs.filter((run) => run.error).map((run) => el("pre.bad.error", whose(run), visible(String(run.error))));
  const live = runs.filter((run) => LIVE_STATES.includes(run.state)).map((run) =>
    el("p.faint", `${run.name} had not ended when this page was written. Give `, el("code", "realsys report"), " again for its later steps."));
  const damage = runs.flatMap((run) => run.damage.map((sentence) => el("p.damage", whose(run), `${visible(sentence)}.`)));
  return [el(
    "div.stack",
    el("div.card", el("table.figures", el("tr.head", shown.map(([name]) => el("th", { scope: "col" }, name))), rows), errors, live),
    damage.length > 0 && el("div.note", damage.slice(0, 5), damage.length > 5 && folded(`${damage.length - 5} more`, () => el("div", damage.slice(5)))),
  )];
}

function findingsSection(runs) {
  const card = (run, finding) => {
    const charts = finding.metrics.filter((name) => hasCurve(run, name)).map((metric) => link.anchor("curves", { metric }, ...breakable(metric)));
    return el(
      "div.card.finding",
      el("h3", runs.length > 1 && [dot(run.colour), `${run.name}: `], visible(finding.title)),
      el("p", visible(finding.evidence)),
      el("p", advice(finding)),
      charts.length > 0 && el("p.legend", el("span", charts.length > 1 ? "Charts" : "Chart"), charts),
    );
  };
  const cards = runs.flatMap((run) => run.findings.map((finding) => card(run, finding)));
  return cards.length ? [el("div.bar", el("h2", "Findings")), el("div.findings", cards)] : [];
}
