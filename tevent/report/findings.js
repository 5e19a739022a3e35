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
    run.limits.length && finding("Limits", run.verdict === "unchecked" || run.hasGaps ? "warn" : "", ...run.limits.map((limit) => element("p", {}, limit))),
    first
      ? finding("First NaN or Inf", "bad", element("p", {}, element("b", {}, ...sentence(first.headline, first.name))),
        element("p", {}, first.notes.join(" ")), ...run.remarks.map(hint))
      : finding("NaN and Inf", run.tone, element("p", {}, run.nothingToBlame), ...run.remarks.map(hint)),
    ...run.rules.map(ruleFinding),
    run.unlistedRules && hint(`${counted(run.unlistedRules, "more rule")} fired; tevent explain lists them.`),
    !run.rules.length && finding("Rules", "", hint("No rule fired; tevent check lists those that could judge the run.")),
    run.config.length && configFinding(run));
}
