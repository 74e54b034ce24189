// Charts of a logged number against the step.
const FIELDS = ["first", "last", "mean", "low", "high", "rows", "runs", "broken"];
const TOO_LONG = 2;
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
  const places = new Map(chart.lines);
  return choice.order.filter((index) => places.has(index) && choice.shows(index)).flatMap((index) => {
    const { mean, members } = DATA.curves[places.get(index)];
    const { label, status, runs } = choice.series[index];
    const [look, keys] = [{ colour: choice.colour(index), status }, choice.keys(index)];
    if (choice.variant === MEAN) return [{ ...look, curve: unpack(mean), label, size: runs.length, key: keys[0] }];
    const own = choice.members(index).filter((member) => members[member]);
    return own.map((member) => ({ ...look, curve: unpack(members[member]), label: choice.runLabel(index, member), size: 1, key: keys[member] }));
  });
}

// A run that was given up must not squeeze the finished ones into a corner. Gives the note that says so.
function cutStragglers(lines, chart, choice) {
  const isGivenUp = ({ status }) => ["stopped", "failed", "died"].includes(status);
  const end = ({ curve }) => curve.last.at(-1);
  if (choice.picked.size || !lines.some((line) => line.status === "finished" && line.curve.x.length > 1)) return "";
  const reach = Math.max(...lines.filter((line) => !isGivenUp(line)).map(end));
  const long = lines.filter((line) => isGivenUp(line) && reach > 0 && end(line) > TOO_LONG * reach);
  if (!long.length) return "";
  const furthest = placeOn(chart, Math.max(...long.map(end)));
  for (const line of long) {
    const kept = line.curve.x.findLastIndex((x) => x <= reach) + 1;
    const cut = (name) => (name === "broken" ? line.curve.broken.filter((x) => x <= reach) : line.curve[name].slice(0, kept));
    line.curve = { ...line.curve, ...Object.fromEntries([...FIELDS, "x"].map((name) => [name, cut(name)])) };
  }
  const [goes, it] = long.length > 1 ? ["go", "one"] : ["goes", "it"];
  return `${counted(long.length, "unfinished run")} ${goes} on to ${chart.unit} ${furthest}. Pick ${it} in the legend to see the rest.`;
}

// Numbers that were logged `once`, as a test score is, stand side by side.
function curveTraces(chosen, chart, choice, once) {
  const [bands, lines, crosses] = [[], [], []];
  // The better it ranks, the nearer the front it is.
  for (const [place, line] of [...chosen.entries()].reverse()) {
    const { curve, colour, label, key } = line;
    if (!curve.x.length) continue;
    const y = (line.shown = choice.smoothing ? smoothed(curve.mean, choice.smoothing) : curve.mean);
    if (choice.bands && colour !== GREY && curve.low.some((low, n) => low < curve.high[n])) {
      const bar = { x: [place, place], y: [...curve.low, ...curve.high], mode: "lines", line: { color: `${colour}77` } };
      bands.push(once ? bar : band(curve, colour));
    }
    const alone = y.map((value, n) => !Number.isNaN(value) && !Number.isFinite(y[n - 1]) && !Number.isFinite(y[n + 1]));
    lines.push({
      x: once ? [place] : curve.x,
      y,
      key,
      name: forPlotly(label),
      mode: alone.includes(true) ? "lines+markers" : "lines",
      marker: { color: colour, opacity: 1, size: alone.map((each) => (each ? 7 : 0)), line: { width: 0 } },
      opacity: colour === GREY ? 0.45 : 1,
      line: { color: colour, width: colour === GREY ? 1 : 1.7, dash: line.status === "finished" ? "solid" : "5px,3px" },
      describe: (n) => describePoint(line, n, chart, choice.smoothing),
    });
    if (curve.broken.length) {
      crosses.push({
        x: once ? [place] : curve.broken,
        y: curve.broken.map(() => 0.97),
        key: `× ${key}`,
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
  const plot = new Plot(chart.title, () => {
    const means = chart.lines.map(([, place]) => unpack(DATA.curves[place].mean));
    const logY = spansDecades(means.map((curve) => curve.mean), 100) && extent(means.map((curve) => curve.low))[0] > 0;
    const isLive = chart.lines.some(([index]) => choice.series[index].status === "running");
    const once = !isLive && means.every((curve) => curve.x.length === 1);
    const lines = chosenLines(chart, choice);
    const note = cutStragglers(lines, chart, choice);
    const traces = curveTraces(lines, chart, choice, once);
    if (!once) return { traces, note, label: chart.unit, logX: false, logY, xaxis: { exponentformat: "SI", minexponent: 3 } };
    const xaxis = { showticklabels: false, showgrid: false, autorangeoptions: { include: [-0.5, lines.length - 0.5] } };
    return { traces, label: "logged once; in the order of the legend", logY, xaxis };
  });
  return { element: plot.element, update: (now) => ((chart = now), plot.refresh()), close: () => plot.close() };
}
