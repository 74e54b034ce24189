// Every piece of a user's text reaches the page through `make` or `say`, which make it a text node.
// The page is a tree of views. A view is made once and then updated, so it keeps what the reader has done to it.
let DATA = JSON.parse(document.getElementById("data").textContent);

function make(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== undefined) element.setAttribute(name, value);
  }
  for (const child of children.flat()) if (child || child === 0) element.append(child);
  return element;
}

function say(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

// Leaves alone the children that are in order: moving one would end a selection, the focus or a scroll in it.
function arrange(parent, ...children) {
  const wanted = new Set(children.flat().filter(Boolean));
  for (const child of [...parent.childNodes]) if (!wanted.has(child)) child.remove();
  let next = parent.firstChild;
  for (const child of wanted) {
    if (child === next) next = child.nextSibling;
    else parent.insertBefore(child, next);
  }
}

// A view for each key. Those whose keys have gone are closed.
class Views {
  known = new Map();

  constructor(build) {
    this.build = build;
  }

  update(items, keyOf, ...more) {
    const before = this.known;
    this.known = new Map();
    const elements = items.map((item) => {
      let key = keyOf(item);
      while (this.known.has(key)) key += "+";
      const view = before.get(key) ?? this.build(item, ...more);
      before.delete(key);
      this.known.set(key, view);
      view.update(item, ...more);
      return view.element;
    });
    for (const view of before.values()) view.close?.();
    return elements;
  }

  close() {
    this.update([]);
  }
}

function toggle(label, pressed, changed) {
  const button = make("button", { "aria-pressed": pressed }, label);
  button.addEventListener("click", () => {
    button.ariaPressed = button.ariaPressed !== "true";
    changed(button.ariaPressed === "true");
  });
  return button;
}

function swatch(colour) {
  return make("i", { class: "swatch", style: `color: ${colour}` });
}

const exact = (value) => String(value);
const rounded = (value) => String(Number(value.toPrecision(6)));
const counted = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
