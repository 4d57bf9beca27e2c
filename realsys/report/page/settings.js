// The settings in which runs differ, those that changed during a run, and all others.

// A hidden value's placeholder. Its first digits name the key with which it was made.
const HIDDEN_VALUE = /\(hidden ([0-9a-f]{4})-[0-9a-f]{12}/g;

const changeText = ({ key, old, new: now }) => visible(old === undefined ? `${key} changed` : `${key}: ${old} → ${now}`);

// A setting's values in the order in which the run had them.
function settingHistory(run, key) {
  const changes = run.changes.filter((change) => change.key === key && change.old !== undefined);
  if (!changes.length) return [Object.hasOwn(run.config, key) ? run.config[key] : "(not set)"];
  return [changes[0].old, ...changes.map((change) => `${change.new} after step ${change.step}`)];
}

// What a row's reader has to know of the hidden values in it.
function hiddenRemark(histories) {
  const texts = histories.map((each) => each.join());
  if (new Set(texts).size < 2 || new Set(texts.map((text) => text.replace(HIDDEN_VALUE, ""))).size > 1) return null;
  const keys = new Set([...texts.join().matchAll(HIDDEN_VALUE)].map((found) => found[1]));
  return keys.size > 1 ? "hidden under different users' keys, so they may be equal" : "the hidden values differ";
}

function settingsTable(runs, keys) {
  const row = (key) => {
    const histories = runs.map((run) => settingHistory(run, key));
    const remark = hiddenRemark(histories);
    const cell = (run) => el("td", runs.length > 1 && dot(run.colour), visible(histories[run.number].join(", then ")));
    return el("tr", el("th", { scope: "row" }, breakable(key), remark && el("div.remark", remark)), runs.map(cell));
  };
  const head = runs.length > 1 && el("tr", el("td"), runs.map((run) => el("th", { scope: "col" }, dot(run.colour), run.name)));
  return el("div.card", el("table.settings", head, keys.map(row)));
}

function changesTable(runs) {
  const rows = runs.flatMap((run) => run.changes.map((change) => el(
    "tr",
    el("th", { scope: "row" }, runs.length > 1 && [dot(run.colour), `${run.name}, `], `after step ${change.step}`),
    el("td", changeText(change)),
  )));
  return rows.length > 0 && el("div.card.changes", el("h3", "Changed during the run"), el("table.settings", rows));
}

function settingsSection(runs) {
  const keys = [...new Set(runs.flatMap((run) => [...Object.keys(run.config), ...run.changes.filter((each) => each.old).map((each) => each.key)]))];
  const differing = keys.filter((key) => key !== "run_dir" && new Set(runs.map((run) => settingHistory(run, key).join("\n"))).size > 1);
  return [
    el("div.bar", el("h2", differing.length ? "Settings that differ" : "Settings"), runs.length > 1 && !differing.length && el("span.faint", "The runs have the same.")),
    el("div.stack", differing.length > 0 && settingsTable(runs, differing), changesTable(runs)),
    folded(`All ${keys.length} settings`, () => settingsTable(runs, keys)),
  ];
}
