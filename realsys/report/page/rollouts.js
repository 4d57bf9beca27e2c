// Training answers: those of one step or of all steps in the report, sorted, filtered and searched, and one in full.

const ANSWER_FIGURES = ["reward", "advantage", "length"];
const ANSWER_ORDERS = [
  ["", "in training order"],
  ["reward", "lowest reward first"], ["-reward", "highest reward first"],
  ["advantage", "lowest advantage first"], ["-advantage", "highest advantage first"],
  ["length", "shortest first"], ["-length", "longest first"],
  ["source", "by source"], ["-failures", "failures first"],
];

function rolloutsSection(runs) {
  const controls = linkedControls("rollouts");
  let shown = {}; // the run and the step that are on view, which the address may leave to their defaults
  const anew = () => ({ ...shown, answer: null });
  const toStep = (step) => ({ step, all: null, lost: null, attempt: null, answer: null });
  const whose = controls.select("Run", (run) => ({ ...toStep(link.get("rollouts").step), run, source: null }));
  const steps = controls.select("Step", (step) => (step === "all" ? { ...toStep(null), all: 1 } : step.startsWith("undone") ? undoneLink(step) : toStep(step)));
  const undoneLink = (block) => {
    const { step, folder } = runs[shown.run].rollouts.undone.find((each) => each.block === block);
    return { ...toStep(step), lost: 1, attempt: folder };
  };
  const [earlier, later] = [el("button", { ariaLabel: "Earlier step" }, "←"), el("button", { ariaLabel: "Later step" }, "→")];
  const [order, source, failure] = [["Order", "sort"], ["Source", "source"], ["Failure", "failure"]].map(([label, key]) =>
    controls.select(label, (value) => ({ ...anew(), [key]: value })));
  const search = controls.input("q", { type: "search", placeholder: "Search prompts and answers", ariaLabel: "Search the rollouts" }, anew);
  const bound = (name, side, placeholder) =>
    controls.input(`${name}_${side}`, { type: "number", step: "any", placeholder, ariaLabel: `${side === "min" ? "Least" : "Most"} ${name}` }, anew);
  const ranges = ANSWER_FIGURES.map((name) => el("span.range", el("span.faint", name), bound(name, "min", "from"), bound(name, "max", "to")));
  const list = pickList("Answers", answerEntry, ({ step, id }, replace) => link.set("rollouts", { run: shown.run, step, answer: id }, { replace }));
  const [notes, count, detail] = [el("div.stack.notes"), el("div.faint.count", { ariaLive: "polite" }), el("div.card.detail")];
  const body = el("div.stack", el("div.filters", search, order, source, failure, el("div.ranges", ranges)), el("div.panes", el("div.listing", count, list.box), detail));

  function show(values) {
    const run = runs[linkedInteger(values.run) ?? 0];
    const { steps: held, undone } = (run ?? runs[0]).rollouts;
    const step = linkedInteger(values.step) ?? held.at(-1);
    const { places, remarks } = run ? findSteps(run, step, values) : { places: [], remarks: [el("div.note", "The link is to a run that this report lacks.")] };
    shown = { run: run?.number ?? 0, step: values.all ? null : step };
    const attempts = undone.filter((each) => each.block).map((each) => [each.block, `step ${each.step}, undone (${visible(each.folder)})`]);
    const missing = places.length ? [] : [["", step === undefined ? "no step" : `step ${step} (not here)`]];
    const everything = held.length > 1 ? [["all", `all ${held.length} steps`]] : [];
    controls.offer(whose, runs.map((each) => [each.number, each.name]), shown.run);
    controls.offer(steps, [...missing, ...everything, ...held.map((each) => [each, `step ${each}`]), ...attempts], values.all && everything.length ? "all" : places[0]?.name ?? "");
    stepsAround(held, step).forEach((to, side) =>
      Object.assign([earlier, later][side], { ariaDisabled: to === undefined, onclick: () => void (to !== undefined && link.set("rollouts", toStep(to))) }));
    controls.sync(values);
    body.hidden = !places.length;
    detail.classList.remove("linked");
    if (places.length) remarks.push(...showAnswers(run, places, step, values));
    else detail.replaceChildren();
    redraw(notes, remarks);
  }

  // Returns remarks on what is left out.
  function showAnswers(run, places, step, values) {
    const blocks = places.map((place) => stepAnswers(run, place));
    const answers = blocks.flatMap((block) => block.answers);
    const [totals, here] = [new Map(), new Map()];
    const add = (counts, key, more) => counts.set(key, (counts.get(key) ?? 0) + more);
    for (const block of blocks) for (const [key, total] of Object.entries(block.totals)) add(totals, key, total);
    for (const each of answers) for (const key of ["all", `source ${each.source}`, ...each.failures]) add(here, key, each.count ?? 1);
    const share = (key) => (here.get(key) === totals.get(key) ? String(here.get(key) ?? 0) : `${here.get(key) ?? 0} of ${totals.get(key)}`);
    const sources = [...new Set([...totals.keys()].filter((key) => key.startsWith("source ")).map((key) => key.slice(7)).concat(values.source ?? []))].sort();
    controls.offer(order, ANSWER_ORDERS, values.sort);
    controls.offer(source, [["", "every source"], ...sources.map((name) => [name, `${visible(name)} (${share(`source ${name}`)})`])], values.source);
    const kinds = Object.entries(FAILURE_NAMES).map(([kind, name]) => [kind, `${name} (${share(kind)})`]);
    controls.offer(failure, [["", "failed or not"], ["any", "any failure"], ...kinds, ["none", "no failure"]], values.failure);
    source.hidden = sources.length < 2 && !values.source;
    ANSWER_FIGURES.forEach((name, place) =>
      (ranges[place].hidden = answers.every((each) => each[name] === null) && !values[`${name}_min`] && !values[`${name}_max`]));

    const query = (values.q ?? "").trim();
    const matches = sortedAnswers(answers.filter(answerFilter(values, failure.value, query.toLowerCase())), order.value);
    const linked = values.answer && answers.find((each) => each.step === step && each.id === values.answer);
    const answer = values.answer ? linked : matches[0];
    count.textContent = matches.length === answers.length ? counted(answers.length, "answer") : `${matches.length} of ${counted(answers.length, "answer")} match`;
    list.show(matches, answer);
    const none = values.answer
      ? el("div.note", `The link is to an answer that this report lacks. To include all of step ${step}, write the report with `, el("code", `--steps ${step}`), " and enough ", el("code", "--max-tokens"), ".")
      : el("div.faint", answers.length ? "No answer matches." : "No answer was saved: the lines are damaged, or no group fitted rollout.max_saved_bytes.");
    redraw(detail, answer ? answerView(run, answer, values, query) : none);
    detail.classList.toggle("linked", Boolean(values.answer));
    markMatches("in-rollouts", detail, query);
    return sampleRemarks(run, places, blocks, here, totals);
  }

  link.watch("rollouts", show);
  return [el("div.bar", el("h2", "Rollouts"), runs.length > 1 && whose, el("span.steppers", earlier, steps, later)), notes, body];
}

// The steps that the link asks for, each with its block's name, and remarks. If the report lacks them, the remark says why.
function findSteps(run, step, { all, lost, attempt }) {
  const { steps: held, saved, undone } = run.rollouts;
  const note = (...children) => [el("div.note", ...children)];
  if (all && held.length) return { places: held.map((each) => ({ step: each, name: each })), remarks: [] };
  if (step === undefined) return { places: [], remarks: [el("div.card.faint", "This report has no rollouts of this run.")] };
  const attempts = undone.filter((each) => each.step === step);
  const attemptLinks = attempts.flatMap(({ folder }) => [" ", link.anchor("rollouts", { run: run.number, step, lost: 1, attempt: folder }, visible(`undone/${folder}`))]);
  const toInclude = el("span", " To include them, write the report with ", el("code", `--steps ${step}`), ".");
  if (lost) {
    const redone = saved.includes(step) && el("span", " ", link.anchor("rollouts", { run: run.number, step }, `Open step ${step} as it was trained again`), ".");
    const [found, ...others] = attempts.filter((each) => !attempt || each.folder === attempt);
    const undid = `A rollback undid this step ${step}, so the model keeps nothing of it.`;
    if (!found) return { places: [], remarks: note(`${undid} Its rollouts are not in the run's undone/ folder.`, redone) };
    if (others.length) return { places: [], remarks: note(`Step ${step} was undone ${attempts.length} times. Choose one:`, attemptLinks, ".", redone) };
    const where = ` Its rollouts are in ${visible(`undone/${found.folder}`)}${found.block ? "" : ", and not in this report"}.`;
    return { places: found.block ? [{ step, name: found.block, isUndone: true }] : [], remarks: note(undid + where, !found.block && toInclude, redone) };
  }
  if (held.includes(step)) return { places: [{ step, name: step }], remarks: [] };
  const last = run.curves.step.at(-1) ?? 0;
  const why = saved.includes(step) ? el("span", `The rollouts of step ${step} are saved, but not in this report, which has ${held.length} of ${counted(saved.length, "step")}.`, toInclude)
    : attempts.length ? el("span", `A rollback undid step ${step}, and it has not been trained again. Its rollouts:`, attemptLinks, ".")
    : step === 0 ? "Step 0 is the model before training, so it has no rollouts."
    : step > last ? `The run has not reached step ${step}.`
    : `The run's folder has no rollouts of step ${step}. A branch has none from before it branched.`;
  return { places: [], remarks: note(why, linksAround("rollouts", run, held, step)) };
}

function stepAnswers(run, { step, name }) {
  const block = answerBlock(`rollouts-${run.number}-${name}`);
  if (!block.answers[0]?.block) for (const answer of block.answers) Object.assign(answer, { step, block, pieces: run.rollouts.pieces });
  return block;
}

function sampleRemarks(run, places, blocks, here, totals) {
  const { steps: held, saved } = run.rollouts;
  const remarks = [];
  if (places.length > 1 && held.length < saved.length) remarks.push(`The report has ${held.length} of the run's ${counted(saved.length, "step")}; --steps chooses others.`);
  if (here.get("all") < totals.get("all")) {
    remarks.push(
      `This is a sample: ${here.get("all")} of ${counted(totals.get("all"), "answer")}. It keeps ${places.length > 1 ? "each" : "the"} step's lowest and highest reward and advantage, ` +
      "shortest and longest answer, each kind of failure and each source. For more, use --steps or --max-tokens.");
  }
  const steps = new Set(places.filter((place) => !place.isUndone).map((place) => place.step));
  const sum = (name) => (run.curves[name] ?? []).reduce((total, value, line) => total + (steps.has(run.curves.step[line]) ? value : 0), 0);
  const [failed, recorded] = [sum("rollouts/failed"), totals.get("failed") ?? 0];
  if (failed > recorded) remarks.push(`${counted(failed, "episode")} failed, and the run recorded the errors of ${recorded || "none"}. See its logs/.`);
  if (blocks.some((block) => block.is_partial)) remarks.push("The run trained on more than its files hold: it saves only the groups that fit rollout.max_saved_bytes.");
  return remarks.length ? [el("div.faint.sampled", remarks.join(" "))] : [];
}

function answerFilter(values, failure, query) {
  const bounds = ANSWER_FIGURES.map((name) => [name, linkedNumber(values[`${name}_min`]), linkedNumber(values[`${name}_max`])]);
  const isWithin = (value, low, high) => (low === undefined && high === undefined) || (value !== null && value >= (low ?? -Infinity) && value <= (high ?? Infinity));
  const hasFailure = ({ failures }) => (failure === "any" ? failures.length > 0 : failure === "none" ? !failures.length : failures.includes(failure));
  const has = (owner, text) => (owner.searched ??= text().toLowerCase()).includes(query);
  const hasText = (answer) =>
    has(answer, () => answer.error ?? answer.samples.map((sample) => turnsText(sample.turns, answer.pieces)).join("\n")) ||
    answer.samples.some(({ prompt }) => has(answer.block.prompts[prompt], () => turnsText(answer.block.prompts[prompt])));
  return (answer) =>
    (!values.source || answer.source === values.source) && (!failure || hasFailure(answer)) &&
    bounds.every(([name, low, high]) => isWithin(answer[name], low, high)) && (!query || hasText(answer));
}

// Answers that lack the figure, as failed episodes do, come last in either direction.
function sortedAnswers(answers, order) {
  if (!order) return answers;
  const [sign, name] = order.startsWith("-") ? [-1, order.slice(1)] : [1, order];
  const value = (answer) => (name === "failures" ? answer.failures.length : answer[name]);
  const known = answers.filter((answer) => value(answer) !== null);
  return [...known.sort((a, b) => sign * ((value(a) > value(b)) - (value(a) < value(b)))), ...answers.filter((answer) => value(answer) === null)];
}

const withSign = (value) => (value > 0 ? `+${number(value)}` : number(value));
const answerPlace = ({ step, source, row }) => `step ${step} · ${source === "train" ? "" : `${visible(source)} `}row ${row}`;

function answerEntry(answer) {
  const { reward, advantage, length, error, failures, samples } = answer;
  const start = (part) => partText(part.ids ? { ...part, ids: part.ids.slice(0, 80) } : part, answer.pieces).slice(0, 200);
  const parts = samples[0]?.turns[0]?.parts.filter((part) => part.kind !== "markup") ?? [];
  const score = error !== undefined ? el("b.bad", "failed") : reward !== null && el("b", number(reward));
  return [
    el("div.score", score, advantage !== null && el("span.faint", { title: "advantage" }, withSign(advantage))),
    el(
      "div.gist",
      el("div.line", el("span.faint", answerPlace(answer)), error === undefined && el("span.faint.end", counted(length, "token"))),
      el("div.line", error === undefined && failureTags(failures), el("span.excerpt", visible(error?.slice(0, 200) ?? parts.slice(0, 3).map(start).join("")))),
    ),
  ];
}

function answerView(run, answer, values, query) {
  const { block, step, reward, advantage, length, error, failures, samples } = answer;
  const linkTo = (id) => ({ ...values, run: run.number, step, answer: id });
  const figure = (name, text) => el("span", el("span.faint", `${name} `), el("b", text));
  const head = el("div.bar", el("h3", `${answerPlace(answer)} · epoch ${answer.epoch}`), failureTags(failures), el("span.end", keyed("link", link.anchor("rollouts", linkTo(answer.id), "Link to this answer"))));
  const group = block.groups[answer.group].map(([id, own]) => {
    const text = id.startsWith("f") ? "failed" : own === null ? "no reward" : number(own);
    if (!block.answers.some((each) => each.id === id)) return el("span.chip.absent", { title: "Not in this report" }, text);
    return keyed(`answer ${id}`, el("button.chip", { ariaPressed: id === answer.id, onclick: () => link.set("rollouts", linkTo(id)) }, text));
  });
  const siblings = group.length > 1 && el("div.chips", el("span.faint", "Its group"), group);
  if (error !== undefined) {
    const what = answer.count > 1 ? `${answer.count} episodes failed, and were left out of the group. The last error:` : "The episode failed, and was left out of its group.";
    return [head, siblings, el("div.faint", what), el("pre.bad", visible(error))];
  }
  const isMasked = run.rollouts.mask_truncated && failures.includes("cut");
  const context = { images: block.images, pieces: answer.pieces, step, isSearched: Boolean(query), label: isMasked ? "not trained (trainer.mask_truncated)" : "trained" };
  const figures = el("div.headline", reward === null ? el("span.faint", "no reward") : figure("reward", String(reward)),
    advantage !== null && figure("advantage", withSign(advantage)), figure("length", counted(length, "token")));
  const shades = [0.95, 0.5, 0.1, 0.01].map((p) => el("span.shade", { style: tokenShade(p) }, String(p)));
  const markup = keyed("markup", el("input", { type: "checkbox", checked: Boolean(values.markup), onchange: () => link.set("rollouts", { markup: !values.markup && 1 }, { replace: true }) }));
  const key = el("div.key", samples.some((sample) => isSampled(sample.turns)) && [el("span", "Probability ", shades), el("span", el("span.version", "vN"), "sampled by the weights after step N")], el("label.end", markup, " Template markup"));
  const conversations = samples.map(({ prompt, turns }, place) => el(
    `div.conversation${values.markup ? ".exact" : ""}`,
    samples.length > 1 && el("h3", `Sample ${place + 1} of ${samples.length}`),
    promptView(block.prompts[prompt], context),
    inspectedTurns(turns, context),
  ));
  return [head, figures, metricsView(answer.metrics), siblings, key, ...conversations];
}
