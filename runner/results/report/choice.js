// What an experiment's charts show: which groups, which seed, and how smooth.
const COLOURS = ["#3b7df5", "#f07316", "#10a372", "#cf4be0", "#c29a08", "#0fa5c4", "#e5484d", "#8b6cf6", "#74a816"];
const GREY = "#8f98a5";
const [MEAN, EVERY_RUN, LEADERS] = ["mean", "every run", 3];

// Ticks and colours are kept by the run, so that they follow one that finishes into its group.
class Choice {
  ticked = new Set();
  painted = new Map();
  variant = MEAN;
  smoothing = 0;
  bands = true;

  options = new Views(([text, value]) => ({ element: make("option", { value }, text), update() {} }));
  entries = new Views(() => {
    const [mark, label] = [swatch(GREY), make("span")];
    let index;
    const element = make("button", { onclick: () => this.pick(index) }, mark, label);
    const update = (now) => {
      index = now;
      say(label, (element.title = this.series[index].label));
      element.ariaPressed = this.picked.has(index);
      element.classList.toggle("off", !this.shows(index));
      mark.classList.toggle("dashed", this.series[index].status !== "finished");
      mark.style.color = this.colour(index);
    };
    return { element, update };
  });

  constructor(changed) {
    this.changed = changed;
    this.select = make("select", { onchange: () => this.set({ variant: this.select.value }) });
    this.seeds = make("label", {}, "Show", this.select);
    const slider = make("input", { type: "range", min: 0, max: 0.99, step: 0.01, value: 0, "aria-label": "Smoothing" });
    const amount = make("output", {}, "0");
    slider.addEventListener("input", () => this.set({ smoothing: Number((amount.textContent = slider.value)) }));
    this.all = make("button", { onclick: () => this.set({ ticked: new Set() }) }, "Show all");
    const smoothing = make("label", {}, "Smoothing", slider, amount);
    const settings = make("div", { class: "settings" }, this.seeds, smoothing, toggle("Bands", true, (bands) => this.set({ bands })), this.all);
    this.legend = make("div", { class: "legend", role: "group", "aria-label": "Legend" });
    this.element = make("div", { class: "controls" }, settings, this.legend);
  }

  set(changes) {
    Object.assign(this, changes);
    this.changed();
  }

  pick(index) {
    for (const key of this.keys(index)) this.ticked[this.picked.has(index) ? "delete" : "add"](key);
    this.set({});
  }

  keys(index) {
    return this.series[index].runs.map((number) => DATA.runs[number].key);
  }

  update(series) {
    this.series = series;
    const indices = [...series.keys()];
    this.picked = new Set(this.ticked.size ? indices.filter((index) => this.keys(index).some((key) => this.ticked.has(key))) : []);
    this.paint(indices);
    const variants = [...new Set(series.flatMap((each) => each.variants).filter(Boolean))].sort(new Intl.Collator("en", { numeric: true }).compare);
    const options = [["Mean of each group", MEAN], ["Every run", EVERY_RUN], ...variants.map((each) => [each, each])];
    arrange(this.select, this.options.update(options, ([, value]) => value));
    this.variant = this.select.value;
    this.seeds.hidden = this.variant === MEAN && series.every((each) => each.runs.length === 1);
    Object.assign(this.all, { hidden: series.length < 2, ariaDisabled: !this.picked.size });
    const drawn = this.order.filter((index) => series[index].drawn);
    arrange(this.legend, this.entries.update(drawn, (index) => series[index].key ?? this.keys(index)[0]));
  }

  // There are colours for the best few groups, then for running runs, and then for the rest.
  paint(indices) {
    const rank = (index) => (index < LEADERS && this.series[index].key ? 0 : this.series[index].status === "running" ? 1 : 2);
    this.order = indices.toSorted((a, b) => rank(a) - rank(b));
    const [bright, free] = [this.order.slice(0, COLOURS.length), new Set(COLOURS)];
    this.colours = new Map();
    for (const index of bright) {
      const own = this.keys(index).map((key) => this.painted.get(key)).find((colour) => free.has(colour));
      if (free.delete(own)) this.colours.set(index, own);
    }
    const spare = [...free];
    for (const index of bright) if (!this.colours.has(index)) this.colours.set(index, spare.shift());
    this.painted = new Map(bright.flatMap((index) => this.keys(index).map((key) => [key, this.colours.get(index)])));
    // A grey group that is picked takes a colour that no other picked one has.
    const unused = COLOURS.filter((colour) => ![...this.picked].some((index) => this.colours.get(index) === colour));
    for (const index of this.picked) if (!this.colours.has(index)) this.colours.set(index, unused.shift());
  }

  shows(index) {
    return !this.picked.size || this.picked.has(index);
  }

  colour(index) {
    return this.colours.get(index) ?? GREY;
  }

  get isOneSeed() {
    return this.variant !== MEAN && this.variant !== EVERY_RUN;
  }

  // The places in a group of the runs to show.
  members(index) {
    const { variants } = this.series[index];
    return [...variants.keys()].filter((place) => !this.isOneSeed || variants[place] === this.variant);
  }

  runLabel(index, place) {
    const run = DATA.runs[this.series[index].runs[place]];
    return run.label || run.id;
  }
}
