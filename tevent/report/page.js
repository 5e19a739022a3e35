// The loss, the search for tensors, and the wiring of the page.

const MOST_LOSSES = 6, MOST_RESULTS = 300;
const LOSS = { low: "meanLow", high: "meanHigh" };
const VALUE = { title: "Value", low: "minLow", high: "maxHigh" };
const STATISTICS = [
  { title: "RMS size", low: "rmsLow", high: "rmsHigh" },
  { title: "Minimum and maximum", low: "minLow", high: "maxHigh" },
  { title: "Mean", low: "meanLow", high: "meanHigh", linear: true },
  { title: "Zeros, %", low: "zeros", high: "zeros", linear: true, rangemode: "nonnegative" },
];
const nonfiniteNames = new Set([...tensors.keys()].filter((name) => tensors.get(name).some((series) => series.marks.some(Boolean))));
let chosenName = [
  ...runs.map((run) => run.nonfinite?.name),
  ...runs.map((run) => run.findings[0]?.tensor),
  runs[0].series.find((series) => series.kind === "gradient")?.name,
  ...tensors.keys(),
].find((name) => tensors.has(name));

function drawLoss() {
  const names = [...tensors.keys()].filter((name) => tensors.get(name)[0].loss), shown = names.slice(0, MOST_LOSSES);
  if (!names.length) return byId("loss").replaceChildren(hint("No loss is recorded; register_loss() or a scalar named loss records one."));
  LOSS.title = shown.join(", ") + (names.length > shown.length ? ` (${names.length - shown.length} more are under Tensors)` : "");
  lineChart(byId("loss"), shown.flatMap((name) => tensors.get(name)), LOSS, 200);
}

function drawTensor() {
  const parent = byId("tensor-charts"), all = tensors.get(chosenName);
  clear(parent);
  if (!all) return byId("tensor-facts").replaceChildren("No tensor has statistics to draw.");
  byId("tensor-name").textContent = visible(chosenName);
  const masked = all.some((series) => series.run.masks.includes(chosenName));
  const what = [all[0].kind.replace("_", " "), layerOf(all.find((series) => series.layerType) ?? all[0])].filter(Boolean).join(" of ");
  byId("tensor-facts").textContent = visible(what) + (masked ? "; its -inf acts as a mask, and is not marked" : "");
  const statistics = all.every((series) => series.kind === "scalar") ? [VALUE] : STATISTICS;
  const boxes = statistics.map(() => parent.appendChild(element("div", {})));
  statistics.forEach((statistic, at) => lineChart(boxes[at], all, statistic, statistics.length > 1 ? 190 : 420));
}

function searchResults() {
  const matches = matcher(byId("search").value);
  return [...tensors.keys()].filter((name) => tensors.get(name).some(matches));
}

function drawResults() {
  const names = searchResults(), list = byId("results");
  const from = Math.max(0, Math.min(names.indexOf(chosenName) - MOST_RESULTS / 2, names.length - MOST_RESULTS));
  list.replaceChildren(...names.slice(from, from + MOST_RESULTS).map((name) => element("button",
    { onclick: () => chooseTensor(name), ariaCurrent: String(name === chosenName) },
    nonfiniteNames.has(name) && element("i", { className: "swatch nonfinite", title: "holds NaN or Inf" }), name)));
  const current = list.querySelector("[aria-current=true]")?.getBoundingClientRect(), view = list.getBoundingClientRect();
  if (current && (current.top < view.top || current.bottom > view.bottom)) list.scrollTop += current.top - view.top - view.height / 2;
  byId("result-count").textContent = `${whole(names.length)} of ${counted(tensors.size, "tensor")}`
    + (names.length > MOST_RESULTS ? `; ${MOST_RESULTS} are listed` : "");
}

function chooseTensor(name) {
  chosenName = name ?? chosenName;
  drawResults();
  drawTensor();
}

function goToTensor(name) {
  byId("search").value = "";
  chooseTensor(name);
  byId("tensors").scrollIntoView({ behavior: "smooth" });
}

// Charts are made anew, and the page must not shrink and scroll meanwhile.
function keepingHeight(draw) {
  return () => {
    document.body.style.minHeight = `${document.body.offsetHeight}px`;
    draw();
    document.body.style.minHeight = "";
  };
}

const drawCharts = keepingHeight(() => [drawLoss, drawHeatMaps, drawTensor, ...evidenceCharts].forEach((draw) => draw()));

function zoomTo(steps) {
  zoomedSteps = steps;
  byId("reset").hidden = !steps;
  byId("zoom-hint").hidden = Boolean(steps);
  if (steps) byId("reset").textContent = `${capitalised(AXIS)}s ${whole(Math.max(0, Math.ceil(steps[0])))} to ${whole(Math.floor(steps[1]))}: show all`;
  drawCharts();
}

function afterPause(action) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(action, 150);
  };
}

function thinningNote() {
  const thinned = runs.some((run) => Object.values(run.spans).some(({ first, last }) => first.some((step, at) => step !== last[at])));
  const undrawn = Math.max(...runs.map((run) => run.undrawn));
  return [
    AXIS === "train step"
      ? "A train step is the number of training iterations that were complete, so an evaluation is one point; --axis step parts its batches."
      : "Global steps count the steps of every mode.",
    "A loss is the mean over a point's batches. Other statistics cover the finite values, and a band spans the batches and the workers.",
    thinned && "Neighbouring steps are merged, keeping their extremes and every NaN; a range of steps or --regex gives more detail.",
    runs.some((run) => run.series.some((series) => series.sampled)) && "Tensors that the budget or retention thinned are dots, and blank in the heat maps between their records.",
    undrawn && `Left out for want of statistics: ${counted(undrawn, "tensor")}.`,
  ].filter(Boolean).join(" ");
}

byId("title").textContent = runs.map((run) => visible(run.name)).join("  ·  ");
document.title = `${byId("title").textContent} - tevent report`;
byId("axis").textContent = AXIS;
byId("findings").append(...runs.map(runFindings));
byId("thinning").textContent = thinningNote();
byId("heat-run").append(...runs.map((run) => element("option", {}, run.name)));
byId("heat-run").selectedIndex = Math.max(0, runs.findIndex((run) => run.verdict !== "healthy"));
byId("heat-run").hidden = runs.length === 1;
byId("heat-run").onchange = byId("relative").onchange = keepingHeight(drawHeatMaps);
byId("layer-filter").oninput = afterPause(keepingHeight(drawHeatMaps));
byId("search").oninput = afterPause(() => {
  const names = searchResults();
  chooseTensor(names.includes(chosenName) ? chosenName : names[0]);
});
byId("search").onkeydown = (event) => {
  const move = { ArrowDown: 1, ArrowUp: -1 }[event.key], names = searchResults();
  if (!move) return;
  event.preventDefault();
  chooseTensor(names[names.indexOf(chosenName) + move]);
};
byId("reset").onclick = () => zoomTo(null);
addEventListener("resize", afterPause(drawCharts));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawCharts);
drawResults();
drawCharts();
document.body.dataset.drawnAt = performance.now();
