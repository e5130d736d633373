// The trace's ledger, narrowed by the reader's choices and summed for each panel.

const ratio = (above, below, scale = 1) => (below ? (above * scale) / below : null);
const isLooseBound = sum => sum("bounded_ns") > 0 && sum("ideal_ns") > sum("rated_ns");
const speaksFor = (sum, name) => (2 * sum(name) >= sum("duration_ns") ? sum(name) : 0);

// The columns that are more than a sum. These match reports/views/grouping.py, which a test checks.
const MEASURES = {
  flops: sum => (sum("unknown_ns") && !sum("flops") ? null : sum("flops")),
  time_pct: (sum, ledger) => ratio(sum("duration_ns"), ledger.whole, 100),
  busy_pct: (sum, ledger) => ratio(sum("busy_ns"), ledger.wall, 100),
  tflops: sum => (isLooseBound(sum) ? null : ratio(sum("flops"), sum("math_ns"), 1e-3)),
  tflops_with_helpers: sum => (isLooseBound(sum) ? null : ratio(sum("flops"), sum("call_ns"), 1e-3)),
  peak_pct: sum =>
    isLooseBound(sum) || sum("rated_ns") !== sum("math_ns") ? null : ratio(sum("ideal_ns"), sum("rated_ns"), 100),
  bytes: sum => (speaksFor(sum, "bytes_ns") ? sum("bytes") : null),
  gbs: sum => ratio(sum("bytes"), speaksFor(sum, "bytes_ns")),
  bandwidth_pct: sum => ratio(sum("streaming_ns"), speaksFor(sum, "streamed_ns"), 100),
  bound_pct: sum => ratio(sum("bound_ns"), speaksFor(sum, "judged_ns"), 100),
  uncounted_us: sum => sum("unknown_ns") / 1000,
};

class Ledger {
  constructor(data) {
    Object.assign(this, data);
    this.all = [...data.amounts.duration_ns.keys()];
    this.whole = data.amounts.duration_ns.reduce((total, each) => total + each, 0);
    this.columns = {};
    this.choices = {};
  }

  // An amount that is either a row's whole time or nothing comes as text, with a digit for each row.
  amount(name) {
    const given = this.amounts[name], time = this.amounts.duration_ns;
    const isText = typeof given === "string";
    return (this.columns[name] ??= new Float64Array(isText ? time.map((each, row) => each * given[row]) : given));
  }

  // `rowsOf` turns a value in the address into a test of rows and a name, or gives nothing for a value that is stale.
  addChoice(by, rowsOf) {
    this.choices[by] = rowsOf;
  }

  chosen() {
    return Object.entries(this.choices).flatMap(([by, rowsOf]) => {
      const choice = state.get(by) !== null && rowsOf(state.get(by));
      return choice ? [{ by, ...choice }] : [];
    });
  }

  // A panel is not narrowed by its own choice, so that the reader can still make another.
  rows(butFor) {
    const choices = this.chosen().filter(choice => choice.by !== butFor);
    return choices.reduce((rows, choice) => rows.filter(choice.holds), this.all);
  }

  // The groups that still have rows, and for each of them a function that gives its sums.
  summed(groupOf, size, rows) {
    const sums = {}, present = new Uint8Array(size), groups = [];
    for (const row of rows) if (groupOf[row] >= 0) present[groupOf[row]] = 1;
    present.forEach((is, group) => is && groups.push(group));
    const column = name => {
      const totals = new Float64Array(size), amounts = this.amount(name);
      for (const row of rows) if (groupOf[row] >= 0) totals[groupOf[row]] += amounts[row];
      return totals;
    };
    return { groups, of: group => name => (sums[name] ??= column(name))[group] };
  }

  measure(name, sum) {
    if (name in MEASURES) return MEASURES[name](sum, this);
    return name.endsWith("_us") ? sum(name.slice(0, -2) + "ns") / 1000 : sum(name);
  }

  // What a table needs of one of the views.
  source(view) {
    const grouping = this.groupings[view.grouping], names = view.columns.filter(column => column.texts);
    const nameOf = group => names.map(column => column.texts[column.codes[group]]).filter(text => text !== "-");
    if (view.choice) {
      this.addChoice(view.choice, text => +text < grouping.size && {
        name: nameOf(+text).slice(0, 3).join(" "),
        holds: row => grouping.of[row] === +text,
      });
    }
    let last = {};
    return () => {
      const key = JSON.stringify(Object.keys(this.choices).map(by => by !== view.choice && state.get(by)));
      if (key !== last.key) last = { key, sums: this.summed(grouping.of, grouping.size, this.rows(view.choice)) };
      const { sums } = last;
      const value = (column, group) => (column.texts ? null : this.measure(column.name, sums.of(group)));
      const sign = sum => (sum("unknown_ns") ? ">= " : sum("bounded_ns") ? "<= " : "");
      const text = (column, group) => {
        if (column.texts) return column.texts[column.codes[group]];
        const number = value(column, group);
        if (number === null) return "-";
        return (column.name === "flops" && number ? sign(sums.of(group)) : "") + FORMATS[column.format](number * column.factor);
      };
      return { rows: sums.groups, value, text, sums, nameOf };
    };
  }
}
