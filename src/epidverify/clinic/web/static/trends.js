// A control chart for each measure of a series, and the chart of a panel's constancy.
"use strict";

const [PLAIN, TOLERANCE, ACTION] = ["#1f5fa8", "#c77c02", "#b3261e"];
const isOutside = (value, [low, high]) => (low !== null && value < low) || (high !== null && value > high);
const levels = (heights, color, dash) => heights.filter((y) => y !== null)
  .map((y) => ({ type: "line", xref: "paper", x0: 0, x1: 1, y0: y, y1: y, line: { color, dash, width: 1.2 } }));

// Each point's `customdata` begins with the page that a click on it opens.
async function chart(plot, traces, shapes, yaxis = {}) {
  await Plotly.newPlot(plot, traces, {
    height: 170, margin: { l: 55, r: 10, t: 8, b: 35 }, yaxis: { zeroline: false, ...yaxis }, xaxis: { type: "date", showgrid: false },
    font: { family: getComputedStyle(document.body).fontFamily, size: 11 }, shapes, hovermode: "closest",
  }, { displayModeBar: false, responsive: true, showTips: false });
  plot.on("plotly_click", ({ points }) => location.assign(points[0].customdata[0]));
}

drawings.trend = {
  draw(holder) {
    const trend = JSON.parse(holder.dataset.trend);
    const customdata = trend.plans.map((plan, index) => [`/plans/${plan}?version=${trend.versions[index]}`, plan, trend.beams[index]]);
    for (const { measure, values, limits } of trend.charts) {
      if (values.every((value) => value === null)) continue;
      const colour = (value) => (!limits ? PLAIN : isOutside(value, limits.action) ? ACTION : isOutside(value, limits.tolerance) ? TOLERANCE : PLAIN);
      chart(document.getElementById(`chart-${measure.key}`), [{
        x: trend.times, y: values, customdata, mode: "lines+markers",
        line: { color: "#c5d3e3", width: 1 }, marker: { color: values.map(colour), size: 6 },
        hovertemplate: `%{y:.${measure.decimals}f}, plan %{customdata[1]}, beam %{customdata[2]}, %{x|%Y-%m-%d %H:%M}<extra></extra>`,
      }], limits ? [...levels([limits.mean], "#5a6472", "dot"), ...levels(limits.tolerance, TOLERANCE, "dash"), ...levels(limits.action, ACTION, "solid")] : []);
    }
  },
};

drawings.constancy = {
  draw(plot) {
    const { x, y, qualities, files } = JSON.parse(plot.dataset.points), limit = Number(plot.dataset.limit);
    const traces = [...new Set(qualities)].map((name) => {
      const own = (values) => values.filter((_, index) => qualities[index] === name);
      return { name, x: own(x), y: own(y), customdata: own(files).map((file) => [`/files/${file}`]), mode: "lines+markers", line: { width: 1 }, hovertemplate: "%{y:+.2f} %, %{x|%Y-%m-%d}" };
    });
    chart(plot, traces, [...levels([0], "#5a6472", "dot"), ...levels([-limit, limit], ACTION, "solid")], { ticksuffix: " %", range: [-1.2, 1.2].map((side) => side * Math.max(limit, ...y.map(Math.abs))) });
  },
};
