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

function nearest(values, wanted) {
  const distances = Array.from(values, (each) => Math.abs(each - wanted));
  return distances.indexOf(extent([distances])[0]);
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

// plotly puts a label at each tick of a log axis, whether there is room or not. The roundest get it first.
function hideCrowdedLabels(area) {
  for (const axis of ["x", "y"]) {
    const labels = [...area.querySelectorAll(`.${axis}tick text`)];
    const roundness = (label) => (label.textContent.match(/[2-9]/g) ?? []).reduce((sum, digit) => sum + ("25".includes(digit) ? 1 : 2), 0);
    const boxes = new Map(labels.map((label) => [label, label.getBoundingClientRect()]));
    const meets = (a, b) => a.left < b.right + 4 && b.left < a.right + 4 && a.top < b.bottom && b.top < a.bottom;
    const taken = [];
    for (const label of labels.toSorted((a, b) => roundness(a) - roundness(b))) {
      const isCrowded = !/rotate\((?!0,)/.test(label.getAttribute("transform")) && taken.some((box) => meets(box, boxes.get(label)));
      label.style.visibility = isCrowded ? "hidden" : "";
      if (!isCrowded) taken.push(boxes.get(label));
    }
  }
}

// A finger cannot leave a chart, so the value that it has tapped stays until it touches something else.
const plots = new Set();
addEventListener("pointerdown", ({ target }) => plots.forEach((plot) => plot.area.contains(target) || plot.tip.hidden || plot.hide()));
DARK.addEventListener("change", () => plots.forEach((plot) => plot.refresh()));

// `content()` gives the traces, the x axis's label and needs, a note, and the usual scales: `logX` is undefined where the
// axis cannot be logarithmic. A trace that can be read has `describe(point)`, which gives the tooltip's lines.
class Plot {
  scales = {};
  ranges = {};
  cursor = null;

  constructor(title, content) {
    this.content = content;
    this.area = make("div", { class: "area", tabindex: 0, role: "application", "aria-label": `${title}. ${KEYS}` });
    this.tip = make("div", { class: "tip", role: "status", hidden: "" });
    this.dot = make("i", { class: "dot", hidden: "" });
    this.note = make("p", { class: "cut" });
    this.reset = make("button", { hidden: "", onclick: () => (this.refresh(true), this.area.focus()) }, "Reset zoom");
    const scale = (name, label) => toggle(label, false, (on) => ((this.scales[name] = on), this.refresh(true)));
    this.toggles = { logX: scale("logX", "log x"), logY: scale("logY", "log y") };
    const buttons = [this.reset, ...Object.values(this.toggles), toggle("Enlarge", false, (on) => this.element.classList.toggle("large", on))];
    const head = make("figcaption", {}, make("h4", {}, title), make("span", { class: "buttons" }, buttons));
    this.element = make("figure", {}, head, make("div", { class: "stage" }, this.area, this.dot, this.tip), this.note);

    this.area.addEventListener("keydown", (event) => this.press(event));
    this.area.addEventListener("blur", () => this.hide());
    this.area.addEventListener("pointerleave", ({ pointerType }) => pointerType === "mouse" && this.hide());
    // Or the browser follows the tap with a mouse's click, and plotly takes the two for a double click.
    this.area.addEventListener("touchend", (event) => event.cancelable && event.preventDefault());
    const watch = (entries) => ((this.near = entries.at(-1).isIntersecting), drawStale());
    this.observers = [
      new IntersectionObserver(watch, { rootMargin: "200px" }),
      new ResizeObserver(() => this.size && this.size !== this.measure() && this.refresh()),
    ];
    for (const observer of this.observers) observer.observe(this.area);
    plots.add(this);
  }

  close() {
    for (const observer of this.observers) observer.disconnect();
    for (const set of [plots, stale]) set.delete(this);
    if (this.size) Plotly.purge(this.area);
  }

  measure() {
    return `${this.area.clientWidth} ${this.area.clientHeight}`;
  }

  refresh(newAxes = false) {
    if (newAxes) {
      [this.ranges, this.cursor, this.reset.hidden] = [{}, null, true];
      this.hide();
    }
    this.element.ariaBusy = true;
    stale.add(this);
    queueMicrotask(drawStale);
  }

  async draw() {
    const style = getComputedStyle(document.documentElement);
    const [ink, line] = ["--muted", "--line"].map((name) => style.getPropertyValue(name));
    const { traces, xaxis, label, note = "", ...usual } = this.content();
    const { logX, logY } = (this.inUse = { logX: usual.logX !== undefined && (this.scales.logX ?? usual.logX), logY: this.scales.logY ?? usual.logY });
    for (const [name, button] of Object.entries(this.toggles)) button.ariaPressed = this.inUse[name];
    this.toggles.logX.hidden = usual.logX === undefined;
    say(this.note, note);
    const axis = (log, range) => ({
      ...(range ? { range: [...range], autorange: false } : { autorange: true }),
      type: log ? "log" : "linear",
      visible: traces.length > 0,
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
      xaxis: { ...axis(logX, this.ranges.xaxis), title: { text: forPlotly(label), standoff: 6 }, ...xaxis },
      yaxis: { ...axis(logY, this.ranges.yaxis), nticks: 7 },
      yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    };
    const read = this.cursor && this.traces[this.cursor[0]];
    const [wasShown, at] = [!this.tip.hidden, read?.x[this.cursor[1]]];
    this.traces = traces;
    const index = read?.key === undefined ? -1 : traces.findIndex((trace) => trace.key === read.key);
    this.cursor = index < 0 ? null : [index, read.pointKeys ? traces[index].pointKeys.indexOf(read.pointKeys[this.cursor[1]]) : nearest(traces[index].x, at)];
    if (this.cursor?.[1] < 0) this.cursor = null;
    const plain = traces.map(({ describe, key, pointKeys, ...rest }) => ({ hoverinfo: describe ? "none" : "skip", ...rest }));
    const first = !this.size;
    this.size = this.measure();
    const config = { displayModeBar: false, showTips: false, doubleClick: "autosize" };
    await Plotly.react(this.area, plain, layout, config);
    if (!plots.has(this)) return;
    hideCrowdedLabels(this.area);
    if (wasShown && this.cursor) this.show(...this.cursor);
    else this.hide();
    if (!first) return;
    for (const event of ["plotly_hover", "plotly_click"]) {
      this.area.on(event, ({ points: [point] }) => this.show(point.curveNumber, point.pointNumber));
    }
    this.area.on("plotly_relayout", (changes) => Object.keys(changes).length && this.keepZoom());
  }

  keepZoom() {
    const zoomed = ["xaxis", "yaxis"].filter((name) => !this.area.layout[name].autorange);
    this.ranges = Object.fromEntries(zoomed.map((name) => [name, [...this.area.layout[name].range]]));
    this.reset.hidden = !zoomed.length;
    if (zoomed.length) this.scales = { ...this.inUse }; // A range means something else on the other scale.
    hideCrowdedLabels(this.area);
    this.hide();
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
    const start = across ? nearest(x, this.traces[from].x[point]) : point;
    this.show(index, Math.min(Math.max(start + along, 0), x.length - 1));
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
