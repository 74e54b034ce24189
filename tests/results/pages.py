"""A page in headless Chromium, and its charts and tables."""

import shutil

import pytest

api = pytest.importorskip("playwright.sync_api")
expect = api.expect
expect.set_options(timeout=20_000)
needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
PHONE = {"width": 390, "has_touch": True, "is_mobile": True}


class Chart:
    def __init__(self, page, title):
        self.page = page
        self.figure = page.locator("figure").filter(has=page.get_by_role("heading", name=title, exact=True))
        self.area, self.tip = self.figure.locator(".area"), self.figure.locator(".tip")

    def _ask(self, code, argument=None):
        self.area.evaluate("area => area.scrollIntoView({block: 'center'})")
        expect(self.figure).to_have_attribute("aria-busy", "false")
        return self.area.evaluate(code, argument)

    def range(self, axis):
        return self._ask("(area, name) => area.layout[name].range", f"{axis}axis")

    def lines(self):
        """The values that are drawn for each name."""
        return self._ask("area => Object.fromEntries(area.data.filter(t => t.name).map(t => [t.name, t.y]))")

    def pixel(self, x, y):
        return self._ask(
            """(area, [x, y]) => {
                const {left, top} = area.getBoundingClientRect(), {xaxis, yaxis} = area._fullLayout;
                return [left + xaxis._offset + xaxis.d2p(x), top + yaxis._offset + (y === null ? 6 : yaxis.d2p(y))];
            }""",
            [x, y],
        )

    def hover(self, x, y):
        """With no `y`, along the top."""
        self.page.mouse.move(*self.pixel(x, y), steps=2)
        return self.tip

    def drag(self, start, end):
        self.page.mouse.move(*self.pixel(*start))
        self.page.mouse.down()
        self.page.mouse.move(*self.pixel(*end), steps=4)
        self.page.mouse.up()

    def labels(self, axis):
        """The text and the box of each tick's label that is visible."""
        code = """(area, axis) => [...area.querySelectorAll(`.${axis}tick text`)]
            .filter(text => text.checkVisibility({visibilityProperty: true}))
            .map(text => [text.textContent, text.getBoundingClientRect().toJSON()])"""
        return self._ask(code, axis)

    def click(self, name):
        self.figure.get_by_role("button", name=name).click()


def column(page, table, name):
    return page.locator(f"table.{table} td[data-column='{name}']:visible")


def pick(page, label):
    page.locator(".legend").get_by_role("button", name=label, exact=True).click()


def is_whole(element):
    """Whether it is within the screen's width, and no box around it cuts any of it off."""
    element.scroll_into_view_if_needed()
    return element.evaluate(
        """element => {
            const own = element.getBoundingClientRect();
            for (let box = element; box !== document.body; box = box.parentElement) {
                if (getComputedStyle(box).overflowX === "visible") continue;
                if (box.scrollWidth > box.clientWidth + 1 || box.scrollHeight > box.clientHeight + 1) return false;
            }
            return own.width > 0 && own.left >= 0 && own.right <= document.documentElement.clientWidth;
        }"""
    )
