// Charts of the score against a swept key: a dot for each run, and a bar at each group's mean.
function parameterTraces(chart, choice) {
  const dots = [];
  const means = [];
  const shown = chart.points.filter(({ series }) => choice.shows(series));
  const sizes = chart.settings.map(() => 0);
  const turns = shown.map(({ setting }) => sizes[setting]++);
  for (const [n, { series: index, setting, values, mean }] of shown.entries()) {
    // Groups that share a named setting stand side by side.
    const aside = (turns[n] - (sizes[setting] - 1) / 2) * Math.min(0.2, 0.7 / sizes[setting]);
    const [common, keys] = [{ x: chart.numbers?.[setting] ?? setting + aside, colour: choice.colour(index) }, choice.keys(index)];
    for (const place of choice.members(index).filter((place) => values[place] !== null)) {
      dots.push({ ...common, y: Number(values[place]), label: choice.runLabel(index, place), key: keys[place] });
    }
    if (mean !== null && values.length > 1 && !choice.isOneSeed) {
      means.push({ ...common, y: Number(mean), label: choice.series[index].label, of: values.length, key: keys[0] });
    }
  }
  const trace = (points, marker, rest = {}) => {
    points = points.toReversed();  // The best is drawn last.
    const colours = points.map((point) => point.colour);
    const describe = (n) => {
      const { colour, label, y, of } = points[n];
      return [[swatch(colour), label], make("b", {}, exact(y)), of && `mean of ${of} runs`];
    };
    const y = points.map((point) => (rest.yaxis ? 0.97 : point.y));
    const line = { color: colours, width: marker.symbol === "line-ew" ? 2 : 0 };
    const keys = { key: marker.symbol ?? "dot", pointKeys: points.map((point) => point.key) };
    const x = points.map((point) => point.x);
    return points.length && { x, y, mode: "markers", marker: { color: colours, line, ...marker }, describe, ...keys, ...rest };
  };
  const sound = (point) => Math.abs(point.y) < 1e100;
  return [
    trace(dots.filter((point) => !sound(point)), { symbol: "x", size: 10 }, { yaxis: "y2" }),
    trace(means.filter(sound), { symbol: "line-ew", size: 18 }),
    trace(dots.filter(sound), { size: 8, opacity: 0.75 }),
  ].filter(Boolean);
}

function parameterContent(chart, choice) {
  const stride = Math.ceil(chart.settings.length / 10);
  const ticks = [...chart.settings.keys()].filter((n) => n % stride === 0);
  const room = Math.max(8, Math.floor(50 / ticks.length));
  const short = (text) => forPlotly(text.length > room ? `…${text.slice(1 - room)}` : text);
  const labelled = { tickvals: ticks.map((n) => chart.numbers?.[n] ?? n), ticktext: ticks.map((n) => short(chart.settings[n])) };
  const padded = { autorangeoptions: { include: [-0.5, chart.settings.length - 0.5] } };
  const xaxis = chart.numbers ? (chart.numbers.length <= 7 ? labelled : {}) : { ...labelled, ...padded };
  const scores = chart.points.map(({ values }) => values.filter(Number.isFinite));
  const logX = chart.numbers?.[0] > 0 ? spansDecades([chart.numbers], 8) : undefined;
  return { traces: parameterTraces(chart, choice), xaxis, label: chart.key, logX, logY: spansDecades(scores, 100) };
}

function parameterChart(chart, choice) {
  const plot = new Plot(chart.title, () => parameterContent(chart, choice));
  return { element: plot.element, update: (now) => ((chart = now), plot.refresh()), close: () => plot.close() };
}
