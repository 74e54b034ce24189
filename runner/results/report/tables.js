// Tables that sort, and whose rows open.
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

function runDetails(number) {
  const parts = DATA.runs[number].parts.flatMap(([title, kind, lines]) => {
    const text = lines.map((line) => DATA.lines[line]).join("\n");
    const body = kind === "block" ? make("pre", { tabindex: 0 }, text) : make(kind === "copy" ? "code" : "span", {}, text);
    if (title === "Error") requestAnimationFrame(() => (body.scrollTop = body.scrollHeight));
    return [make("dt", {}, title), make("dd", { "data-part": title }, body, kind === "copy" && copyButton(title, body))];
  });
  return make("dl", {}, parts);
}

function groupDetails(series) {
  if (series.runs.length === 1) return runDetails(series.runs[0]);
  const members = series.runs.map((number, place) => {
    const words = [DATA.runs[number].id, series.variants[place], rounded(Number(series.values[place]))];
    const member = make("details", {}, make("summary", {}, words.join(" · ")));
    member.addEventListener("toggle", () => member.append(runDetails(number)), { once: true });
    return member;
  });
  members[0].open = true;
  return make("div", {}, members);
}

// `opened` gives what a row opens to, `lead` what stands before its cells, and `mark` what follows its score.
function table(kind, columns, { opened, lead = () => null, mark = () => "" }) {
  const rows = columns[0].cells.map((_, index) => {
    const opener = make("button", { class: "opener", "aria-expanded": false, "aria-label": "Details" });
    const cells = columns.map(({ name, cells, only }) => {
      const status = name === "status" ? cells[index].replace(/[*!]+$/, "") : undefined;
      const marked = name === "mean" && mark(index) && make("b", { class: "mark" }, mark(index));
      return make("td", { class: only, "data-column": name, "data-status": status }, cells[index], marked);
    });
    const row = { index, element: make("tr", {}, make("td", { class: "lead" }, opener, lead(index)), cells) };
    row.element.addEventListener("click", (event) => {
      if (event.target.closest("input") || (event.target !== opener && !getSelection().isCollapsed)) return;
      opener.ariaExpanded = !row.details;
      if (row.details) {
        row.details.remove();
        row.details = null;
      } else {
        const cell = make("td", { colspan: columns.length + 1 }, make("div", { class: "opened" }, opened(index)));
        row.element.after((row.details = make("tr", { class: "details" }, cell)));
      }
    });
    return row;
  });
  const body = make("tbody", {}, rows.map((row) => row.element));
  const headings = columns.map(({ name, order, only }) => {
    const heading = make("th", { class: only, scope: "col" }, make("button", {}, name));
    heading.addEventListener("click", () => {
      const sign = heading.ariaSort === "ascending" ? -1 : 1;
      for (const other of headings) other.ariaSort = null;
      heading.ariaSort = sign > 0 ? "ascending" : "descending";
      const blank = (row) => order[row.index] === null;
      rows.sort((a, b) => blank(a) - blank(b) || sign * (order[a.index] - order[b.index]));
      for (const row of rows) body.append(row.element, ...(row.details ? [row.details] : []));
    });
    return heading;
  });
  const head = make("thead", {}, make("tr", {}, make("td", { class: "lead" }), headings));
  return make("div", { class: "scroll" }, make("table", { class: kind }, head, body));
}
