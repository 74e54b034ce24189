// The page: what needs a look, and then each experiment.
function part(name, title, notes, ...body) {
  return make("section", { class: name }, make("h3", {}, title), make("p", {}, notes.join(" ")), body);
}

function charts(name, title, hint, { notes, charts }, build, choice) {
  if (!charts.length && !notes.length) return null;
  const grid = make("div", { class: "grid" }, charts.map((chart) => build(chart, choice)));
  return part(name, title, charts.length ? [hint, ...notes] : notes, grid);
}

function experimentSection(experiment, number) {
  const choice = new Choice(experiment);
  const { series, ranking, runs, notes } = experiment;
  const rows = {
    opened: (index) => groupDetails(series[index]),
    lead: (index) => choice.checkbox(index),
    mark: (index) => series[index].marks,
  };
  const curves = "Bands reach from the lowest value to the highest, and × marks NaN or an infinity. Drag to zoom.";
  const drawn = [
    charts("learning", "Learning curves", curves, experiment.learning, curveChart, choice),
    charts("media", "Media", "", experiment.media, mediaChart, choice),
    charts("parameters", "Parameters", "A dot for each run, and a bar at each group's mean.", experiment.parameters, parameterChart, choice),
    charts("resources", "Resource use", "Sampled while each run trained.", experiment.resources, curveChart, choice),
  ].filter(Boolean);
  return make(
    "article",
    { id: `experiment-${number}` },
    DATA.experiments.length > 1 && make("h2", {}, experiment.title),
    ranking && part("ranked", "Ranking", [...notes, "Tick rows to pick their curves, and click one to open it."], table("ranking", ranking, rows)),
    drawn.length > 0 && make("div", {}, choice.controls(), drawn),
    part("listed", "Runs", ranking ? [] : notes, table("runs", experiment.table, { opened: (index) => runDetails(runs[index]) })),
  );
}

const links = DATA.experiments.map((each, number) => make("a", { href: `#experiment-${number}` }, each.title));
const trouble = { opened: (index) => runDetails(DATA.troubled[index]) };
document.body.append(
  make("header", {}, make("h1", {}, DATA.title), make("p", {}, DATA.summary), links.length > 1 && make("nav", {}, links)),
  make(
    "main",
    {},
    DATA.troubled.length > 0 && part("troubled", "Needs a look", ["Click a row for the cause and the commands."], table("trouble", DATA.trouble, trouble)),
    DATA.experiments.map(experimentSection),
  ),
);
