// What a row opens to: a run, or the runs of a group.
function copyButton(title, code) {
  const button = make("button", { "aria-label": `Copy the ${title.toLowerCase()}` }, "Copy");
  button.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(code.textContent);
      button.textContent = "Copied";
    } catch {
      // A page that is served without TLS has no clipboard of its own.
      getSelection().selectAllChildren(code);
      button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
    }
    setTimeout(() => (button.textContent = "Copy"), 2000);
  });
  return button;
}

function partView([title, kind]) {
  const body = kind === "block" ? make("pre", { tabindex: 0 }) : make(kind === "copy" ? "code" : "span");
  const value = make("dd", { "data-part": title }, body, kind === "copy" && copyButton(title, body));
  if (title === "Error") requestAnimationFrame(() => (body.scrollTop = body.scrollHeight));
  const update = ([, , lines]) => say(body, lines.map((line) => DATA.lines[line]).join("\n"));
  return { element: [make("dt", {}, title), value], update };
}

function runView() {
  const [element, parts] = [make("dl"), new Views(partView)];
  return { element, update: (number) => arrange(element, ...parts.update(DATA.runs[number].parts, ([title]) => title)) };
}

function memberView({ place }) {
  const [summary, run] = [make("summary"), runView()];
  const element = make("details", { open: place ? undefined : "" }, summary, run.element);
  let number;
  element.addEventListener("toggle", () => run.update(number));
  const update = ({ series, place }) => {
    number = series.runs[place];
    summary.hidden = series.runs.length === 1;
    say(summary, [DATA.runs[number].id, series.variants[place], rounded(Number(series.values[place]))].join(" · "));
    if (summary.hidden) element.open = true;
    if (element.open) run.update(number);
  };
  return { element, update };
}

function groupView() {
  const [element, members] = [make("div"), new Views(memberView)];
  const keyOf = ({ series, place }) => DATA.runs[series.runs[place]].key;
  return { element, update: (series) => arrange(element, members.update(series.runs.map((_, place) => ({ series, place })), keyOf)) };
}
