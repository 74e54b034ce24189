// Charts of a logged number against the step.
const FIELDS = ["first", "last", "mean", "low", "high", "rows", "runs", "broken"];
const unpacked = new WeakMap();

function unpackArray(index) {
  const text = DATA.arrays[index];
  const raw = atob(text.slice(1));
  const bytes = new Uint8Array(raw.length);
  for (let n = 0; n < raw.length; n++) bytes[n] = raw.charCodeAt(n);
  const typed = new (text[0] === "4" ? Float32Array : Float64Array)(bytes.buffer);
  const values = [];
  for (let n = 0; n < typed.length; n++) values.push(typed[n]);  // Several times as fast as Array.from.
  return values;
}

function unpack(packed) {
  if (!unpacked.has(packed)) {
    const [length, ...arrays] = packed;
    const curve = {};
    for (const [n, name] of FIELDS.entries()) {
      const values = unpackArray(arrays[n]);
      curve[name] = values.length === 1 && name !== "broken" ? Array(length).fill(values[0]) : values;
    }
    curve.x = curve.first.map((first, n) => (first + curve.last[n]) / 2);
    curve.thinned = curve.rows.some((rows) => rows > 1);
    unpacked.set(packed, curve);
  }
  return unpacked.get(packed);
}

// A moving average that is divided by its own weight, so that it does not start from zero.
function smoothed(values, keep) {
  let [sum, weight] = [0, 0];
  return values.map((value) => {
    if (Number.isNaN(value)) return value;
    [sum, weight] = [sum * keep + value, weight * keep + 1];
    return sum / weight;
  });
}

function band(curve, colour) {
  const [x, y] = [[], []];
  for (let start = 0, end = 0; start < curve.x.length; start = ++end) {
    while (end < curve.x.length && !Number.isNaN(curve.low[end])) end++;
    const steps = curve.x.slice(start, end);
    if (!steps.length) continue;
    x.push(...steps, ...steps.reverse(), NaN);
    y.push(...curve.low.slice(start, end), ...curve.high.slice(start, end).reverse(), NaN);
  }
  // A spike is too narrow to show as a fill, so the band has an edge.
  return { x, y, mode: "lines", fill: "toself", fillcolor: `${colour}22`, line: { color: `${colour}55`, width: 0.5 } };
}

// Rows of one step lie spread across it. A logged axis may have fractions of its own.
const placeOn = (chart, x) => (chart.bySteps ? Math.floor(x) : Number(x.toPrecision(12)));

function describePoint({ curve, label, colour, size, shown }, n, chart, smoothing) {
  const [unit, first, last] = [chart.unit, placeOn(chart, curve.first[n]), placeOn(chart, curve.last[n])];
  const number = curve.thinned ? rounded : exact;
  const runs = size > 1 && (curve.runs[n] < size ? `${curve.runs[n]} of ${size} runs` : `${size} runs`);
  const over = [curve.rows[n] > 1 && `${curve.rows[n]} rows`, runs].filter(Boolean).join(" and ");
  const ranged = curve.low[n] < curve.high[n];
  return [
    [swatch(colour), label],
    [first === last ? `${unit} ${first}: ` : `${unit} ${first} to ${last}: `, make("b", {}, number(curve.mean[n]))],
    over && `mean of ${over}`,
    ranged && `from ${rounded(curve.low[n])} to ${rounded(curve.high[n])}`,
    smoothing && `smoothed: ${rounded(shown[n])}`,
  ];
}

function chosenLines(chart, choice) {
  return chart.lines.flatMap(([index, place]) => {
    if (!choice.shows(index)) return [];
    const { mean, members } = DATA.curves[place];
    const { label, dashed, runs } = choice.series[index];
    const look = { colour: choice.colour(index), dashed };
    if (choice.variant === MEAN) return [{ ...look, curve: unpack(mean), label, size: runs.length }];
    const own = choice.members(index).filter((member) => members[member]);
    return own.map((member) => ({ ...look, curve: unpack(members[member]), label: choice.runLabel(index, member), size: 1 }));
  });
}

// Numbers that were logged `once`, as a test score is, stand side by side.
function curveTraces(chart, choice, once) {
  const [bands, lines, crosses] = [[], [], []];
  // The better it ranks, the nearer the front it is.
  for (const [place, line] of [...chosenLines(chart, choice).entries()].reverse()) {
    const { curve, colour, label } = line;
    const y = (line.shown = choice.smoothing ? smoothed(curve.mean, choice.smoothing) : curve.mean);
    if (choice.bands && colour !== GREY && curve.low.some((low, n) => low < curve.high[n])) {
      const bar = { x: [place, place], y: [...curve.low, ...curve.high], mode: "lines", line: { color: `${colour}77` } };
      bands.push(once ? bar : band(curve, colour));
    }
    const alone = y.map((value, n) => !Number.isNaN(value) && !Number.isFinite(y[n - 1]) && !Number.isFinite(y[n + 1]));
    lines.push({
      x: once ? [place] : curve.x,
      y,
      name: forPlotly(label),
      mode: alone.includes(true) ? "lines+markers" : "lines",
      marker: { color: colour, opacity: 1, size: alone.map((each) => (each ? 7 : 0)), line: { width: 0 } },
      opacity: colour === GREY ? 0.45 : 1,
      line: { color: colour, width: colour === GREY ? 1 : 1.7, dash: line.dashed ? "5px,3px" : "solid" },
      describe: (n) => describePoint(line, n, chart, choice.smoothing),
    });
    if (curve.broken.length) {
      crosses.push({
        x: once ? [place] : curve.broken,
        y: curve.broken.map(() => 0.97),
        yaxis: "y2",
        mode: "markers",
        marker: { symbol: "x", size: 10, color: colour },
        describe: (n) => [[swatch(colour), label], `${chart.unit} ${placeOn(chart, curve.broken[n])}: NaN or infinite`],
      });
    }
  }
  return [...bands, ...crosses, ...lines];
}

function curveChart(chart, choice) {
  const means = chart.lines.map(([, place]) => unpack(DATA.curves[place].mean));
  const logY = spansDecades(means.map((curve) => curve.mean), 100) && extent(means.map((curve) => curve.low))[0] > 0;
  const once = means.every((curve) => curve.x.length === 1);
  const content = () => {
    const beside = { showticklabels: false, showgrid: false, autorangeoptions: { include: [-0.5, chosenLines(chart, choice).length - 0.5] } };
    return { traces: curveTraces(chart, choice, once), xaxis: once ? beside : { exponentformat: "SI", minexponent: 3 } };
  };
  const label = once ? "logged once; in the order of the legend" : chart.unit;
  return new Plot(chart.title, label, choice, content, { logX: once ? undefined : false, logY }).element;
}
