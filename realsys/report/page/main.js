// The summary, the settings, and the page as a whole.

function summarySection(runs) {
  const known = (run, name) => (run.curves[name] ?? []).filter((value) => value !== null);
  const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
  const change = (values, part) =>
    values.length > 1 ? `${number(mean(values.slice(0, part)))} → ${number(mean(values.slice(-part)))}` : values.map(number).join();
  const columns = {
    run: (run) => el("b", dot(run.colour), run.name),
    state: (run) => el(["failed", "lost"].includes(run.state) ? "span.bad" : "span", run.state),
    step: (run) => `${run.curves.step.at(-1) ?? 0}${run.steps ? ` of ${run.steps}` : ""}`,
    time: (run) => duration(run.timeline.end),
    // Means over a fifth of the run at each end, and at most 20 steps, as in `realsys top`.
    "reward, early → late": (run) => change(known(run, "reward"), Math.max(1, Math.min(20, Math.floor(known(run, "reward").length / 5)))),
    "eval reward": (run) => change(known(run, "eval/reward"), 1),
    "tokens a second": (run) => {
      const seconds = run.elapsed.at(-1);
      return seconds ? number(known(run, "completions/tokens").reduce((sum, value) => sum + value, 0) / seconds) : "";
    },
    faults: (run) => (run.timeline.marks.length ? String(run.timeline.marks.filter((mark) => mark.kind === "fault").length) : ""),
    bottleneck: (run) => run.verdict?.bottleneck ?? "",
  };
  const shown = Object.entries(columns).filter(([, cell]) => runs.some(cell));
  const rows = runs.map((run) => el("tr", shown.map(([, cell]) => el("td", cell(run)))));
  const errors = runs.filter((run) => run.error).map((run) => el("pre.bad", visible(`${run.name}: ${run.error}`)));
  return [el("div.card.scrolls", el("table.figures", el("tr", shown.map(([name]) => el("th", name))), rows), errors)];
}

function settingsSection(runs) {
  const keys = [...new Set(runs.flatMap((run) => Object.keys(run.config)))];
  const table = (chosen) => el(
    "div.card",
    el(
      "table.settings",
      runs.length > 1 && el("tr", el("th"), runs.map((run) => el("th", dot(run.colour), run.name))),
      chosen.map((key) => el("tr", el("th", visible(key)), runs.map((run) => el("td", run.config[key] ?? "")))),
    ),
  );
  const differing = keys.filter((key) => key !== "run_dir" && new Set(runs.map((run) => run.config[key])).size > 1);
  return [
    el("div.bar", el("h2", differing.length ? "Settings that differ" : "Settings")),
    differing.length > 0 && table(differing),
    folded(`All ${keys.length} settings`, () => table(keys)),
  ];
}

{
  const { made, runs } = readBlock("runs");
  runs.forEach((run, number) => {
    let seconds = 0;
    const elapsed = run.curves.step.map((_, line) => (seconds += run.curves["time/step"]?.[line] ?? 0));
    Object.assign(run, { number, elapsed, name: visible(run.name), colour: RUN_COLOURS[number] });
  });
  document.title = document.querySelector("h1").textContent = `${runs.map((run) => run.name).join(", ")} · realsys`;
  document.querySelector("footer").append(`As the files stood at ${new Date(made * 1000).toLocaleString()}.`);
  const showStep = (run, step) => link.open("rollouts", { run: run.number, step });
  // Each section's id, its name in the menu, and the function that returns its parts. One without parts is left out.
  const sections = [
    ["summary", null, summarySection],
    ["curves", "Curves", (runs) => curvesSection(runs, showStep)],
    ["timeline", "Timeline", (runs) => timelineSection(runs, showStep)],
    ["rollouts", "Rollouts", rolloutsSection],
    ["settings", "Settings", settingsSection],
  ];
  for (const [id, name, make] of sections) {
    const parts = make(runs).filter(Boolean);
    if (!parts.length) continue;
    document.querySelector("main").append(el("section", { id }, parts));
    if (name) document.querySelector("nav").append(link.anchor(id, null, name));
  }
  link.reveal();
}
