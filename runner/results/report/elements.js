// Every piece of a user's text reaches the page as a child given to `make`, which makes it a text node.
const DATA = JSON.parse(document.getElementById("data").textContent);

function make(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== undefined) element.setAttribute(name, value);
  }
  for (const child of children.flat()) if (child || child === 0) element.append(child);
  return element;
}

function toggle(label, pressed, changed) {
  const button = make("button", { "aria-pressed": pressed }, label);
  button.addEventListener("click", () => {
    button.ariaPressed = button.ariaPressed !== "true";
    changed(button.ariaPressed === "true");
  });
  return button;
}

function swatch(colour, dashed = false) {
  return make("i", { class: dashed ? "swatch dashed" : "swatch", style: `color: ${colour}` });
}

const exact = (value) => String(value);
const rounded = (value) => String(Number(value.toPrecision(6)));
