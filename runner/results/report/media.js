// Images and histograms, with a slider over the steps at which they were logged.
const MOST_SHOWN = 8;

// A stop is a step, and which of the frames at that step.
function stopsOf(frames) {
  let repeat = 0;
  return frames.map(([step], n) => [step, (repeat = frames[n - 1]?.[0] === step ? repeat + 1 : 0)]);
}

class Reel {
  order = (a, b) => a[0] - b[0] || a[1] - b[1];
  stops = [];

  constructor(chart, choice) {
    this.choice = choice;
    this.slider = make("input", { type: "range", min: 0, "aria-label": `Step of ${chart.title}` });
    this.where = make("output");
    this.note = make("p");
    this.element = make("div", { class: "reel" }, make("label", {}, this.slider, this.where), this.note);
  }

  // A slider at its end moves on with the runs. Elsewhere it stays at its step.
  update(chart) {
    const held = this.slider.value < this.stops.length - 1 && this.stops[this.slider.value];
    const stops = Object.values(chart.frames).flatMap(stopsOf);
    this.chart = chart;
    this.stops = [...new Map(stops.map((stop) => [stop.join(), stop])).values()].sort(this.order);
    const last = this.stops.length - 1;
    const value = held ? Math.max(this.stops.findLastIndex((stop) => this.order(stop, held) <= 0), 0) : last;
    Object.assign(this.slider, { max: last, value, hidden: !last });
  }

  // The chosen runs, each with its newest frame at or before the slider.
  frames() {
    const { chart, choice } = this;
    const stop = this.stops[this.slider.value];
    const runs = choice.series.flatMap((series, index) =>
      choice.shows(index) ? choice.members(index).filter((place) => chart.frames[series.runs[place]]).map((place) => [index, place]) : [],
    );
    this.slider.ariaValueText = this.where.textContent = `${chart.unit} ${stop[0]}`;
    this.note.textContent = runs.length > MOST_SHOWN ? `${MOST_SHOWN} of ${runs.length} runs. Pick groups or a seed to see others.` : "";
    if (!runs.length) this.note.textContent = "The page has none for the chosen runs.";
    return runs.slice(0, MOST_SHOWN).flatMap(([index, place]) => {
      const all = chart.frames[choice.series[index].runs[place]];
      const found = all[stopsOf(all).findLastIndex((each) => this.order(each, stop) <= 0)];
      const label = choice.runLabel(index, place);
      return found ? [{ when: `${chart.unit} ${found[0]}`, frame: DATA.arrays[found[1]], all, label, key: choice.keys(index)[place], colour: choice.colour(index) }] : [];
    });
  }
}

function imageChart(chart, choice) {
  const reel = new Reel(chart, choice);
  const tiles = make("div", { class: "tiles" });
  const views = new Views(() => {
    const [image, mark, caption] = [make("img"), swatch(GREY), make("span")];
    image.addEventListener("load", () => image.classList.toggle("blocky", image.naturalWidth < image.clientWidth));
    const update = ({ when, frame, label, colour }) => {
      if (image.getAttribute("src") !== frame) image.src = frame;
      [image.alt, mark.style.color] = [`${chart.title} of ${label} at ${when}`, colour];
      say(caption, `${label}, ${when}`);
    };
    return { element: make("div", {}, image, make("p", {}, mark, caption)), update };
  });
  const draw = () => arrange(tiles, views.update(reel.frames(), ({ key }) => key));
  reel.slider.addEventListener("input", draw);
  const enlarge = toggle("Enlarge", false, (on) => figure.classList.toggle("large", on));
  const head = make("figcaption", {}, make("h4", {}, chart.title), make("span", { class: "buttons" }, enlarge));
  // The slider comes first, so that a picture of another size does not move it from under the pointer.
  const figure = make("figure", {}, head, reel.element, tiles);
  const update = (now) => (figure.classList.toggle("broad", Object.keys(now.frames).length > 2), reel.update(now), draw());
  return { element: figure, update };
}

function histogramChart(chart, choice) {
  const reel = new Reel(chart, choice);
  const content = () => {
    const shown = reel.frames().map((each) => ({ ...each, frame: JSON.parse(each.frame) }));
    const traces = shown.toReversed().map(({ when, frame: { edges, counts, nonfinite }, label, colour, key }) => ({
      key,
      type: "bar",
      x: counts.map((_, n) => edges[n] / 2 + edges[n + 1] / 2),
      y: counts,
      width: counts.map((_, n) => edges[n + 1] - edges[n]),
      offset: counts.map((_, n) => (edges[n] - edges[n + 1]) / 2),
      base: 0,
      marker: { color: colour, opacity: shown.length > 1 ? 0.45 : 0.85 },
      describe: (n) => [
        [swatch(colour), `${label}, ${when}`],
        [make("b", {}, counts[n]), ` from ${rounded(edges[n])} to ${rounded(edges[n + 1])}`],
        nonfinite && `${nonfinite} NaN or infinite`,
      ],
    }));
    const lost = shown.reduce((sum, { frame }) => sum + frame.nonfinite, 0);
    if (lost) reel.note.append(` Not drawn: ${lost} NaN or infinite.`);
    // The axis holds still over the steps, unless one of them would squeeze this one out of sight.
    const [low, high] = extent(shown.flatMap(({ all }) => all.map(([, frame]) => JSON.parse(DATA.arrays[frame]).edges)));
    const [from, to] = extent(shown.map(({ frame }) => frame.edges));
    const xaxis = high - low < 10 * (to - from) ? { autorangeoptions: { include: [low, high] } } : {};
    return { traces, xaxis, label: "value", logY: false };
  };
  const plot = new Plot(chart.title, content);
  reel.slider.addEventListener("input", () => plot.refresh());
  plot.element.firstChild.after(reel.element);
  return { element: plot.element, update: (now) => (reel.update(now), plot.refresh()), close: () => plot.close() };
}

const mediaChart = (chart, choice) => (chart.kind === "image" ? imageChart : histogramChart)(chart, choice);
