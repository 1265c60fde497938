// A control chart for each measure of a series.
"use strict";

const trend = JSON.parse(document.getElementById("trend").textContent);
const [PLAIN, TOLERANCE, ACTION] = ["#1f5fa8", "#c77c02", "#b3261e"];
const isOutside = (value, [low, high]) => (low !== null && value < low) || (high !== null && value > high);

for (const { measure, values, limits } of trend.charts) {
  if (values.every((value) => value === null)) continue;
  const plot = document.getElementById(`chart-${measure.key}`);
  const colour = (value) => (!limits ? PLAIN : isOutside(value, limits.action) ? ACTION : isOutside(value, limits.tolerance) ? TOLERANCE : PLAIN);
  const levels = (heights, color, dash) => heights.filter((y) => y !== null)
    .map((y) => ({ type: "line", xref: "paper", x0: 0, x1: 1, y0: y, y1: y, line: { color, dash, width: 1.2 } }));
  Plotly.newPlot(plot, [{
    x: trend.times, y: values, customdata: trend.plans, mode: "lines+markers",
    line: { color: "#c5d3e3", width: 1 }, marker: { color: values.map(colour), size: 6 },
    hovertemplate: `%{y:.${measure.decimals}f}, plan %{customdata}, %{x|%Y-%m-%d}<extra></extra>`,
  }], {
    height: 170, margin: { l: 50, r: 10, t: 8, b: 35 }, yaxis: { zeroline: false }, xaxis: { showgrid: false },
    font: { family: getComputedStyle(document.body).fontFamily, size: 11 },
    shapes: limits ? [...levels([limits.mean], "#5a6472", "dot"), ...levels(limits.tolerance, TOLERANCE, "dash"), ...levels(limits.action, ACTION, "solid")] : [],
  }, { displayModeBar: false, responsive: true, showTips: false });
  plot.on("plotly_click", ({ points }) => location.assign(`/plans/${points[0].customdata}`));
}
