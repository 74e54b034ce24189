// Tables that sort, and whose rows open. A long one shows its first rows, and says how many more it has.
class TableRow {
  cells = new Views(({ name, only }) => {
    const [text, mark] = [make("span"), make("b", { class: "mark" })];
    const element = make("td", { class: only, "data-column": name }, text, name === "mean" && mark);
    const update = ({ cells, kinds }, index, marks) => {
      say(text, cells[index]);
      say(mark, marks ?? "");
      if (kinds) element.dataset.status = kinds[index];
      element.classList.toggle("blank", !cells[index]);
    };
    return { element, update };
  });

  constructor(table) {
    this.opener = table.opens && make("button", { class: "opener", "aria-expanded": false, "aria-label": "Details" });
    this.box = table.choice && make("input", { type: "checkbox", onchange: () => table.choice.pick(this.index) });
    this.lead = table.opens && make("td", { class: "lead" }, this.opener, this.box);
    this.line = make("tr", { class: table.opens && "opens" });
    this.line.addEventListener("click", (event) => {
      if (!table.opens || event.target === this.box || (event.target !== this.opener && !getSelection().isCollapsed)) return;
      this.opener.ariaExpanded = !this.opened;
      this.opened = this.opened ? null : table.opens();
      this.details = this.opened && make("tr", { class: "details" }, make("td", {}, make("div", { class: "opened" }, this.opened.element)));
      table.show();
    });
  }

  update(index, { columns, items, choice }) {
    this.index = index;
    arrange(this.line, this.lead, this.cells.update(columns, columnKey, index, items[index].marks));
    if (this.box) {
      Object.assign(this.box, { checked: choice.picked.has(index), ariaLabel: `Pick ${items[index].label}` });
      this.box.style.color = choice.colour(index);
    }
    if (this.opened) this.details.firstChild.colSpan = columns.length + 1;
    this.opened?.update(items[index]);
    this.element = [this.line, this.details];
  }
}

const columnKey = ({ name, only }) => `${only} ${name}`;

// `opens` makes the view that a row opens to, and that is given the row's item. With a `choice`, rows can be ticked.
class Table {
  rows = new Views(() => new TableRow(this));
  headings = new Views((column) => {
    const element = make("th", { class: column.only, scope: "col" }, make("button", {}, column.name));
    const key = columnKey(column);
    element.addEventListener("click", () => {
      this.sort = { key, sign: this.sort?.key === key ? -this.sort.sign : 1 };
      this.show();
    });
    const update = () => (element.ariaSort = this.sort?.key === key ? (this.sort.sign > 0 ? "ascending" : "descending") : null);
    return { element, update };
  });

  constructor(kind, { most = Infinity, opens, choice, keyOf = (number) => DATA.runs[number].key } = {}) {
    Object.assign(this, { most, opens, choice, keyOf });
    [this.head, this.body, this.rest, this.lead] = [make("tr"), make("tbody"), make("span"), opens && make("td", { class: "lead" })];
    this.all = make("button", { onclick: () => ((this.whole = !this.whole), this.show(), this.whole || this.all.scrollIntoView({ block: "nearest" })) });
    this.foot = make("div", { class: "more" }, this.rest, this.all);
    const table = make("table", { class: kind }, make("thead", {}, this.head), this.body);
    this.element = make("div", { class: "sheet" }, make("div", { class: "scroll" }, table), this.foot);
  }

  update(columns, items = columns[0].cells) {
    Object.assign(this, { columns, items });
    this.show();
    return this.element;
  }

  show() {
    const indices = [...this.items.keys()];
    const keyOf = (index) => (this.opens ? this.keyOf(this.items[index]) : this.items[index]);
    const order = this.columns.find((column) => columnKey(column) === this.sort?.key)?.order;
    if (order) indices.sort((a, b) => (order[a] === null) - (order[b] === null) || this.sort.sign * (order[a] - order[b]));
    const isHeld = (index) => this.rows.known.get(keyOf(index))?.opened || this.choice?.picked.has(index);
    const shown = indices.filter((index, place) => this.whole || place < this.most || isHeld(index));
    arrange(this.head, this.lead, this.headings.update(this.columns, columnKey));
    arrange(this.body, ...this.rows.update(shown, keyOf, this));
    const more = indices.length - shown.length;
    this.foot.hidden = !more && !(this.whole && indices.length > this.most);
    say(this.rest, more ? `${counted(more, "more row")} not shown.` : "");
    say(this.all, more ? `Show all ${indices.length.toLocaleString("en")}` : `Show only ${this.most}`);
  }
}
