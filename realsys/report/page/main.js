// The page as a whole.

// Adds to a run what several sections derive from its data.
function prepareRun(run, number) {
  const steps = run.curves.step;
  let seconds = 0;
  const elapsed = steps.map((_, line) => (seconds += Math.max(0, run.curves["time/step"]?.[line] ?? 0)));
  const skippedSteps = new Set(run.skipped);
  const skippedLines = [...steps.keys()].filter((line) => skippedSteps.has(steps[line]));
  for (const change of run.changes) change.line = bisect(steps.length, (line) => steps[line] > change.step) - 1;
  Object.assign(run, { number, elapsed, skippedSteps, skippedLines, name: visible(run.name), colour: RUN_COLOURS[number] });
}

{
  const { made, runs } = readBlock("runs");
  runs.forEach(prepareRun);
  document.title = document.querySelector("h1").textContent = `${runs.map((run) => run.name).join(", ")} · realsys`;
  document.querySelector("footer").append(`As the files stood at ${new Date(made * 1000).toLocaleString()}.`);
  // Each section's id, its name in the menu, and the function that returns its parts. One without parts is left out.
  const sections = [
    ["summary", null, summarySection],
    ["findings", "Findings", findingsSection],
    ["curves", "Curves", curvesSection],
    ["timeline", "Timeline", timelineSection],
    ["evaluations", "Evaluations", evaluationsSection],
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
