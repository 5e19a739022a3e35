// What all plots share, and the line charts.

const DASHES = ["solid", "dash", "dot", "dashdot", "longdash"];
const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
let zoomedSteps = null;

function shownSteps(shownRuns = runs) {
  const recorded = shownRuns.filter((run) => run.lastStep !== null);
  const first = Math.min(...recorded.map((run) => run.firstStep)), last = Math.max(...recorded.map((run) => run.lastStep));
  const margin = Math.max(0.5, (last - first) / 150);
  return zoomedSteps ?? [first - margin, last + margin];
}

// Plotly reads tags and entities in its labels. A name's end tells most.
function label(text, longest) {
  const letters = [...visible(text)];
  const short = letters.length > longest ? `…${letters.slice(1 - longest).join("")}` : letters.join("");
  return short.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
}

function showTooltip(lines, pointer) {
  const tooltip = byId("tooltip");
  tooltip.textContent = lines.filter(Boolean).map(visible).join("\n");
  tooltip.hidden = !tooltip.textContent;
  tooltip.style.left = `${Math.max(0, Math.min(pointer.clientX + 14, innerWidth - tooltip.offsetWidth - 20))}px`;
  tooltip.style.top = `${Math.max(0, Math.min(pointer.clientY + 14, innerHeight - tooltip.offsetHeight - 8))}px`;
}

// A finding at a step that was not saved may have no place.
const findingLine = (place, colour, shift = 0) => place !== null && ({
  type: "line", x0: place + shift, x1: place + shift, y0: 0, y1: 1, yref: "paper", line: { color: themed(colour), width: 1, dash: "dot" },
});

function findingLines(shownRuns) {
  return shownRuns.flatMap((run) => [
    ...run.seams.map((step) => findingLine(step, "faint", -0.5)),
    ...run.findings.filter(({ kind }) => kind !== "nonfinite").map(({ place }) => findingLine(place, "warn")),
    ...run.rules.map((rule) => findingLine(rule.firings[0].place, "warn")),
    ...(run.nonfinite ? [findingLine(run.nonfinite.place, "bad")] : []),
  ]).filter(Boolean);
}

// `describe` gives the tooltip's lines for a point.
function plot(parent, traces, layout, describe) {
  const area = parent.appendChild(element("div", { className: "plot" }));
  const [first, last] = layout.xaxis?.range ?? shownSteps(), dtick = last - first < 12 ? 1 : undefined;
  const axis = { gridcolor: themed("line"), zeroline: false, exponentformat: "e" };
  Plotly.newPlot(area, traces.map((trace) => ({ hoverinfo: "none", ...trace })), {
    paper_bgcolor: "transparent", plot_bgcolor: "transparent", hovermode: "closest",
    font: { family: "system-ui, sans-serif", size: 11, color: themed("faint") },
    ...layout,
    xaxis: { ...axis, type: "linear", range: [first, last], dtick, exponentformat: "none", separatethousands: true, ...layout.xaxis },
    yaxis: { ...axis, fixedrange: true, ...layout.yaxis },
  }, { displayModeBar: false, doubleClick: false, showTips: false, typesetMath: false });
  area.on("plotly_hover", ({ points, event }) => showTooltip(describe(points[0]), event));
  area.on("plotly_unhover", () => { byId("tooltip").hidden = true; });
  area.on("plotly_doubleclick", () => setTimeout(zoomTo, 0, null));
  area.on("plotly_relayout", (change) => {
    if ("xaxis.range[0]" in change || "xaxis.range[1]" in change) setTimeout(zoomTo, 0, [...area.layout.xaxis.range]);
  });
  return area;
}

function clear(parent) {
  parent.querySelectorAll(".plot").forEach((area) => Plotly.purge(area));
  parent.replaceChildren();
  byId("tooltip").hidden = true;
}

// The cells in view, and one more on each side so that lines reach the edges.
function cellsInView(series) {
  const [first, last] = shownSteps();
  const from = floorIndex(series.step, first), to = Math.min(floorIndex(series.step, last) + 2, series.step.length);
  return Array.from({ length: to - from }, (_, at) => from + at);
}

function describeSteps(spans, step) {
  const span = floorIndex(spans.first, step), first = spans.first[span], last = spans.last[span];
  return `${AXIS} ${whole(step)}${first === last ? "" : ` (the extremes of steps ${whole(first)} to ${whole(last)})`}`;
}

function seriesLabel(series, all) {
  const differs = (key) => all.some((other) => other[key] !== series[key]);
  return [differs("name") && series.name, differs("mode") && series.mode, runs.length > 1 && series.run.name]
    .filter(Boolean).join(" · ");
}

// A band between each cell's lowest and highest value. Where the two are equal it is a line.
// A sampled series is only dots.
function bandTraces(series, index, all, statistic, logarithmic) {
  const cells = cellsInView(series), lows = series[statistic.low], highs = series[statistic.high];
  const variants = all.filter((other) => other.run === series.run), variant = variants.indexOf(series);
  const color = runs.length > 1 ? series.run.colour : RUN_COLOURS[variant % RUN_COLOURS.length];
  const shared = { meta: index, legendgroup: String(index), showlegend: false };
  const edge = (values) => {
    const y = cells.map((at) => (logarithmic && values[at] <= 0 ? NaN : values[at]));
    // A dot shows a value that has no neighbour to draw a line to.
    const size = y.map((value, at) => (!isNaN(value) && (y.length < 40 || (isNaN(y[at - 1]) && isNaN(y[at + 1]))) ? 5 : series.sampled ? 3 : 0));
    return {
      ...shared, x: cells.map((at) => series.step[at]), y, customdata: cells,
      mode: series.sampled ? "markers" : size.some(Boolean) ? "lines+markers" : "lines", marker: { color, size, opacity: 1, line: { width: 0 } },
      line: { color, width: 1.4, simplify: false, dash: runs.length > 1 ? DASHES[variant % DASHES.length] : "solid" },
    };
  };
  const pinned = (chosen, y, marker) => ({
    ...shared, x: chosen.map((at) => series.step[at]), y: chosen.map(() => y), customdata: chosen,
    yaxis: "y2", mode: "markers", marker,
  });
  const traces = [{ ...edge(highs), name: label(seriesLabel(series, all), 60), showlegend: all.length > 1 || runs.length > 1 }];
  if (cells.some((at) => lows[at] < highs[at])) traces.push({ ...edge(lows), fill: series.sampled ? "none" : "tonexty", fillcolor: `${color}26` });
  const marked = cells.filter((at) => series.marks[at]), offScale = cells.filter((at) => logarithmic && lows[at] <= 0);
  const outline = { color, width: runs.length > 1 ? 1 : 0 };
  if (marked.length) traces.push(pinned(marked, 0.97, { symbol: "x", size: 8, color: themed("bad"), line: outline }));
  if (offScale.length) traces.push(pinned(offScale, 0.03, { symbol: "triangle-down", size: 7, color }));
  return traces;
}

function spansDecades(all, statistic) {
  let least = Infinity, most = 0;
  for (const series of all) {
    for (const at of cellsInView(series)) {
      if (series[statistic.low][at] < 0) return false;
      if (series[statistic.low][at] > 0) least = Math.min(least, series[statistic.low][at]);
      most = Math.max(most, series[statistic.high][at] || 0);
    }
  }
  return most / least > 100;
}

// A statistic keeps the user's choice of scale in its `logarithmic`.
function lineChart(parent, all, statistic, height) {
  clear(parent);
  const logarithmic = statistic.logarithmic ?? (!statistic.linear && spansDecades(all, statistic));
  const onchange = () => {
    statistic.logarithmic = !logarithmic;
    lineChart(parent, all, statistic, height);
  };
  parent.append(element("div", { className: "bar" },
    element("span", { className: "hint" }, `${statistic.title}, by ${AXIS}`),
    element("label", {}, element("input", { type: "checkbox", checked: logarithmic, onchange }), " log scale")));
  const describe = ({ data, customdata: at }) => {
    const series = all[data.meta], low = series[statistic.low][at], high = series[statistic.high][at];
    return [
      seriesLabel(series, all), describeSteps(series.spans, series.step[at]),
      !isNaN(high) && (low < high ? `${rounded(low)} to ${rounded(high)}` : rounded(high)),
      series.marks[at] && `holds ${markNames(series.marks[at])}`,
    ];
  };
  const legendRoom = all.length > 3 ? 50 : 0;
  plot(parent, all.flatMap((series, index) => bandTraces(series, index, all, statistic, logarithmic)), {
    height: height + legendRoom, margin: { l: 56, r: 8, t: 4, b: 22 }, hoverdistance: 40,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", maxheight: 48 + legendRoom },
    yaxis: { type: logarithmic ? "log" : "linear", minorloglabels: "complete", rangemode: statistic.rangemode },
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    shapes: findingLines([...new Set(all.map((series) => series.run))]),
  }, describe);
}
