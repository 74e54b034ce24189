// What an experiment's charts show: which groups, which seed, and how smooth. Each change is a "change" event.
const COLOURS = ["#3b7df5", "#f07316", "#10a372", "#cf4be0", "#c29a08", "#0fa5c4", "#e5484d", "#8b6cf6", "#74a816"];
const GREY = "#8f98a5";
const [MEAN, EVERY_RUN] = [-2, -1];

class Choice extends EventTarget {
  picked = new Set();
  variant = MEAN;
  smoothing = 0;
  bands = true;
  borrowed = new Map();

  constructor(experiment) {
    super();
    this.series = experiment.series;
    const variants = new Set(this.series.flatMap((each) => each.variants).filter(Boolean));
    this.variants = [...variants].sort(new Intl.Collator("en", { numeric: true }).compare);
  }

  set(changes) {
    Object.assign(this, changes);
    // A grey group that is picked takes a colour that no other picked one has.
    const free = COLOURS.filter((_, index) => !this.picked.has(index));
    this.borrowed = new Map([...this.picked].filter((index) => !COLOURS[index]).map((index, n) => [index, free[n]]));
    this.dispatchEvent(new Event("change"));
  }

  pick(index) {
    if (!this.picked.delete(index)) this.picked.add(index);
    this.set({});
  }

  follow(action) {
    this.addEventListener("change", action);
    action();
  }

  shows(index) {
    return !this.picked.size || this.picked.has(index);
  }

  colour(index) {
    return COLOURS[index] ?? this.borrowed.get(index) ?? GREY;
  }

  // The places in a group of the runs to show.
  members(index) {
    const { variants } = this.series[index];
    return [...variants.keys()].filter((place) => this.variant < 0 || variants[place] === this.variants[this.variant]);
  }

  runLabel(index, place) {
    const run = DATA.runs[this.series[index].runs[place]];
    return run.label || run.id;
  }

  checkbox(index) {
    const box = make("input", { type: "checkbox", "aria-label": `Pick ${this.series[index].label}` });
    box.addEventListener("change", () => this.pick(index));
    this.follow(() => {
      box.checked = this.picked.has(index);
      box.style.color = this.colour(index);
    });
    return box;
  }

  legend() {
    const entries = this.series.map((each, index) => {
      if (!each.drawn) return null;
      const mark = swatch(GREY, each.dashed);
      const entry = make("button", { onclick: () => this.pick(index), title: each.label }, mark, each.label);
      this.follow(() => {
        entry.ariaPressed = this.picked.has(index);
        entry.classList.toggle("off", !this.shows(index));
        mark.style.color = this.colour(index);
      });
      return entry;
    });
    return make("div", { class: "legend", role: "group", "aria-label": "Legend" }, entries);
  }

  controls() {
    const options = [["Mean of each group", MEAN], ["Every run", EVERY_RUN], ...this.variants.map((each, n) => [each, n])];
    const select = make("select", {}, options.map(([text, value]) => make("option", { value }, text)));
    select.addEventListener("change", () => this.set({ variant: Number(select.value) }));
    const slider = make("input", { type: "range", min: 0, max: 0.99, step: 0.01, value: 0, "aria-label": "Smoothing" });
    const amount = make("output", {}, "0");
    slider.addEventListener("input", () => this.set({ smoothing: Number((amount.textContent = slider.value)) }));
    const all = make("button", { onclick: () => this.set({ picked: new Set() }) }, "Show all");
    this.follow(() => (all.ariaDisabled = !this.picked.size));
    const settings = make(
      "div",
      { class: "settings" },
      this.series.some((each) => each.runs.length > 1) && make("label", {}, "Show", select),
      make("label", {}, "Smoothing", slider, amount),
      toggle("Bands", true, (bands) => this.set({ bands })),
      this.series.length > 1 && all,
    );
    return make("div", { class: "controls" }, settings, this.legend());
  }
}
