"use strict";
// Decodes what _thinning.py wrote, and holds what all parts of the page share.

const RUN_COLOURS = ["#2f74e0", "#ee8412", "#12a17a", "#9a5bd6", "#8c6d4f", "#19a9c9", "#9aa316", "#6b7686"];
const MARK_NAMES = ["NaN", "+Inf", "-Inf"];

function bytesOf(text) {
  const binary = atob(text), bytes = new Uint8Array(binary.length);
  for (let at = 0; at < binary.length; at++) bytes[at] = binary.charCodeAt(at);
  return bytes;
}

function fromUpperHalves(text) {
  const halves = new Uint32Array(bytesOf(text).buffer), words = new Uint32Array(2 * halves.length);
  halves.forEach((half, at) => { words[2 * at + 1] = half; });
  return new Float64Array(words.buffer);
}

const byId = (id) => document.getElementById(id);

const runs = JSON.parse(byId("runs").textContent).map((run, index) => {
  const cells = {
    step: new Float64Array(bytesOf(run.steps).buffer),
    marks: bytesOf(run.marks),
    zeros: new Float32Array(bytesOf(run.zeros)).map((halves) => halves / 2),
  };
  for (const [name, text] of Object.entries(run.numbers)) cells[name] = fromUpperHalves(text);
  const decoded = { ...run, colour: RUN_COLOURS[index % RUN_COLOURS.length] };
  decoded.series = run.series.map((series) => ({
    ...series,
    ...Object.fromEntries(Object.entries(cells).map(([name, all]) => [name, all.subarray(series.from, series.to)])),
    run: decoded,
    // A budget left out steps, of which nothing is known.
    sampled: series.kind in run.strides,
    spans: run.spans[series.curve ? "curves" : "tensors"],
  }));
  return decoded;
});

// What a series' `step` counts, and the charts' axis shows.
const AXIS = runs[0].axis === "train_step" ? "train step" : "global step";
const capitalised = (text) => text[0].toUpperCase() + text.slice(1);

function layerOf({ layer, layerType }) {
  if (!layerType || layer === null) return layerType ?? "";
  return `${layer ? `layer ${layer}` : "the model"} (${layerType})`;
}

function grouped(allSeries) {
  const groups = new Map();
  for (const series of allSeries) {
    if (!groups.has(series.name)) groups.set(series.name, []);
    groups.get(series.name).push(series);
  }
  return groups;
}

// Each name's series, of every run and mode.
const tensors = grouped(runs.flatMap((run) => run.series));

// The index of the last of the sorted numbers that is not above the value.
function floorIndex(sorted, value) {
  let low = 0, high = sorted.length;
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (sorted[middle] <= value) low = middle; else high = middle;
  }
  return low;
}

// Control and direction characters are shown, and not obeyed.
const visible = (text) => text.replace(/[\p{Cc}\p{Cf}\p{Cs}]/gu, (c) => `\\u{${c.codePointAt(0).toString(16)}}`);

// Strings among the children become text, never markup.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean).map((child) => (typeof child === "string" ? visible(child) : child)));
  return made;
}

const whole = (number) => number.toLocaleString("en");
const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
const markNames = (marks) => MARK_NAMES.filter((_, bit) => marks & (1 << bit)).join(", ");

function rounded(number) {
  const size = Math.abs(number);
  const short = Number(number.toPrecision(5));
  return size && (size < 1e-3 || size >= 1e5) ? short.toExponential() : String(short);
}

// A test of a series, by its name and its layer's class.
function matcher(query) {
  const words = query.toLowerCase().split(/\s+/);
  return ({ name, layerType }) => words.every((word) => `${name} ${layerType ?? ""}`.toLowerCase().includes(word));
}
