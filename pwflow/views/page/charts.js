// The timeline and the cores in use. Both are binned to the screen, anew at each zoom, so a run's size hardly matters.

const COLOURS = ["#3b82c4", "#f2a33c", "#4fa874", "#9673c2", "#49b8c8", "#c9b837", "#a47454", "#e592c4", "#2c4f86", "#a3cf7a"];
const [OTHERS, FAILED, SOME_FAILED, INK] = ["#a8b1bd", "#d61f1f", "#f08a80", "#1e293b"];
const BINS = 1000;
const MOST_ROWS = 360;
const MARGIN = { l: 96, r: 8, t: 6, b: 0 };

// Plotly reads a few HTML tags in its labels.
const inert = (text) => text.replace(/[&<>]/g, (sign) => ({ "&": "&amp;", "<": "&lt;", ">": "&gt;" })[sign]);
const swatch = (colour) => element("span", { className: "swatch", style: `background: ${colour}` });

function unitFor(seconds) {
  return seconds > 3 * 3600 ? [3600, "h"] : seconds > 300 ? [60, "m"] : [1, "s"];
}

// A row for each task that a host ran at once, and a gap between hosts. With too many, neighbours share a row.
function layOutRows(run) {
  const lanes = run.hosts.map(() => 1);
  run.host.forEach((_, i) => lanesOf(run, i).forEach(([host, lane]) => { lanes[host] = Math.max(lanes[host], lane + 1); }));
  const gap = run.hosts.length > 40 ? 0 : 1;
  let count = -gap;
  const first = lanes.map((size) => (count += size + gap) - size);
  const scale = Math.min(1, MOST_ROWS / count);
  return {
    count: Math.ceil(count * scale),
    of: (i) => lanesOf(run, i).map(([host, lane]) => Math.floor((first[host] + lane) * scale)),
    middles: first.map((row, host) => (row + lanes[host] / 2) * scale - 0.5),
  };
}

// The attempt that each cell shows. Failures are painted last, so that none is hidden.
function paintCells(run, rows, from, to) {
  const cells = Array.from({ length: rows.count }, () => new Int32Array(BINS).fill(-1));
  for (const failures of [false, true]) {
    run.start.forEach((start, i) => {
      if (start > to || start + run.took[i] < from || hasFailed(run, i) !== failures) return;
      const [left, right] = [start, start + run.took[i]].map((time) => Math.floor((time - from) / (to - from) * BINS));
      for (const row of rows.of(i)) cells[row].fill(i, Math.max(0, left), right - left > 12 ? right - 1 : Math.max(right, left + 1));
    });
  }
  return cells;
}

// For each colour, and then for the CPU time really used, the mean number of cores in each bin.
function binCores(run, colourOf, from, to, bins) {
  const sums = Array.from({ length: COLOURS.length + 2 }, () => new Float64Array(bins));
  run.start.forEach((start, i) => {
    const [left, right] = [start, start + run.took[i]].map((time) => (time - from) / (to - from) * bins);
    for (let bin = Math.max(0, Math.floor(left)); bin < Math.min(bins, right); bin++) {
      const share = Math.min(right, bin + 1) - Math.max(left, bin);
      sums[colourOf[run.rule[i]]][bin] += share * run.all_cores[i];
      sums.at(-1)[bin] += share * (run.cpu[i] ?? 0) / (run.took[i] || 1);
    }
  });
  return sums;
}

function describe(run, i) {
  const memory = run.peak_mem[i] === null ? "" : `, memory ${showSize(run.peak_mem[i])}`;
  const usage = run.cpu[i] === null ? "" : `\nCPU ${showSeconds(run.cpu[i])}${memory}`;
  return `${nameOf(run, i)}\n${outcomeOf(run, i)} after ${showSeconds(run.took[i])} on ${whereOf(run, i)}${usage}`;
}

function fillLegend(legend, run, colourOf) {
  const entries = run.rules.map((label, rule) => [COLOURS[colourOf[rule]], label]).filter(([colour]) => colour);
  if (entries.length < run.rules.length) entries.push([OTHERS, "other rules"]);
  if (run.rule.some((_, i) => hasFailed(run, i))) entries.push([FAILED, "failed"]);
  legend.append(...entries.map(([colour, label]) => element("span", {}, swatch(colour), label)));
  if (run.path.length) legend.append(element("span", {}, "\u25ad critical path"));
  if (run.down.length) legend.append(element("span", {}, "\u2715 host lost or retired"));
}

function laneTraces(run, rows, cells, colourOf, x, unit) {
  const palette = [...COLOURS, OTHERS, FAILED, SOME_FAILED];
  // A failure that fills only a little of its cell is paler, or a few would look like all.
  const red = (i) => palette.indexOf(run.took[i] < (x[1] - x[0]) * unit / 4 ? SOME_FAILED : FAILED);
  const colour = (i) => i < 0 ? null : hasFailed(run, i) ? red(i) : colourOf[run.rule[i]];
  const path = sortedBy(run.path, (i) => run.took[i], -1).slice(0, 300).flatMap((i) => rows.of(i).map((row) => [i, row]));
  const half = Math.min(2, Math.max(0.45, rows.count / 60));
  return [{
    type: "heatmap", x, z: cells.map((row) => Array.from(row, colour)), zmin: -0.5, zmax: palette.length - 0.5,
    colorscale: palette.flatMap((each, n) => [[n / palette.length, each], [(n + 1) / palette.length, each]]),
    showscale: false, hoverinfo: "none", hoverongaps: false, ygap: rows.count > 80 ? 0 : 1,
  }, {
    x: path.flatMap(([i]) => [...[0, 1, 1, 0, 0].map((end) => (run.start[i] + end * run.took[i]) / unit), null]),
    y: path.flatMap(([, row]) => [...[-1, -1, 1, 1, -1].map((side) => row + side * half), null]),
    mode: "lines", line: { color: INK, width: 1.3 }, hoverinfo: "skip",
  }, {
    x: run.down.map(([time]) => time / unit), y: run.down.map(([, host]) => rows.middles[host]),
    mode: "markers", marker: { symbol: "x", size: 10, color: INK }, hoverinfo: "skip",
  }];
}

function coreTraces(run, sums, x, unit) {
  const shared = { x, mode: "lines", hoverinfo: "skip", showlegend: false };
  const held = [...COLOURS, OTHERS].map((colour, n) => ({ ...shared, y: sums[n], stackgroup: "held", fillcolor: colour, line: { width: 0 } }));
  const steps = [[0, 0], ...run.capacity, [run.seconds, run.capacity.at(-1)?.[1] ?? 0]];
  const top = Math.max(1, steps.reduce((most, [, cores]) => Math.max(most, cores), 0));
  const waits = [[run.queued, "jobs queued", "#b45309", 1.16], [run.copying, "files being copied", "#7c3aed", 1.08]]
    .filter(([spans]) => spans.length)
    .map(([spans, name, color, height]) => ({
      ...shared, name, showlegend: true, line: { color, width: 4 },
      x: spans.flatMap(([start, end]) => [start / unit, end / unit, null]), y: spans.flatMap(() => [top * height, top * height, null]),
    }));
  return [
    ...held.filter((trace) => trace.y.some(Boolean)),
    ...waits,
    {
      ...shared, x: steps.map(([time]) => time / unit), y: steps.map(([, cores]) => cores), name: "cores up", showlegend: true,
      line: { shape: "hv", color: "#64748b", width: 1, dash: "dash" },
    },
    { ...shared, y: sums.at(-1), name: "CPU really used", showlegend: true, visible: sums.at(-1).some(Boolean), line: { color: INK, width: 1.2 } },
  ];
}

async function drawCharts(box, run, labels, seconds) {
  const [legend, lanes, cores] = box.children;
  const [unit, suffix] = unitFor(seconds);
  const rows = layOutRows(run);
  const colourOf = run.rules.map((label) => Math.min(COLOURS.length, labels.indexOf(label)));
  const every = Math.ceil(run.hosts.length / 24);
  const ticks = run.hosts.map((name, host) => [rows.middles[host], inert(name.length > 14 ? "\u2026" + name.slice(-13) : name)])
    .filter((_, host) => host % every === 0);
  const tip = document.getElementById("tip");
  let cells;

  function draw(from, to) {
    const centres = (bins) => Array.from({ length: bins }, (_, bin) => (from + (bin + 0.5) * (to - from) / bins) / unit);
    const layout = (xaxis) => ({
      font: { family: "system-ui, sans-serif", size: 11, color: "#475569" },
      xaxis: { range: [from / unit, to / unit], ticksuffix: suffix, gridcolor: "#eef2f6", showgrid: true, zeroline: false, ...xaxis },
    });
    const options = { displayModeBar: false, responsive: true, doubleClick: "autosize", showTips: false };
    cells = paintCells(run, rows, from, to);
    return Promise.all([
      Plotly.react(lanes, laneTraces(run, rows, cells, colourOf, centres(BINS), unit), {
        ...layout({ showticklabels: false, ticks: "" }), margin: MARGIN, showlegend: false,
        height: Math.max(Math.min(rows.count * 18, 240), Math.min(rows.count * 4, 2 * MOST_ROWS), ticks.length * 14, 40) + MARGIN.t,
        yaxis: {
          range: [rows.count - 0.4, -0.6], fixedrange: true, showgrid: false, zeroline: false, ticks: "", ticksuffix: " ",
          tickvals: ticks.map(([row]) => row), ticktext: ticks.map(([, name]) => name + " "),
        },
      }, options),
      Plotly.react(cores, coreTraces(run, binCores(run, colourOf, from, to, 400), centres(400), unit), {
        ...layout({}), margin: { ...MARGIN, t: 26, b: 22 }, height: 180,
        legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom", traceorder: "normal" },
        yaxis: { title: { text: "cores in use" }, rangemode: "tozero", fixedrange: true, gridcolor: "#eef2f6", zeroline: false },
      }, options),
    ]);
  }

  fillLegend(legend, run, colourOf);
  await draw(0, seconds);
  for (const chart of [lanes, cores]) {
    chart.on("plotly_relayout", (change) => {
      if (change["xaxis.autorange"]) draw(0, seconds);
      else if ("xaxis.range[0]" in change) draw(change["xaxis.range[0]"] * unit, change["xaxis.range[1]"] * unit);
    });
  }
  lanes.on("plotly_unhover", () => { tip.hidden = true; });
  lanes.on("plotly_hover", ({ points: [{ pointNumber: [row, bin] }], event }) => {
    tip.hidden = cells[row][bin] < 0;
    if (tip.hidden) return;
    tip.textContent = describe(run, cells[row][bin]);
    tip.style.cssText = `left: ${Math.min(event.clientX + 12, innerWidth - 320)}px; top: ${event.clientY + 14}px`;
  });
}

