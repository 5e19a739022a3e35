// What is known to be wrong with each run.

const SETTINGS_SHOWN = 12;
const hint = (text) => element("p", { className: "hint" }, text);
const finding = (tag, tone, ...content) =>
  element("div", { className: "finding" }, element("span", { className: `tag ${tone}` }, tag), element("div", {}, ...content));

// The tensor's name, where the sentence has it, leads to its chart.
function sentence(text, name) {
  const at = tensors.has(name) ? text.indexOf(name) : -1;
  if (at < 0) return [text];
  const link = element("button", { className: "link", onclick: () => goToTensor(name) }, name);
  return [text.slice(0, at), link, text.slice(at + name.length)];
}

// The series behind a finding, with a line at its onset. It is drawn once it is in the page.
const evidenceCharts = [];
function evidence({ label: title, values, places, place, isLogarithmic }) {
  const box = element("div", { className: "evidence" });
  const draw = () => {
    const ends = [...places, place ?? places[0]], first = Math.min(...ends), last = Math.max(...ends);
    const margin = Math.max(0.5, (last - first) / 100);
    clear(box);
    box.append(hint(`${title}, by ${AXIS}`));
    plot(box, [{ x: places, y: values, mode: values.length < 40 ? "lines+markers" : "lines", line: { color: themed("accent"), width: 1.4 } }], {
      height: 110, margin: { l: 56, r: 8, t: 4, b: 22 }, shapes: [findingLine(place, "bad")].filter(Boolean),
      xaxis: { range: [first - margin, last + margin], fixedrange: true },
      yaxis: { type: isLogarithmic ? "log" : "linear", nticks: 4, minorloglabels: "none" },
    }, ({ x, y }) => [`${AXIS} ${whole(x)}`, rounded(y)]);
  };
  evidenceCharts.push(draw);
  return box;
}

function diagnosed(found) {
  const effect = ({ kind, message, tensor }) => element("p", { className: "effect" }, `Led to ${kind}: `, ...sentence(message, tensor));
  return finding(found.kind, "bad", element("p", {}, element("b", {}, ...sentence(found.message, found.tensor))),
    found.values.length > 1 && evidence(found), element("p", {}, `Try: ${found.advice}`), ...found.effects.map(effect));
}

function ruleFinding({ rule, count, until, firings }) {
  const line = ({ when, tensor, message }) => element("p", {}, `${capitalised(when)}: `, ...sentence(message, tensor));
  const more = count > 1 && element("details", {},
    element("summary", { className: "hint" }, `${counted(count - 1, "more firing")}, up to ${until}`),
    ...firings.slice(1).map(line),
    count > firings.length && hint("tevent explain --json lists them all."));
  return finding(rule, "warn", line(firings[0]), more);
}

// With several runs, the settings in which they differ come first, in bold.
function configFinding({ config, unlistedSettings }) {
  const differs = ([key, value]) => runs.some((run) => !run.config.some(([k, v]) => k === key && v === value));
  const [differing, shared] = [true, false].map((wanted) => config.filter((setting) => differs(setting) === wanted));
  const chips = [
    ...differing.map(([key, value]) => element("b", { className: "setting" }, `${key}=${value}`)),
    ...shared.map(([key, value]) => element("span", { className: "setting" }, `${key}=${value}`)),
  ];
  const more = chips.length > SETTINGS_SHOWN && element("details", {},
    element("summary", { className: "hint" }, counted(chips.length - SETTINGS_SHOWN, "more setting")),
    ...chips.slice(SETTINGS_SHOWN),
    unlistedSettings && hint("tevent ls --json lists them all."));
  return finding("Config", "", ...chips.slice(0, SETTINGS_SHOWN), more);
}

function runFindings(run) {
  const first = run.nonfinite, swatch = runs.length > 1 && element("i", { className: "swatch" });
  if (swatch) swatch.style.background = run.colour;
  return element("div", { className: `card run ${{ healthy: run.hasGaps ? "" : "good", unchecked: "" }[run.verdict] ?? "bad"}` },
    element("div", { className: "bar" }, swatch, element("h3", {}, run.name), element("span", { className: "hint" }, run.summary)),
    ...run.findings.map(diagnosed),
    run.limits.length && finding("Limits", run.verdict === "unchecked" || run.hasGaps ? "warn" : "", ...run.limits.map((limit) => element("p", {}, limit))),
    first
      ? finding("First NaN or Inf", "bad", element("p", {}, ...sentence(first.headline, first.name)),
        element("p", {}, first.notes.join(" ")), ...run.remarks.map(hint))
      : finding("NaN and Inf", run.tone, element("p", {}, run.nothingToBlame), ...run.remarks.map(hint)),
    ...run.rules.map(ruleFinding),
    run.unlistedRules && hint(`${counted(run.unlistedRules, "more rule")} fired; tevent explain lists them.`),
    run.unchecked.length && finding("Not checked", "", ...run.unchecked.map(hint)),
    run.config.length && configFinding(run));
}
