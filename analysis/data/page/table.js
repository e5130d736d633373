// A table that sorts and filters all its rows, and draws more of them as it is scrolled.

const ROWS_AT_A_TIME = 40, FEW_ROWS = 8;
const byName = new Intl.Collator("en", { numeric: true }).compare;

function fixedSource(view) {
  const rows = [...Array(view.size).keys()];
  const text = (column, row) => column.texts[column.codes[row]];
  return () => ({ rows, text, value: (column, row) => column.values?.[row] ?? null });
}

class Table {
  constructor(view, source) {
    Object.assign(this, { view, source, filterKey: `${view.id}.filter`, sortKey: `${view.id}.sort` });
    this.input = element("input", {
      type: "search",
      placeholder: "Filter by any words",
      "aria-label": `Filter ${view.title}`,
      autocomplete: "off",
      oninput: () => (state.set({ [this.filterKey]: this.input.value }), this.arrange()),
    });
    this.count = element("span", { class: "count", role: "status" });
    this.headings = view.columns.map(column => this.heading(column));
    this.body = element("tbody");
    this.nothing = element("p", { class: "nothing" });
    const table = element("table", {}, element("thead", {}, element("tr", {}, ...this.headings)), this.body);
    this.box = element("div", { class: "scroll", tabindex: 0, role: "region", "aria-label": view.title }, table);
    this.box.onscroll = () => this.box.scrollTop + 2 * this.box.clientHeight > this.box.scrollHeight && this.drawMore();
    const terms = view.columns.flatMap(each => [element("dt", {}, each.heading), element("dd", {}, each.meaning)]);
    const meanings = element("details", {}, element("summary", {}, "What the columns mean"), element("dl", {}, ...terms));
    const tools = element("div", { class: "tools" }, view.size > FEW_ROWS && this.input, this.count);
    this.node = element("div", { class: "table" }, tools, this.box, this.nothing, meanings);
  }

  heading(column) {
    const sort = () => {
      const [first, second] = column.isText ? ["+", "-"] : ["-", "+"];
      state.set({ [this.sortKey]: (this.order() === first + column.name ? second : first) + column.name });
      this.arrange();
    };
    const attributes = { scope: "col", title: column.meaning, class: column.isText && "text" };
    return element("th", attributes, element("button", { onclick: sort }, column.heading));
  }

  order() {
    return state.get(this.sortKey) ?? this.view.order ?? "";
  }

  draw() {
    this.data = this.source();
    this.input.value = state.get(this.filterKey) ?? "";
    this.arrange({ inPlace: this.data.rows.length === this.length });
    this.length = this.data.rows.length;
  }

  arrange({ inPlace = false } = {}) {
    const { rows } = this.data, words = this.input.value.toLowerCase().split(/\s+/).filter(Boolean);
    const focused = this.body.contains(document.activeElement) && document.activeElement.closest("tr").dataset.row;
    const [top, drawn] = inPlace ? [this.box.scrollTop, this.body.rows.length] : [0, 0];
    this.shown = this.sorted(words.length ? rows.filter(this.matcher(words)) : rows);
    this.body.replaceChildren();
    do this.drawMore(); while (this.body.rows.length < Math.min(drawn, this.shown.length));
    this.box.scrollTop = top;
    if (focused) this.body.querySelector(`[data-row="${focused}"] button`)?.focus({ preventScroll: true });
    const all = counted(rows.length, "row");
    this.count.textContent = words.length ? `${FORMATS.tally(this.shown.length)} of ${all} match` : all;
    this.nothing.hidden = this.shown.length > 0;
    this.nothing.textContent = rows.length ? `No row matches “${words.join(" ")}”.` : "Nothing here belongs to what you chose.";
  }

  // Names are searched once each, whole. A number is written out only for a word that could be part of one.
  matcher(words) {
    const tests = words.map(word => {
      const holds = text => text.toLowerCase().includes(word), mayBeNumber = /^[-<>=\d.,e]*(%|[µm]?s?|[kmgtp]?b?)$/.test(word);
      const inColumns = this.view.columns.filter(column => column.texts || mayBeNumber).map(column => {
        if (!column.texts) return row => holds(this.data.text(column, row));
        const hits = column.texts.map((text, code) => holds(text) || holds(column.whole?.[code] ?? ""));
        return row => hits[column.codes[row]];
      });
      return row => inColumns.some(test => test(row));
    });
    return row => tests.every(test => test(row));
  }

  // A missing number comes last either way.
  sorted(rows) {
    const order = this.order(), sign = order[0] === "-" ? -1 : 1;
    const column = this.view.columns.find(each => each.name === order.slice(1));
    this.headings.forEach((heading, index) =>
      heading.setAttribute("aria-sort", this.view.columns[index] !== column ? "none" : sign > 0 ? "ascending" : "descending"),
    );
    if (!column) return rows;
    const keys = new Float64Array(this.view.size);
    if (column.isText) {
      column.ranks ??= [...column.texts.keys()].sort((a, b) => byName(column.texts[a], column.texts[b]))
        .reduce((ranks, code, rank) => ((ranks[code] = rank), ranks), new Int32Array(column.texts.length));
    }
    for (const row of rows) {
      const value = column.isText ? column.ranks[column.codes[row]] : this.data.value(column, row);
      keys[row] = value === null ? Number.MAX_VALUE : sign * value;
    }
    return [...rows].sort((a, b) => keys[a] - keys[b]);
  }

  drawMore() {
    const first = this.body.rows.length;
    this.body.append(...this.shown.slice(first, first + ROWS_AT_A_TIME).map(row => this.row(row)));
    const left = this.shown.length - this.body.rows.length;
    this.box.dataset.more = left ? `${counted(left, "more row")}: scroll, sort or filter to see them` : "";
  }

  row(row) {
    const { choice, columns } = this.view, isChosen = choice && state.get(choice) === String(row);
    const cells = columns.map((column, index) => {
      const text = this.data.text(column, row), whole = column.whole?.[column.codes[row]];
      const share = ["time_pct", "busy_pct"].includes(column.name) && `--share: ${this.data.value(column, row)}%`;
      const classes = { share, text: column.isText, wraps: text.length > 12, long: text.length > 18, absent: text === "-" };
      const parts = text.split(/(.{1,6}:\d+)$/).map((part, at) => (at % 2 ? element("span", { class: "whole" }, part) : part));
      const name = choice && !index ? element("button", { "aria-pressed": String(isChosen) }, ...parts) : element("span", {}, ...parts);
      const more = whole && element("details", {}, element("summary", {}, "whole name"), whole);
      const kinds = Object.keys(classes).filter(each => classes[each]).join(" ");
      return element("td", { class: kinds, style: share, "data-heading": column.heading }, name, more);
    });
    // Selecting a name to copy it is no choice.
    const choose = event => event.target.closest("details") || getSelection().type === "Range" || state.choose(choice, row);
    return element("tr", { "data-row": row, class: choice && (isChosen ? "choice chosen" : "choice"), onclick: choice ? choose : null }, ...cells);
  }
}
