// Two evaluations of one set compared: which questions became right or wrong, and a question's answers side by side.

const [SAMPLES_AT_ONCE, ENDING_CHARACTERS] = [8, 50];
const VERDICT_NAMES = { right: "✓ right", wrong: "✗ wrong", failed: "! failed", none: "not scored" };

// Each kind of question: its key in a link, its name, and the test of its results in the two evaluations.
const wentFrom = (before, after) => (a, b) => a.verdict === before && b.verdict === after;
const rewardChange = (a, b) => (a.failed || b.failed || a.mean === null || b.mean === null ? 0 : b.mean - a.mean);
const QUESTION_KINDS = [
  ["wrong", "Became wrong", wentFrom("right", "wrong")],
  ["right", "Became right", wentFrom("wrong", "right")],
  ["failed", "With failed episodes", (a, b) => a.failed + b.failed > 0],
  ["still_wrong", "Still wrong", wentFrom("wrong", "wrong")],
  ["still_right", "Still right", wentFrom("right", "right")],
  ["unscored", "Not scored", (a, b) => a.verdict === "none" || b.verdict === "none"],
  ["fell", "Reward fell", (a, b) => rewardChange(a, b) < -1e-9],
  ["rose", "Reward rose", (a, b) => rewardChange(a, b) > 1e-9],
];

// A question's result in one evaluation. A score is a reward, "failed", or null if every reward gave None.
function questionResult(scores, threshold) {
  const rewards = scores.filter((score) => typeof score === "number");
  const [passed, failed] = [rewards.filter((reward) => reward >= threshold).length, scores.filter((score) => score === "failed").length];
  const samples = rewards.length + failed;
  const verdict = !samples ? "none" : 2 * passed >= samples ? "right" : 2 * (passed + failed) >= samples ? "failed" : "wrong";
  return { verdict, passed, failed, samples, mean: rewards.length ? rewards.reduce((sum, reward) => sum + reward, 0) / rewards.length : null };
}

function evaluationsSection(runs) {
  const evaluated = runs.filter((run) => run.evaluations.sets.length);
  if (!evaluated.length) return [];
  const controls = linkedControls("evaluations");
  let [shown, view] = [{}, null]; // what is on view as a link's values, which the address may leave to their defaults
  const anew = () => ({ ...shown, question: null });
  const whose = controls.select("Evaluated run", (run) => ({ run, from: null, step: null, question: null }));
  const sets = controls.select("Evaluation set", (set) => ({ ...anew(), set }));
  const [earlier, later] = [["From", "from"], ["To", "step"]].map(([label, key]) => controls.select(`${label} evaluation`, (step) => ({ ...shown, [key]: step })));
  const pass = controls.input("pass", { type: "number", step: "any", ariaLabel: "Least reward that passes" }, () => shown);
  const search = controls.input("q", { type: "search", placeholder: "Search questions and answers", ariaLabel: "Search the evaluations" }, anew);
  const list = pickList("Questions", (question) => questionEntry(question, view), ({ row }, replace) => link.set("evaluations", { ...shown, question: row }, { replace }), 3);
  const [notes, tally, kinds, remarks] = [el("div.stack.notes"), el("div.headline"), el("div.chips.kinds"), el("div.faint.sampled")];
  const [count, detail] = [el("div.faint.count", { ariaLive: "polite" }), el("div.card.detail")];
  const rule = el("div.faint.rule", "An answer passes with a reward of at least ", pass,
    ". A question is right if at least half of its answers pass. It is marked “failed” if it could have been right, had none of its episodes failed.");
  const key = el("div.faint.marks", "Each bar is an evaluation: tall green is right, short red is wrong.");
  const body = el("div.stack", el("div.card.stack", tally, kinds, rule), remarks, el("div.panes", el("div.listing", search, count, list.box, key), detail));

  function show(values) {
    const run = values.run === undefined ? evaluated[0] : runs[linkedInteger(values.run)];
    const { sets: names, steps, compared, pass_reward: passReward } = (run ?? evaluated[0]).evaluations;
    const set = values.set ?? names[0];
    const step = linkedInteger(values.step) ?? compared[1];
    const from = linkedInteger(values.from) ?? (values.step === undefined ? compared[0] : (stepsAround(steps, step)[0] ?? step));
    const missing = run ? missingEvaluation(run, set, [step, from]) : "The link is to a run that this report lacks.";
    shown = { run: run?.number, set: names.includes(set) ? set : null, from: steps.includes(from) ? from : null, step };
    controls.offer(whose, runs.map((each) => [each.number, each.name]), run?.number);
    controls.offer(sets, names.map((name) => [name, visible(name)]), set);
    for (const [select, at] of [[earlier, from], [later, step]]) {
      const absent = steps.includes(at) || at === undefined ? [] : [[at, `step ${at} (not here)`]];
      controls.offer(select, [...absent, ...steps.map((each) => [each, `step ${each}`])], at);
    }
    controls.sync(values);
    [sets.hidden, body.hidden, pass.placeholder] = [names.length < 2 && !(names.length && missing), Boolean(missing), String(passReward)];
    redraw(notes, missing && el("div.note", missing));
    detail.classList.remove("linked");
    if (missing) detail.replaceChildren();
    else compare(run, names.indexOf(set), from, step, values);
  }

  function compare(run, set, from, step, values) {
    const { steps, saved, pass_reward: passReward, rounding } = run.evaluations;
    const { rows, titles, scores } = answerBlock(`evaluations-${run.number}-scores${set}`);
    const texts = answerBlock(`evaluations-${run.number}-texts${set}`);
    const threshold = (linkedNumber(values.pass) ?? passReward) - rounding;
    const result = (own, at) => questionResult(own[steps.indexOf(at)], threshold);
    view = { steps, from, step, threshold, texts, result };
    const questions = rows.map((row, place) => {
      const [before, after] = [result(scores[place], from), result(scores[place], step)];
      const own = QUESTION_KINDS.filter(([, , holds]) => holds(before, after)).map(([key]) => key);
      const rank = QUESTION_KINDS.findIndex(([key]) => key === own[0]);
      return { row, title: titles[place], scores: scores[place], before, after, kinds: own, rank, change: Math.abs(rewardChange(before, after)) };
    });
    questions.sort((a, b) => a.rank - b.rank || b.change - a.change);
    const right = (side) => `${questions.filter((each) => each[side].verdict === "right").length} of ${questions.length}`;
    const atStep = (side, at) => el("span", el("b", right(side)), el("span.faint", ` right at step ${at}`));
    tally.replaceChildren(...(from === step ? [] : [atStep("before", from), el("span.faint", "→")]), atStep("after", step));
    const kind = QUESTION_KINDS.find(([key]) => key === values.kind)?.[0] ?? "";
    redraw(kinds, kindButtons(questions, kind, from === step, (key) => link.set("evaluations", { ...anew(), kind: key })));

    const query = (values.q ?? "").trim();
    const ownTexts = ({ row }) => [from, step].flatMap((at) => texts.answers[row]?.[at] ?? []);
    const textOf = (answer) => (answer.searched ??= `${turnsText(texts.prompts[answer.prompt])}\n${answer.error ?? turnsText(answer.turns)}`.toLowerCase());
    const hasText = (each) => [each.title.toLowerCase(), ...ownTexts(each).map(textOf)].some((text) => text.includes(query.toLowerCase()));
    const matches = questions.filter((each) => (!kind || each.kinds.includes(kind)) && (!query || hasText(each)));
    const question = values.question ? questions.find((each) => each.row === linkedInteger(values.question)) : matches[0];
    count.textContent = matches.length === questions.length ? counted(questions.length, "question") : `${matches.length} of ${counted(questions.length, "question")} match`;
    list.show(matches, question);
    const none = values.question ? el("div.note", `This evaluation set has no row ${visible(values.question)}.`) : el("div.faint", "No question matches.");
    redraw(detail, question ? questionView(question, view, { ...values, ...shown, question: question.row }) : none);
    detail.classList.toggle("linked", Boolean(values.question));
    markMatches("in-evaluations", detail, query);

    const sum = (of) => questions.reduce((total, each) => total + [...new Set([from, step])].reduce((own, at) => own + of(each, at), 0), 0);
    const [written, all] = [sum((each, at) => texts.answers[each.row]?.[at]?.length ?? 0), sum((each, at) => each.scores[steps.indexOf(at)].length)];
    remarks.textContent = [
      steps.length < saved.length && `The report has ${steps.length} of the run's ${saved.length} evaluations; --steps chooses others.`,
      written < all && `Every score is here, but the texts are a sample: ${written} of ${counted(all, "answer")}, first those of questions that changed or failed. For more, use --steps ${from},${step} or --max-tokens.`,
    ].filter(Boolean).join(" ");
    remarks.hidden = !remarks.textContent;
  }

  link.watch("evaluations", show);
  return [el("div.bar", el("h2", "Evaluations"), runs.length > 1 && whose, sets, el("span.steppers", earlier, el("span.faint", "→"), later)), notes, body];
}

// Why the report can't show these evaluations, if it can't.
function missingEvaluation(run, set, asked) {
  const { sets, steps, saved } = run.evaluations;
  const step = asked.find((each) => !steps.includes(each));
  if (!sets.length) return `The folder of ${run.name} has no evaluation answers.`;
  if (!sets.includes(set)) return `${run.name} has no evaluation set called ${visible(set)}.`;
  if (step === undefined) return null;
  const why = saved.includes(step)
    ? el("span", `The evaluation of step ${step} is saved, but not in this report. To include it, write the report with `, el("code", `--steps ${step}`), ".")
    : `The run's folder has no evaluation of step ${step}.`;
  return el("span", why, linksAround("evaluations", run, steps, step, { set }));
}

// A button for each kind that says something here. With one evaluation nothing became or stayed, so only its results count.
function kindButtons(questions, current, isSingle, choose) {
  const sizeOf = (key) => questions.filter((each) => !key || each.kinds.includes(key)).length;
  const repeats = { fell: "wrong", rose: "right" }; // with rewards of 0 and 1 and one sample, these are the same questions
  const says = (key) => (key in repeats ? sizeOf(key) > 0 && questions.some((each) => each.kinds.includes(key) !== each.kinds.includes(repeats[key]))
    : ["right", "wrong"].includes(key) ? !isSingle : !key || sizeOf(key) > 0);
  return [["", "All"], ...QUESTION_KINDS].filter(([key]) => key === current || says(key)).map(([key, name]) => {
    const text = isSingle ? name.replace("Still r", "R").replace("Still w", "W") : name;
    return keyed(key, el("button.chip", { ariaPressed: key === current, onclick: () => choose(key) }, `${text} `, el("b", String(sizeOf(key)))));
  });
}

// A mark for each evaluation: high if the question was right, low if it was wrong.
function verdictStrip({ scores }, { steps, from, step, result }) {
  const marks = steps.map((at) => {
    const { verdict } = result(scores, at);
    return el(`i.${verdict}${[from, step].includes(at) ? ".compared" : ""}`, { title: `step ${at}: ${VERDICT_NAMES[verdict]}` });
  });
  return el("span.strip.end", { ariaHidden: true }, marks);
}

function questionEntry(question, view) {
  const { row, title, before, after } = question;
  const score = ({ verdict, mean }) => el(`b.${verdict}`, verdict === "failed" ? "failed" : mean === null ? "none" : `${VERDICT_NAMES[verdict][0]} ${number(mean)}`);
  const change = view.from === view.step ? score(after) : [score(before), el("span.faint", "→"), score(after)];
  return el("div.gist", el("div.line", el("span.faint", `row ${row}`), change, verdictStrip(question, view)), el("div.excerpt", visible(title)),
    el("div.ending.faint", el("span", visible(answerEnding(question, view)))));
}

// The end of an answer in the later evaluation, where its result usually is. Of several, one that agrees with the verdict.
function answerEnding({ row, scores, after }, { steps, step, threshold, texts }) {
  const [answers, own] = [texts.answers[row]?.[step] ?? [], scores[steps.indexOf(step)]];
  const answer = answers.find(({ sample }) => (own[sample] >= threshold) === (after.verdict === "right")) ?? answers[0];
  const parts = answer?.turns.at(-1)?.parts.filter((part) => part.kind !== "markup") ?? [];
  const text = (answer?.error ?? parts.map((part) => partText(part)).join(" ")).trimEnd().slice(-400).replace(/\s+/g, " ");
  return text.length > ENDING_CHARACTERS ? `…${[...text].slice(-ENDING_CHARACTERS).join("")}` : text;
}

function questionView(question, view, values) {
  const { steps, from, step, texts } = view;
  const byStep = texts.answers[question.row] ?? {};
  const columns = values.every ? steps : [...new Set([from, step])];
  // An environment may give each episode a prompt of its own. Then the first stands here, and any other with its answer.
  const prompt = [...columns, ...steps].flatMap((at) => byStep[at] ?? []).find((answer) => texts.prompts[answer.prompt].length)?.prompt;
  const toggle = el("button", { ariaPressed: Boolean(values.every), onclick: () => link.set("evaluations", { ...values, every: !values.every && 1 }) }, `All ${steps.length} evaluations`);
  return [
    el("div.bar", el("h3", `${values.set ? `${visible(values.set)} ` : ""}row ${question.row}`), steps.length > new Set([from, step]).size && keyed("every", toggle),
      el("span.end", keyed("link", link.anchor("evaluations", values, "Link to this question")))),
    prompt === undefined ? el("pre.faint", visible(question.title)) : promptView(texts.prompts[prompt], texts),
    texts.columns[question.row] && el("dl.row-values", texts.columns[question.row].map(([name, value]) => el("div", el("dt", visible(name)), el("dd", visible(value))))),
    el("div.columns", columns.map((at) => evaluationColumn(question, at, byStep[at] ?? [], prompt, view))),
  ];
}

function evaluationColumn(question, step, answers, prompt, { steps, threshold, texts, result }) {
  const scores = question.scores[steps.indexOf(step)];
  const { verdict, passed, failed, samples } = result(question.scores, step);
  const share = samples > 1 && el("span.faint", `${passed} of ${samples} pass${failed ? `, ${failed} failed` : ""}`);
  const head = el("div.line.heading", el("b", `Step ${step}`), el(`b.${verdict}`, scores.length ? VERDICT_NAMES[verdict] : "no answer"), share);
  const scoreView = (score) => (score === "failed" ? el("b.failed", "failed") : score === null ? el("span.faint", "no reward") : el(`b.${score >= threshold ? "right" : "wrong"}`, `reward ${+score.toPrecision(7)}`));
  const sampleView = (answer) => el(
    "div.evaluated",
    el("div.line", scoreView(scores[answer.sample]), answer.length !== null && el("span.faint", counted(answer.length, "token")), answer.error === null && failureTags(answer.failures)),
    metricsView(Object.keys(answer.metrics).length > 1 ? answer.metrics : {}),
    answer.prompt !== prompt && texts.prompts[answer.prompt].length > 0 && promptView(texts.prompts[answer.prompt], texts),
    answer.error === null ? turnsView(answer.turns, texts) : el("pre.bad", visible(answer.error)),
  );
  const rest = answers.slice(SAMPLES_AT_ONCE);
  const written = new Set(answers.map((answer) => answer.sample));
  const others = scores.filter((_, sample) => !written.has(sample)).map((score) => (typeof score === "number" ? number(score) : (score ?? "no reward")));
  const lacking = `Without their texts in this report: ${others.slice(0, 64).join(", ")}${others.length > 64 ? ", …" : ""}. Use --steps ${step} or --max-tokens.`;
  return el(
    "div.column",
    head,
    answers.slice(0, SAMPLES_AT_ONCE).map(sampleView),
    rest.length > 0 && folded(`${rest.length} more`, () => el("div", rest.map(sampleView))),
    others.length > 0 && el("div.gap", lacking),
  );
}
