// What is known to be wrong with each run.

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

function ruleFinding({ rule, count, lastStep, firings }) {
  const line = ({ step, tensor, message }) => element("p", {}, `Step ${whole(step)}: `, ...sentence(message, tensor));
  const more = count > 1 && element("details", {},
    element("summary", { className: "hint" }, `${counted(count - 1, "more firing")}, up to step ${whole(lastStep)}`),
    ...firings.slice(1).map(line),
    count > firings.length && hint("tevent explain --json lists them all."));
  return finding(rule, "warn", line(firings[0]), more);
}

function runFindings(run) {
  const first = run.nonfinite, swatch = runs.length > 1 && element("i", { className: "swatch" });
  if (swatch) swatch.style.background = run.colour;
  return element("div", { className: `card run ${{ healthy: "good", unchecked: "" }[run.verdict] ?? "bad"}` },
    element("div", { className: "bar" }, swatch, element("h3", {}, run.name), element("span", { className: "hint" }, run.summary)),
    run.limits.length && finding("Limits", run.verdict === "unchecked" ? "warn" : "", ...run.limits.map((limit) => element("p", {}, limit))),
    first
      ? finding("First NaN or Inf", "bad", element("p", {}, element("b", {}, ...sentence(first.headline, first.name))),
        element("p", {}, first.notes.join(" ")), ...run.remarks.map(hint))
      : finding("NaN and Inf", run.tone, element("p", {}, run.nothingToBlame), ...run.remarks.map(hint)),
    ...run.rules.map(ruleFinding),
    run.unlistedRules && hint(`${counted(run.unlistedRules, "more rule")} fired; tevent explain lists them.`),
    !run.rules.length && finding("Rules", "", hint("No rule fired; tevent check lists those that could judge the run.")));
}
