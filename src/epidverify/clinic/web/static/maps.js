// A beam's four maps, which zoom together, and the profiles through a clicked point.
"use strict";

const viewer = document.getElementById("viewer");
const [mapsPlot, profilesPlot, source] = ["maps", "profiles", "source"].map((id) => document.getElementById(id));
const beamRows = [...document.querySelectorAll("tr[data-beam]")];
const CONFIG = { displayModeBar: false, responsive: true, doubleClick: "reset", showTips: false };
const FONT = { family: getComputedStyle(document.body).fontFamily, size: 11, color: "#1c2430" };
// Blues pass and reds fail, with a step at 1, as in the PDF.
const GAMMA_COLOURS = [[0, "#e3eef9"], [0.5, "#6baed6"], [0.5, "#ef3b2c"], [1, "#67000d"]];
const DIFFERENCE_COLOURS = [[0, "#053061"], [0.25, "#6bacd1"], [0.5, "#f7f7f7"], [0.75, "#e48066"], [1, "#67001f"]];
let selected, maps;

function planeOf(encoded, { nx, ny }) {
  const values = new Float32Array(Uint8Array.from(atob(encoded), (letter) => letter.charCodeAt(0)).buffer);
  return Array.from({ length: ny }, (_, row) => Array.from(values.subarray(row * nx, (row + 1) * nx)));
}

function decoded(stored) {
  const [predicted, measured, gamma] = [stored.predicted_gy, stored.measured_gy, stored.gamma].map((each) => planeOf(each, stored));
  const top = Math.max(...predicted.map((row) => Math.max(...row)));
  return {
    predicted, measured, gamma, top,
    difference: measured.map((row, j) => row.map((gy, i) => (100 * (gy - predicted[j][i])) / top)),
    x: Array.from({ length: stored.nx }, (_, i) => stored.x0_mm + i * stored.dx_mm),
    y: Array.from({ length: stored.ny }, (_, j) => stored.y0_mm + j * stored.dy_mm),
  };
}

// The point of high dose nearest to their middle, which may itself be shielded.
function firstPoint() {
  const high = maps.predicted.flatMap((row, j) => row.flatMap((gy, i) => (gy >= 0.7 * maps.top ? [[j, i]] : [])));
  const middle = [0, 1].map((axis) => high.reduce((sum, point) => sum + point[axis], 0) / high.length);
  const distance = (point) => Math.hypot(point[0] - middle[0], point[1] - middle[1]);
  return high.reduce((best, point) => (distance(point) < distance(best) ? point : best));
}

function drawMaps() {
  const unit = viewer.dataset.unit, dose = { colorscale: "Viridis", zmin: 0, zmax: 1.05 * maps.top };
  const panels = [
    [`Predicted (${unit})`, maps.predicted, dose],
    [`Measured (${unit})`, maps.measured, dose],
    ["Measured − predicted (% of maximum)", maps.difference, { colorscale: DIFFERENCE_COLOURS, zmin: -10, zmax: 10 }],
    [source.selectedIndex ? "<b>TRIAL gamma, not the verdict's</b>" : "Gamma (red fails)", maps.gamma, { colorscale: GAMMA_COLOURS, zmin: 0, zmax: 2 }],
  ];
  const layout = { font: FONT, margin: { l: 45, r: 5, t: 28, b: 35 }, annotations: [], plot_bgcolor: "#fff" };
  const traces = panels.map(([title, z, colours], index) => {
    const n = index ? index + 1 : "", [left, right] = [index / 4, index / 4 + 0.205];
    const axis = { showgrid: false, zeroline: false, showline: true, mirror: true, linecolor: "#d9dee5" };
    layout[`xaxis${n}`] = { ...axis, domain: [left, right], anchor: `y${n}`, title: { text: "x (mm)", standoff: 4 }, ...(index && { matches: "x" }) };
    layout[`yaxis${n}`] = { ...axis, anchor: `x${n}`, ...(index ? { matches: "y", showticklabels: false } : { scaleanchor: "x", title: { text: "y (mm)", standoff: 2 } }) };
    layout.annotations.push({ text: title, x: (left + right) / 2, y: 1, xref: "paper", yref: "paper", xanchor: "center", yanchor: "bottom", showarrow: false, font: { size: 12 } });
    return {
      type: "heatmap", x: maps.x, y: maps.y, z, ...colours, xaxis: `x${n}`, yaxis: `y${n}`,
      colorbar: { x: right, xpad: 4, ypad: 0, thickness: 8, outlinewidth: 0, tickfont: { size: 10 } },
      hovertemplate: "%{z:.3f} at %{x:.1f}, %{y:.1f} mm<extra></extra>",
    };
  });
  JSON.parse(selected.dataset.marks).forEach((place, index) => {
    if (place) layout.annotations.push({ text: `${index + 1}`, x: place[0], y: place[1], xref: "x3", yref: "y3", ax: 22, ay: -22, arrowhead: 2, bgcolor: "#fff", bordercolor: "#1c2430" });
  });
  return Plotly.newPlot(mapsPlot, traces, layout, CONFIG);
}

function drawProfiles([row, column]) {
  const [x, y] = [maps.x[column], maps.y[row]];
  const traces = [["predicted", "#9fb0c3", 4], ["measured", "#b33c00", 1.3]].flatMap(([name, color, width]) => [
    { name, x: maps.x, y: maps[name][row], mode: "lines", line: { color, width } },
    { name, x: maps.y, y: maps[name].map((each) => each[column]), mode: "lines", line: { color, width }, xaxis: "x2", showlegend: false },
  ]);
  const title = (text) => ({ title: { text, standoff: 4 }, zeroline: false });
  Plotly.newPlot(profilesPlot, traces, {
    font: FONT, margin: { l: 45, r: 5, t: 22, b: 35 }, hovermode: "x unified",
    legend: { orientation: "h", x: 0.5, xanchor: "center", y: 1, yanchor: "bottom" },
    xaxis: { ...title(`x (mm), at y = ${y.toFixed(1)} mm`), domain: [0, 0.48] },
    xaxis2: { ...title(`y (mm), at x = ${x.toFixed(1)} mm`), domain: [0.52, 1] },
    yaxis: { ...title(viewer.dataset.unit), rangemode: "tozero", hoverformat: ".3f" },
  }, CONFIG);
  const shapes = ["", 2, 3, 4].flatMap((n, index) => {
    const line = { color: index < 2 ? "#fff" : "#5a6472", width: 1, dash: "dot" };
    return [
      { type: "line", line, xref: `x${n}`, yref: `y${n} domain`, x0: x, x1: x, y0: 0, y1: 1 },
      { type: "line", line, xref: `x${n} domain`, yref: `y${n}`, x0: 0, x1: 1, y0: y, y1: y },
    ];
  });
  return Plotly.relayout(mapsPlot, { shapes });
}

async function show(row) {
  selected = row;
  const address = source.value, title = document.getElementById("beam-title");
  for (const each of beamRows) each.setAttribute("aria-selected", each === row);
  // No beam's maps stay up under another's name.
  [mapsPlot, profilesPlot].forEach((plot) => Plotly.purge(plot));
  delete viewer.dataset.shown;
  title.textContent = `${row.dataset.title}…`;
  const stored = await get(`${address}/maps/${row.dataset.beam}`).then((response) => response.json(), () => null);
  if (selected !== row || source.value !== address) return;
  title.textContent = row.dataset.title + (stored ? "" : ": its maps could not be loaded");
  if (!stored) return;
  maps = decoded(stored);
  await drawMaps();
  mapsPlot.on("plotly_click", ({ points }) => drawProfiles(points[0].pointNumber));
  await drawProfiles(firstPoint());
  viewer.dataset.shown = row.dataset.beam;
}

if (viewer) {
  for (const row of beamRows) row.addEventListener("click", () => show(row));
  source.addEventListener("change", () => show(selected));
  const rank = ({ dataset }) => (dataset.passed === "True" ? 1000 : 0) + Number(dataset.rate);
  show(beamRows.reduce((worst, row) => (rank(row) < rank(worst) ? row : worst)));
}
