// A served page asks for each later version of its data, while it is in view. The server sets the pace.
const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

async function nextVersion() {
  const response = await fetch(`after/${DATA.version}`);
  if (!response.ok) throw new Error(response.statusText);
  if (response.status === 204) return null;
  const data = await response.json();
  return { ...data, arrays: data.arrays.map((each) => (typeof each === "number" ? DATA.arrays[each] : each)) };
}

// What the reader points at, or else has in the middle of the screen, stays where it is while things above it grow.
function updateInPlace() {
  const distance = (element) => Math.abs(element.getBoundingClientRect().top + element.offsetHeight / 2 - innerHeight / 2);
  const places = [...document.querySelectorAll("figure, .sheet")].map((element) => ({
    element,
    top: element.getBoundingClientRect().top,
    distance: element.matches(":hover") && !TOUCH.matches ? -1 : distance(element),
  }));
  const wasAtTop = !scrollY;
  PAGE.update();
  const held = places.toSorted((a, b) => a.distance - b.distance).find(({ element }) => element.isConnected);
  const moved = held && !wasAtTop ? held.element.getBoundingClientRect().top - held.top : 0;
  if (Math.abs(moved) >= 1) scrollBy(0, moved);
}

async function keepCurrent() {
  for (let heard = new Date(); ; ) {
    while (document.hidden) await pause(250);
    const data = await nextVersion().catch(() => undefined);
    const isLost = data === undefined;
    if (!isLost) heard = new Date();
    say(PAGE.when, isLost ? `No answer from the server since ${heard.toLocaleTimeString()}` : "live");
    PAGE.when.classList.toggle("lost", isLost);
    if (isLost) await pause(2000);
    if (!data) continue;
    while (document.querySelector(".dragcover")) await pause(100); // plotly has that while a box is being dragged.
    DATA = data;
    updateInPlace();
  }
}

if (DATA.version) {
  say(PAGE.when, "live");
  keepCurrent();
}
