// Layer-by-step heat maps. Whatever would be thinner than a few pixels is merged with its
// neighbours, by the largest, since drawing it smaller could drop a spike.

const HEAT_HEIGHT = 480, LEAST_PIXELS = 3, LETTER_WIDTH = 6.5, SCALE_WIDTH = 70;
const HEAT_MAPS = [
  { title: "Gradients", kind: "gradient", absent: 'No gradients are recorded; include_collections=["gradients"] records them.' },
  { title: "Activations", kind: "output", absent: "No layer outputs are recorded; save_all=True records them." },
  { title: "Gradients of activations", kind: "activation_gradient" },
  { title: "Parameters", kind: "parameter" },
  { title: "Updates", kind: "update" },
  { title: "Saved by hand", kind: "custom" },
];

function median(values) {
  const sorted = Float64Array.from(values).filter((value) => value > 0).sort();
  return sorted[sorted.length >> 1] ?? 1;
}

// The steps at which columns begin, and the last one ends. A column lasts until the next record,
// but what a budget left out gets an empty one, if there is room.
function columnEdges(layers, spans, [first, last], pixels) {
  const least = ((last - first) * LEAST_PIXELS) / pixels, used = new Set();
  for (const series of layers.flat()) {
    for (const step of series.step) if (step >= first && step <= last) used.add(floorIndex(spans.first, step));
  }
  const ordered = [...used].sort((a, b) => a - b), edges = [];
  for (const [at, span] of ordered.entries()) {
    const start = Math.max(first, spans.first[span] - 0.5);
    const blank = at ? Math.max(spans.last[ordered[at - 1]] + 0.5, edges.at(-1) + least) : start;
    if (layers[0][0].sampled && start - blank >= least) edges.push(blank);
    if (!edges.length || start - edges.at(-1) >= least) edges.push(start);
  }
  if (!edges.length) return edges;
  const end = Math.min(last, Math.max(spans.last[ordered.at(-1)] + 0.5, edges.at(-1) + least));
  if (edges.length > 1 && end - edges.at(-1) < least) edges.pop();
  return [...edges, end];
}

// For each row and column, the cell that is drawn: the first non-finite one, or else the largest.
function loudestCells(rows, edges, [first, last], relative) {
  return rows.map((layers) => {
    const row = new Array(edges.length - 1).fill(null);
    for (const layer of layers) {
      const unit = relative ? median(layer.flatMap((series) => [...series.rmsHigh])) : 1;
      for (const series of layer) {
        series.step.forEach((step, at) => {
          if (step < first || step > last) return;
          const column = Math.min(floorIndex(edges, step), row.length - 1), held = row[column];
          const size = series.marks[at] ? Infinity : series.rmsHigh[at] / unit;
          if (!held || size > held.size || (size === held.size && step < held.step)) row[column] = { series, at, step, size };
        });
      }
    }
    return row;
  });
}

// An explosion saturates the scale instead of flattening all else.
function colourScale(decades, relative) {
  const sorted = Float64Array.from(decades.flat().filter(Number.isFinite)).sort();
  const part = (share) => sorted[Math.floor(share * (sorted.length - 1))] ?? 0, fence = 1.5 + 2 * (part(0.75) - part(0.25));
  const low = Math.max(part(0), part(0.25) - fence), high = Math.min(part(1), part(0.75) + fence);
  const padding = Math.max(0, (relative ? 0.6 : 1) - (high - low)) / 2, zmin = low - padding, zmax = high + padding;
  const tickvals = [0, 0.25, 0.5, 0.75, 1].map((share) => zmin + share * (zmax - zmin));
  const ticktext = tickvals.map((decade) => rounded(Number((10 ** decade).toPrecision(2))) + (relative ? "×" : ""));
  if (decades.some((row) => row.some((decade) => decade !== null && decade < zmin - 0.01))) ticktext[0] = `≤${ticktext[0]}`;
  if (part(1) > zmax + 0.01) ticktext[4] = `≥${ticktext[4]}`;
  const colorbar = { x: 1, thickness: 9, outlinewidth: 0, xpad: 4, ypad: 6, tickvals, ticktext, ticklabeloverflow: "allow" };
  return { zmin, zmax, colorscale: "Viridis", colorbar };
}

const rowName = ([series]) => series.name.replace(/^gradient\//, "");

function heatMap(card, run, layers, height, relative) {
  const longest = layers.reduce((most, layer) => Math.max(most, visible(rowName(layer)).length), 0), steps = shownSteps([run]);
  const labelWidth = Math.min(LETTER_WIDTH * (longest + 1), card.clientWidth * 0.33);
  const edges = columnEdges(layers, run.spans.tensors, steps, Math.max(60, card.clientWidth - 40 - labelWidth - SCALE_WIDTH));
  if (!edges.length) return card.append(hint("Nothing is recorded at these steps."));
  const perRow = Math.ceil((layers.length * LEAST_PIXELS) / height), rows = [];
  for (let at = 0; at < layers.length; at += perRow) rows.push(layers.slice(at, at + perRow));
  if (perRow > 1) card.firstChild.append(element("span", { className: "hint" }, `each row is the largest of ${perRow}; filter to part them`));

  const cells = loudestCells(rows, edges, steps, relative);
  const decades = cells.map((row) => row.map((cell) => (cell ? Math.log10(cell.size) : null)));
  const scale = colourScale(decades, relative);
  const every = Math.ceil((rows.length * 13) / height);
  const labelled = rows.map((_, at) => at).filter((at) => at % every === 0);
  const grid = { type: "heatmap", x: edges, y0: 0, dy: 1, hoverongaps: false };
  const cellAt = (point) => cells[point.pointNumber[0]][point.pointNumber[1]];
  const area = plot(card, [
    {
      ...grid, ...scale,
      z: decades.map((row) => row.map((decade) => (decade === null || decade === Infinity ? null : Math.max(decade, scale.zmin)))),
    },
    {
      ...grid, zmin: 0, zmax: 1, showscale: false, colorscale: [[0, themed("bad")], [1, themed("bad")]],
      z: decades.map((row) => row.map((decade) => (decade === Infinity ? 1 : null))),
    },
  ], {
    height: height + 26, margin: { l: labelWidth, r: SCALE_WIDTH, t: 4, b: 22, autoexpand: false },
    xaxis: { showgrid: false, range: [...steps] },
    yaxis: {
      range: [rows.length - 0.5, -0.5], showgrid: false, tickvals: labelled, ticks: "", ticklabeloverflow: "allow",
      ticktext: labelled.map((at) => label(rowName(rows[at][0]), Math.floor(labelWidth / LETTER_WIDTH))),
    },
  }, (point) => {
    const { series, at, step } = cellAt(point);
    const when = describeSteps(series.spans, step) + (series.mode === "GLOBAL" ? "" : `, ${series.mode}`);
    return [series.name, layerOf(series), when, series.marks[at] ? `holds ${markNames(series.marks[at])}` : `RMS ${rounded(series.rmsHigh[at])}`];
  });
  area.on("plotly_click", ({ points }) => goToTensor(cellAt(points[0]).series.name));
}

function drawHeatMaps() {
  const parent = byId("heatmaps"), run = runs[byId("heat-run").selectedIndex], matches = matcher(byId("layer-filter").value);
  clear(parent);
  // All cards come first, since their number decides their width.
  const maps = HEAT_MAPS
    .map((map) => ({ ...map, series: run.series.filter((series) => series.kind === map.kind) }))
    .filter((map) => map.series.length || map.absent)
    .map((map) => ({ ...map, layers: [...grouped(map.series.filter(matches)).values()] }))
    .map((map) => ({ ...map, card: parent.appendChild(element("div", { className: "card", id: `heat-${map.kind}` })) }));
  const height = Math.min(HEAT_HEIGHT, Math.max(110, ...maps.map(({ layers }) => 14 * layers.length)));
  for (const { title, absent, series, layers, card } of maps) {
    card.append(element("div", { className: "bar" }, element("h3", {}, title)));
    if (layers.length) heatMap(card, run, layers, height, byId("relative").checked);
    else card.append(hint(series.length ? "No layer matches the filter." : absent));
  }
}
