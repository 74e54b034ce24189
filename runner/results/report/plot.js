// A chart's frame: scales, zoom, the tooltip and the keys. plotly reads markup in its own labels and tooltips,
// so the legend and the tooltip are ours, and the few words that it does get are escaped.
const forPlotly = (text) => text.replace(/[&<>$]/g, (sign) => `&#${sign.charCodeAt(0)};`);
const DARK = matchMedia("(prefers-color-scheme: dark)");
const TOUCH = matchMedia("(pointer: coarse)");
const KEYS = "Arrow keys read values, + and - zoom, and 0 resets.";

function extent(arrays) {
  let [low, high] = [Infinity, -Infinity];
  for (const values of arrays) {
    for (const value of values) {
      if (value < low) low = value;
      if (value > high) high = value;
    }
  }
  return [low, high];
}

function spansDecades(arrays, factor) {
  const [low, high] = extent(arrays);
  return low > 1e-100 && high >= factor * low;
}

// One chart at a time, and only near the screen, so that a long page opens at once and stays responsive.
const stale = new Set();
let drawing = false;

async function drawStale() {
  if (drawing || !window.Plotly) return;
  drawing = true;
  try {
    for (let plot; (plot = [...stale].find((each) => each.near)); ) {
      stale.delete(plot);
      await plot.draw();
      plot.element.ariaBusy = stale.has(plot);
      await new Promise((resolve) => setTimeout(resolve));
    }
  } finally {
    drawing = false;
  }
}

addEventListener("load", drawStale);

// `content()` gives the traces, and what the x axis needs. A trace that can be read has `describe(point)`,
// which gives the tooltip's lines. `logX` is undefined where the axis cannot be logarithmic.
class Plot {
  revision = 1;
  cursor = null;

  constructor(title, label, choice, content, { logX, logY = false }) {
    Object.assign(this, { label, content, logX, logY });
    this.area = make("div", { class: "area", tabindex: 0, role: "application", "aria-label": `${title}. ${KEYS}` });
    this.tip = make("div", { class: "tip", role: "status", hidden: "" });
    this.dot = make("i", { class: "dot", hidden: "" });
    this.reset = make("button", { hidden: "", onclick: () => (this.refresh(true), this.area.focus()) }, "Reset zoom");
    const scale = (name) => (on) => ((this[name] = on), this.refresh(true));
    const buttons = [
      this.reset,
      logX !== undefined && toggle("log x", logX, scale("logX")),
      toggle("log y", logY, scale("logY")),
      toggle("Enlarge", false, (on) => this.element.classList.toggle("large", on)),
    ];
    const head = make("figcaption", {}, make("h4", {}, title), make("span", { class: "buttons" }, buttons));
    this.element = make("figure", {}, head, make("div", { class: "stage" }, this.area, this.dot, this.tip));

    this.area.addEventListener("keydown", (event) => this.press(event));
    this.area.addEventListener("blur", () => this.hide());
    this.area.addEventListener("mouseleave", () => this.hide());
    const watch = (entries) => ((this.near = entries.at(-1).isIntersecting), drawStale());
    new IntersectionObserver(watch, { rootMargin: "200px" }).observe(this.element);
    new ResizeObserver(() => this.size && this.size !== this.measure() && this.refresh()).observe(this.area);
    DARK.addEventListener("change", () => this.refresh());
    let shown;
    choice.follow(() => {
      const before = shown;
      shown = [...choice.picked, choice.variant].join();
      this.refresh(shown !== before);
    });
  }

  measure() {
    return `${this.area.clientWidth} ${this.area.clientHeight}`;
  }

  refresh(newAxes = false) {
    if (newAxes) [this.revision, this.cursor, this.reset.hidden] = [this.revision + 1, null, true];
    this.element.ariaBusy = true;
    stale.add(this);
    queueMicrotask(drawStale);
  }

  async draw() {
    const style = getComputedStyle(document.documentElement);
    const [ink, line] = ["--muted", "--line"].map((name) => style.getPropertyValue(name));
    const { traces, xaxis } = this.content(this);
    const axis = (log) => ({
      type: log ? "log" : "linear",
      gridcolor: line,
      zeroline: false,
      automargin: true,
      exponentformat: "e",
      minexponent: 5,
      ticklabelstandoff: 3,
      minorloglabels: "complete",
    });
    const layout = {
      width: this.area.clientWidth,
      height: this.area.clientHeight,
      margin: { l: 52, r: 16, t: 12, b: 42 },  // If the labels need more, plotly draws the chart a second time.
      font: { family: style.fontFamily, size: 11, color: ink },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      showlegend: false,
      hovermode: "closest",
      hoverdistance: -1,
      // A finger scrolls the page, until the chart is enlarged.
      dragmode: TOUCH.matches && !this.element.classList.contains("large") ? false : "zoom",
      uirevision: this.revision,
      xaxis: { ...axis(this.logX), title: { text: forPlotly(this.label), standoff: 6 }, ...xaxis },
      yaxis: { ...axis(this.logY), nticks: 7 },
      yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    };
    this.hide();
    this.traces = traces;
    const plain = traces.map(({ describe, ...rest }) => ({ hoverinfo: describe ? "none" : "skip", ...rest }));
    const first = !this.size;
    this.size = this.measure();
    const config = { displayModeBar: false, showTips: false, doubleClick: "autosize" };
    await Plotly.react(this.area, plain, layout, config);
    if (first) {
      for (const event of ["plotly_hover", "plotly_click"]) {
        this.area.on(event, ({ points: [point] }) => this.show(point.curveNumber, point.pointNumber));
      }
      this.area.on("plotly_relayout", () => {
        this.hide();
        this.reset.hidden = this.area.layout.xaxis.autorange && this.area.layout.yaxis.autorange;
      });
    }
  }

  hide() {
    this.tip.hidden = this.dot.hidden = true;
    if (this.area.data) Plotly.Fx.unhover(this.area);  // Or it would not report the same point again.
  }

  show(index, point) {
    const trace = this.traces[index];
    if (!trace?.describe) return;
    this.cursor = [index, point];
    const { xaxis, yaxis, yaxis2 } = this.area._fullLayout;
    const pixel = (axis, value) => axis._offset + Math.min(Math.max(axis.d2p(value) || 0, 0), axis._length);
    const [x, y] = [pixel(xaxis, trace.x[point]), pixel(trace.yaxis ? yaxis2 : yaxis, trace.y[point])];
    this.tip.replaceChildren(...trace.describe(point).filter(Boolean).map((line) => make("div", {}, line)));
    this.tip.hidden = this.dot.hidden = false;
    this.dot.style.cssText = `left: ${x}px; top: ${y}px`;
    const left = Math.max(0, Math.min(x - this.tip.offsetWidth / 2, this.area.clientWidth - this.tip.offsetWidth));
    const top = y > this.area.clientHeight / 2 ? y - this.tip.offsetHeight - 12 : y + 12;
    this.tip.style.cssText = `left: ${left}px; top: ${top}px`;
  }

  zoom(factor) {
    const changes = {};
    for (const name of ["x", "y"]) {
      const axis = this.area._fullLayout[`${name}axis`];
      const trace = this.cursor && this.traces[this.cursor[0]];
      const at = trace && !trace.yaxis ? axis.d2l(trace[name][this.cursor[1]]) : NaN;
      const centre = Number.isFinite(at) ? at : (axis.range[0] + axis.range[1]) / 2;
      changes[`${name}axis.range`] = axis.range.map((end) => centre + (end - centre) * factor);
    }
    Plotly.relayout(this.area, changes);
  }

  move(across, along) {
    const readable = [...this.traces.keys()].filter((index) => this.traces[index].describe).reverse();
    if (!readable.length) return;
    if (!readable.includes(this.cursor?.[0])) return this.show(readable[0], along > 1 ? this.traces[readable[0]].x.length - 1 : 0);
    const [from, point] = this.cursor;
    const index = readable.at((readable.indexOf(from) + across) % readable.length);
    const { x } = this.traces[index];
    const distances = Array.from(x, (each) => Math.abs(each - this.traces[from].x[point]));
    const nearest = across ? distances.indexOf(extent([distances])[0]) : point;
    this.show(index, Math.min(Math.max(nearest + along, 0), x.length - 1));
  }

  press(event) {
    const stride = event.shiftKey ? 10 : 1;
    const action = {
      ArrowLeft: () => this.move(0, -stride),
      ArrowRight: () => this.move(0, stride),
      ArrowUp: () => this.move(-1, 0),
      ArrowDown: () => this.move(1, 0),
      Home: () => this.move(0, -Infinity),
      End: () => this.move(0, Infinity),
      "+": () => this.zoom(0.5),
      "=": () => this.zoom(0.5),
      "-": () => this.zoom(2),
      0: () => this.refresh(true),
      Escape: () => this.hide(),
    }[event.key];
    if (!action || !this.size || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  }
}
