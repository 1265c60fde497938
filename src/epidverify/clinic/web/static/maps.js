// A beam's four maps, which zoom together, the profiles through a clicked point, and the histogram of gamma.
"use strict";

const byId = (id) => document.getElementById(id);
const beamRows = () => [...document.querySelectorAll("tr[data-beam]")];
const CONFIG = { displayModeBar: false, responsive: true, doubleClick: "reset", showTips: false };
const FONT = { family: getComputedStyle(document.body).fontFamily, size: 11, color: "#1c2430" };
// Blues pass and reds fail, with a step at 1, as in the PDF.
const GAMMA_COLOURS = [[0, "#e3eef9"], [0.5, "#6baed6"], [0.5, "#ef3b2c"], [1, "#67000d"]];
const DIFFERENCE_COLOURS = [[0, "#053061"], [0.25, "#6bacd1"], [0.5, "#f7f7f7"], [0.75, "#e48066"], [1, "#67001f"]];
const UNMEASURED = "#9aa3ae", MARK_PX = 30, ALL_FOUR = -1;
// What is shown: the beam's number, its maps, which of them is enlarged, and the point of the profiles.
let beam, maps, enlarged = ALL_FOUR, point;

function planeOf(encoded, { nx, ny }) {
  const values = new Float32Array(Uint8Array.from(atob(encoded), (letter) => letter.charCodeAt(0)).buffer);
  return Array.from({ length: ny }, (_, row) => Array.from(values.subarray(row * nx, (row + 1) * nx)));
}

function decoded(stored) {
  const [predicted, measured, gamma] = [stored.predicted_gy, stored.measured_gy, stored.gamma].map((each) => planeOf(each, stored));
  const top = Math.max(...predicted.map((row) => Math.max(...row)));
  return {
    predicted, measured, gamma, top,
    unmeasured: measured.map((row) => row.map((gy) => (Number.isNaN(gy) ? 1 : null))),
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

// Each label takes the first place around its point that no other label or point has, so that none is hidden.
function labelOffsets(places, pxPerMm) {
  const taken = places.filter(Boolean).map(([x, y]) => [x * pxPerMm, -y * pxPerMm]);
  return places.map((place) => {
    for (let step = 0; place; step++) {
      const radius = MARK_PX * (1 + Math.floor(step / 8)), angle = (step - 1) * Math.PI / 4;
      const offset = [radius * Math.cos(angle), radius * Math.sin(angle)];
      const at = [place[0] * pxPerMm + offset[0], -place[1] * pxPerMm + offset[1]];
      if (taken.every(([x, y]) => Math.hypot(x - at[0], y - at[1]) > 0.7 * MARK_PX)) return taken.push(at), offset;
    }
  });
}

async function drawMaps() {
  const { unit, basis } = byId("viewer").dataset, plot = byId("maps"), dose = { colorscale: "Viridis", zmin: 0, zmax: 1.05 * maps.top };
  const panels = [
    [`${basis} (${unit})`, maps.predicted, dose],
    [`Measured (${unit})`, maps.measured, dose],
    ["Difference (% of maximum)", maps.difference, { colorscale: DIFFERENCE_COLOURS, zmin: -10, zmax: 10 }],
    [byId("source").selectedIndex ? "<b>TRIAL gamma, not the verdict's</b>" : "Gamma (red fails)", maps.gamma, { colorscale: GAMMA_COLOURS, zmin: 0, zmax: 2 }],
  ].filter((_, index) => [index, ALL_FOUR].includes(enlarged));
  plot.classList.toggle("large", enlarged !== ALL_FOUR);
  for (const button of byId("enlarge").children) button.setAttribute("aria-pressed", Number(button.dataset.map) === enlarged);
  const layout = { font: FONT, margin: { l: 45, r: 5, t: 28, b: 35 }, annotations: [], plot_bgcolor: "#fff" };
  const share = 1 / panels.length - 0.045, hasGaps = maps.unmeasured.some((row) => row.includes(1));
  const pxPerMm = Math.min(share * plot.clientWidth / (maps.x.at(-1) - maps.x[0]), (plot.clientHeight - 63) / (maps.y.at(-1) - maps.y[0]));
  const traces = panels.flatMap(([title, z, colours], index) => {
    const n = index ? index + 1 : "", [left, right] = [index / 4, index / 4 + share];
    const axis = { showgrid: false, zeroline: false, showline: true, mirror: true, linecolor: "#d9dee5" };
    layout[`xaxis${n}`] = { ...axis, domain: [left, right], anchor: `y${n}`, title: { text: "x (mm)", standoff: 4 }, ...(index && { matches: "x" }) };
    layout[`yaxis${n}`] = { ...axis, anchor: `x${n}`, ...(index ? { matches: "y", showticklabels: false } : { scaleanchor: "x", title: { text: "y (mm)", standoff: 2 } }) };
    layout.annotations.push({ text: title, x: (left + right) / 2, y: 1, xref: "paper", yref: "paper", xanchor: "center", yanchor: "bottom", showarrow: false, font: { size: 12 } });
    if (z === maps.difference || enlarged !== ALL_FOUR) {
      const places = JSON.parse(beamRows().find((row) => row.dataset.beam === beam).dataset.marks);
      labelOffsets(places, pxPerMm).forEach((offset, mark) => offset && layout.annotations.push({
        text: `${mark + 1}`, x: places[mark][0], y: places[mark][1], xref: `x${n}`, yref: `y${n}`, ax: offset[0], ay: offset[1], arrowhead: 2, bgcolor: "#fff", bordercolor: "#1c2430",
      }));
    }
    const heatmap = { type: "heatmap", x: maps.x, y: maps.y, xaxis: `x${n}`, yaxis: `y${n}` };
    const gaps = { ...heatmap, name: "unmeasured", z: maps.unmeasured, colorscale: [[0, UNMEASURED], [1, UNMEASURED]], showscale: false, hoverinfo: "skip" };
    return [...(hasGaps && z !== maps.predicted ? [gaps] : []), {
      ...heatmap, z, ...colours, hovertemplate: "%{z:.3f} at %{x:.1f}, %{y:.1f} mm<extra></extra>",
      colorbar: { x: right, xpad: 4, ypad: 0, thickness: 8, outlinewidth: 0, tickfont: { size: 10 } },
    }];
  });
  Plotly.purge(plot);
  await Plotly.newPlot(plot, traces, layout, CONFIG);
  plot.on("plotly_click", ({ points }) => drawProfiles(points[0].pointNumber));
  await drawProfiles(point);
}

function drawProfiles([row, column]) {
  point = [row, column];
  const [x, y] = [maps.x[column], maps.y[row]], { unit, basis } = byId("viewer").dataset;
  const traces = [[basis.toLowerCase(), maps.predicted, "#9fb0c3", 4], ["measured", maps.measured, "#b33c00", 1.3]].flatMap(([name, gy, color, width]) => [
    { name, x: maps.x, y: gy[row], mode: "lines", line: { color, width } },
    { name, x: maps.y, y: gy.map((each) => each[column]), mode: "lines", line: { color, width }, xaxis: "x2", showlegend: false },
  ]);
  const title = (text) => ({ title: { text, standoff: 4 }, zeroline: false });
  Plotly.newPlot(byId("profiles"), traces, {
    font: FONT, margin: { l: 45, r: 5, t: 22, b: 35 }, hovermode: "x unified",
    legend: { orientation: "h", x: 0.5, xanchor: "center", y: 1, yanchor: "bottom" },
    xaxis: { ...title(`x (mm), at y = ${y.toFixed(1)} mm`), domain: [0, 0.48] },
    xaxis2: { ...title(`y (mm), at x = ${x.toFixed(1)} mm`), domain: [0.52, 1] },
    yaxis: { ...title(unit), rangemode: "tozero", hoverformat: ".3f" },
  }, CONFIG);
  const shapes = (enlarged === ALL_FOUR ? ["", 2, 3, 4] : [""]).flatMap((n, index) => {
    const line = { color: Math.max(index, enlarged) < 2 ? "#fff" : "#5a6472", width: 1, dash: "dot" };
    return [
      { type: "line", line, xref: `x${n}`, yref: `y${n} domain`, x0: x, x1: x, y0: 0, y1: 1 },
      { type: "line", line, xref: `x${n} domain`, yref: `y${n}`, x0: 0, x1: 1, y0: y, y1: y },
    ];
  });
  return Plotly.relayout(byId("maps"), { shapes });
}

// Bins of 0.1, closed above so that a gamma of 1 passes. The last holds all above 2.
function drawHistogram() {
  const scored = maps.gamma.flat().filter((gamma) => !Number.isNaN(gamma)), counts = Array(21).fill(0);
  for (const gamma of scored) counts[Math.min(20, Math.max(0, Math.ceil(10 * gamma) - 1))]++;
  return Plotly.newPlot(byId("histogram"), [{
    type: "bar", x: counts.map((_, bin) => (bin + 0.5) / 10), y: counts.map((count) => (100 * count) / scored.length),
    marker: { color: counts.map((_, bin) => (bin < 10 ? "#6baed6" : "#ef3b2c")) }, hovertemplate: "%{y:.2f} % of points<extra></extra>",
  }], {
    font: FONT, margin: { l: 45, r: 5, t: 22, b: 35 }, bargap: 0.05,
    xaxis: { title: { text: "Gamma", standoff: 4 }, fixedrange: true, tickvals: [0, 0.5, 1, 1.5, 2], ticktext: ["0", "0.5", "1", "1.5", "2+"] },
    yaxis: { title: { text: "% of points", standoff: 4 }, fixedrange: true },
  }, CONFIG);
}

function markRow() {
  for (const row of beamRows()) row.setAttribute("aria-selected", row.dataset.beam === beam);
}

async function show(number) {
  const viewer = byId("viewer"), address = byId("source").value, title = byId("beam-title");
  const name = beamRows().find((row) => row.dataset.beam === number).dataset.title;
  beam = number;
  markRow();
  // No beam's maps stay up under another's name.
  ["maps", "profiles", "histogram"].forEach((id) => Plotly.purge(byId(id)));
  delete viewer.dataset.shown;
  title.textContent = `${name}…`;
  const stored = await fetch(`${address}/maps/${number}`).then((response) => (response.ok ? response.json() : null), () => null);
  if (beam !== number || !viewer.isConnected || byId("source").value !== address) return;
  title.textContent = name + (stored ? "" : ": its maps could not be loaded");
  if (!stored) return;
  maps = decoded(stored);
  point = firstPoint();
  await Promise.all([drawMaps(), drawHistogram()]);
  viewer.dataset.shown = number;
}

drawings.maps = {
  draw(viewer) {
    if (viewer.dataset.started) return markRow();
    viewer.dataset.started = "yes";
    const rank = ({ dataset }) => (dataset.passed === "True" ? 1000 : 0) + Number(dataset.rate);
    show(beamRows().reduce((worst, row) => (rank(row) < rank(worst) ? row : worst)).dataset.beam);
  },
  // The maps of the same version stay as the reader has zoomed them, and gain any new trial.
  carryOver(old, fresh) {
    if (!old || old.dataset.of !== fresh?.dataset.of) return;
    const [before, now] = [old, fresh].map((viewer) => viewer.querySelector("#source"));
    now.value = before.value;
    before.replaceWith(now);
    fresh.replaceWith(old);
  },
};

document.addEventListener("change", ({ target }) => target.id === "source" && show(beam));
document.addEventListener("click", ({ target }) => {
  if (!byId("viewer")?.dataset.started) return;
  if (target.closest("tr[data-beam]")) show(target.closest("tr").dataset.beam);
  if (target.dataset.map && byId("viewer").dataset.shown) {
    enlarged = Number(target.dataset.map);
    drawMaps();
  }
});
