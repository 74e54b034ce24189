// The page: what needs a look, what is under way, and then each experiment.
function part(name, title) {
  const [heading, note] = [make("h3", {}, title), make("p")];
  const element = make("section", { class: name });
  return (notes, ...body) => (say(note, notes.join(" ")), arrange(element, heading, note, ...body), element);
}

class Grid {
  element = make("div", { class: "grid" });

  constructor(build, choice) {
    this.views = new Views((chart) => build(chart, choice));
  }

  update(charts) {
    arrange(this.element, this.views.update(charts, (chart) => JSON.stringify([chart.title, chart.unit, chart.kind])));
    return charts.length > 0 && this.element;
  }
}

const CHARTS = {
  learning: ["Learning curves", "Bands reach from the lowest value to the highest, and × marks NaN or an infinity. Drag to zoom.", curveChart],
  media: ["Media", "", mediaChart],
  parameters: ["Parameters", "A dot for each run, and a bar at each group's mean.", parameterChart],
  resources: ["Resource use", "Sampled while each run trained.", curveChart],
};

function experimentView() {
  let experiment;
  const choice = new Choice(() => update(experiment));
  const [element, title, drawn] = [make("article"), make("h2"), make("div")];
  const ranking = new Table("ranking", { most: 10, opens: groupView, choice, keyOf: (series) => series.key });
  const [runs, rungs, effects] = [new Table("runs", { most: 10, opens: runView }), new Table("rungs"), new Table("effects", { most: 10 })];
  const [ranked, listed, searched] = [part("ranked", "Ranking"), part("listed", "Runs"), part("searched", "Search")];
  const [mattered, trials] = [part("mattered", "Which settings mattered"), new Grid(parameterChart, choice)];
  const kinds = Object.entries(CHARTS).map(([name, [title, hint, build]]) => ({ name, hint, show: part(name, title), grid: new Grid(build, choice) }));

  function update(now) {
    const { series, search, notes } = (experiment = now);
    choice.update(series);
    const sections = kinds.map(({ name, hint, show, grid }) => {
      const { notes, charts } = experiment[name];
      const body = grid.update(charts);
      return (body || notes.length > 0) && show(body ? [hint, ...notes] : notes, body);
    });
    const dots = trials.update(search?.charts ?? []);
    const weights = search?.effects && effects.update(search.effects);
    sections.splice(1, 0, (weights || dots) && mattered([weights ? search.basis : "A dot for each trial."], weights, dots));
    arrange(drawn, choice.element, sections);
    say(title, experiment.title);
    element.id = `experiment-${DATA.experiments.indexOf(experiment)}`;
    const hint = "Tick rows to pick their curves, and click one to open it.";
    arrange(
      element,
      DATA.experiments.length > 1 && title,
      experiment.ranking && ranked([...notes, hint], ranking.update(experiment.ranking, series.filter((each) => each.key))),
      search && searched(search.notes, rungs.update(search.rungs)),
      sections.some(Boolean) && drawn,
      listed(experiment.ranking ? [] : notes, runs.update(experiment.table, experiment.runs)),
    );
  }

  return { element, update, close: () => [trials, ...kinds.map(({ grid }) => grid)].forEach((grid) => grid.views.close()) };
}

function pageView() {
  const [title, summary, nav, faults, main] = [make("h1"), make("span"), make("nav"), make("div", { class: "faults", role: "status" }), make("main")];
  const when = make("span", { class: "when" }, DATA.written);
  const [trouble, progress] = [new Table("trouble", { most: 5, opens: runView }), new Table("progress", { most: 8, opens: runView })];
  const [troubled, underWay] = [part("troubled", "Needs a look"), part("under-way", "In progress")];
  const experiments = new Views(experimentView);
  const links = new Views(() => {
    const element = make("a");
    const update = (each) => (say(element, each.title), (element.href = `#experiment-${DATA.experiments.indexOf(each)}`));
    return { element, update };
  });
  document.body.append(make("header", {}, title, make("p", {}, summary, " · ", when), nav), faults, main);

  function update() {
    const keyOf = (each) => each.key;
    say(title, (document.title = DATA.title));
    say(summary, DATA.summary || "They appear here as they start");
    say(faults, [...DATA.faults, ...(DATA.notes ?? [])].join("\n"));
    arrange(nav, DATA.experiments.length > 1 && links.update(DATA.experiments, keyOf));
    arrange(
      main,
      DATA.troubled.length > 0 && troubled(["Click a row for the cause and the commands."], trouble.update(DATA.trouble, DATA.troubled)),
      DATA.underWay.length > 0 && underWay([], progress.update(DATA.progress, DATA.underWay)),
      experiments.update(DATA.experiments, keyOf),
    );
  }

  return { update, when };
}

const PAGE = pageView();
PAGE.update();
