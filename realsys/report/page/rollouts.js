// One group's samples at a time, with each token's probability and version.

const TOKENS_AT_ONCE = 8000;

function rolloutsSection(runs) {
  const [steps, body, count] = [el("span"), el("div.stack"), el("span.faint.end")];
  const [earlier, later] = [el("button", { ariaLabel: "Earlier step" }, "←"), el("button", { ariaLabel: "Later step" }, "→")];
  const whose = choice("Run", runs.map((run) => [run.number, run.name]), (number) => show(runs[number], current));
  let current = Infinity;

  function show(run, wanted) {
    const { steps: held, saved } = run.rollouts;
    const after = held.findIndex((step) => step >= wanted);
    const place = after < 0 ? held.length - 1 : after > 0 && wanted - held[after - 1] < held[after] - wanted ? after - 1 : after;
    whose.value = run.number;
    count.textContent = held.length < saved ? `${held.length} of ${saved} steps are here; --steps chooses others.` : "";
    for (const [button, step] of [[earlier, held[place - 1]], [later, held[place + 1]]]) {
      Object.assign(button, { disabled: step === undefined, onclick: () => show(run, step) });
    }
    if (!held.length) {
      steps.replaceChildren();
      return body.replaceChildren(el("div.card.faint", "This report has no rollouts of this run."));
    }
    current = held[place];
    if (steps.firstChild?.run !== run) {
      const select = choice("Step", held.map((step) => [step, `step ${step}`]), (step) => show(run, +step));
      steps.replaceChildren(Object.assign(select, { run }));
    }
    steps.firstChild.value = current;
    body.replaceChildren(...stepView(run, current));
  }

  link.watch("rollouts", ({ run, step }) => show(runs[linkedInteger(run)] ?? runs[0], linkedInteger(step) ?? Infinity));
  return [el("div.bar", el("h2", "Rollouts"), runs.length > 1 && whose, earlier, steps, later, count), body];
}

function stepView(run, step) {
  const { groups, cut } = readBlock(`rollouts-${run.number}-${step}`);
  if (!groups.length) return [el("div.card.faint", "No group of this step fitted rollout.max_saved_bytes.")];
  const card = el("div.card");
  const buttons = groups.map((group) => {
    const mean = group.samples.reduce((sum, sample) => sum + sample.reward, 0) / group.samples.length;
    const onclick = ({ currentTarget }) => {
      for (const button of buttons) button.ariaPressed = button === currentTarget;
      card.replaceChildren(...groupView(run, step, group));
    };
    return el("button", { onclick, title: `Epoch ${group.epoch}, and the mean reward` }, `${group.source ?? "row"} ${group.row} `, el("span.faint", group.samples.some((sample) => sample.reward === null) ? "" : `· ${number(mean)}`));
  });
  buttons[0].click();
  return [el("div.groups", buttons, cut && el("span.faint", "The other groups did not fit --max-tokens.")), card];
}

function groupView(run, step, { prompts, samples }) {
  const key = [0.95, 0.5, 0.1, 0.01].map((p) => el("span.token", { style: shade(p) }, ` ${p} `));
  const legend = el("div.legend", el("span", "Probability ", el("span.tokens", key)), el("span", "Point at a token for its figures."));
  const list = el("div");
  const more = el("button", "More samples");
  let next = 0;
  more.onclick = () => {
    for (let tokens = 0; next < samples.length && tokens < TOKENS_AT_ONCE; tokens += samples[next++].ids.length) {
      const { prompt } = samples[next];
      if (prompt !== samples[next - 1]?.prompt) list.append(el("div.sample", el("div.faint", "prompt"), el("pre.prompt", visible(prompts[prompt]))));
      list.append(sampleView(run, step, samples[next]));
    }
    more.hidden = next === samples.length;
  };
  more.click();
  return [legend, list, more];
}

const shade = (p) => `background: rgb(235 120 40 / ${Math.min(0.7, -Math.log(p) / 7).toFixed(2)})`;

function sampleView(run, step, { ids, p, versions, joined, text, reward, stop }) {
  const stamps = versions.flatMap(([version, count]) => Array(count).fill(version));
  const piece = (place) => (joined ? (joined[place] ?? run.rollouts.pieces[ids[place]]) : `${ids[place]} `);
  const tokens = el("div.tokens", { onpointerleave: hideTip });
  stamps.forEach((version, place) => {
    const token = el("span.token", { place }, visible(piece(place)).replaceAll("\n", "↵\n"));
    if (version === null) token.classList.add("given");
    else if (version >= 0) token.style = shade(p[place]);
    if (version !== null && version >= 0 && version !== stamps[place - 1]) token.dataset.version = version;
    tokens.append(token);
  });
  tokens.onpointermove = (event) => {
    const { place } = event.target;
    if (place === undefined) return hideTip();
    const facts = stamps[place] === null
      ? "not sampled, and not trained"
      : stamps[place] < 0 ? "from the row, and trained"
      : `probability ${p[place]}\nversion ${stamps[place]}, staleness ${step - 1 - stamps[place]}`;
    showTip(event, el("code", visible(JSON.stringify(piece(place)))), ` id ${ids[place]}\n${facts}`);
  };
  const about = el("div", el("b", reward === null ? "no reward" : `reward ${number(reward)}`), el("div.faint", `${ids.length} tokens${stop === "length" ? ", cut off" : ""}`));
  return el("div.sample.answer", about, el("div", text !== undefined && el("pre", visible(text)), tokens));
}
