// The pictures, drawn by Chart.js. A table beside each has the same figures for the keyboard and for screen readers.

const CELLS = [40, 20], MANY_BARS = 150;
const themed = name => getComputedStyle(document.body).getPropertyValue(`--${name}`);
const inTheme = colour => (colour === "#000000" ? themed("text") : colour);
const shortened = (text, room = 48) => (text.length > room ? text.slice(0, room - 1) + "…" : text);

class Picture {
  constructor(view) {
    this.view = view;
    this.canvas = element("canvas", { role: "img", "aria-label": `${view.title}. ${view.about}` });
    this.note = element("span");
    const caption = element("figcaption", {}, element("b", {}, view.title), " ", view.about, " ", this.note);
    this.frame = element("div", { class: "frame" }, this.canvas);
    this.node = element("figure", {}, caption, this.frame);
  }

  // `choose` gets the point or bar under a click.
  show(type, data, { scales, tooltip, choose, ...options }) {
    Object.assign(Chart.defaults, { color: themed("muted"), borderColor: themed("rule") });
    const under = ([hit]) => hit && choose?.(data.datasets[hit.datasetIndex].data[hit.index], hit.index);
    const labels = { usePointStyle: true, boxWidth: 8, boxHeight: 8, color: themed("muted"), filter: item => item.text };
    const legend = { display: data.datasets.filter(each => each.label).length > 1, position: "bottom", labels };
    for (const scale of Object.values(scales)) {
      Object.assign(scale, { grid: { color: themed("rule") }, ticks: { color: themed("muted"), maxRotation: 0, ...scale.ticks } });
      scale.title = { display: Boolean(scale.name), text: scale.name, color: themed("muted") };
    }
    const settings = {
      animation: false, maintainAspectRatio: false, scales, plugins: { legend, tooltip }, ...options,
      onClick: (_, hits) => setTimeout(under, 0, hits),
      onHover: (_, hits) => (this.canvas.style.cursor = choose && hits.length ? "pointer" : ""),
    };
    if (!this.chart) return void (this.chart = new Chart(this.canvas, { type, data, options: settings }));
    Object.assign(this.chart, { data, options: settings }).update();
  }
}

const withoutZeros = text => text.replace(/(\.\d*?)0+(?!\d)/, "$1").replace(/\.(?!\d)/, "");
const tick = format => value => withoutZeros(format === "percent" ? significant(value) + "%" : FORMATS[format](value));
const numberAxis = (format, more = {}) => ({ ticks: { maxTicksLimit: 6, autoSkipPadding: 12, callback: tick(format) }, ...more });

// Series over labels that no choice changes: steps, ranks, or two runs.
class Series extends Picture {
  draw() {
    const { labels, series, format, across, stacked, lines, axis } = this.view, asLines = lines || labels.length > MANY_BARS;
    if (across) this.frame.style.height = `${5 + labels.length * (stacked ? 1.6 : 0.6 + series.length)}rem`;
    const datasets = series.map(({ name, values, colour }) => ({
      label: name, data: values, backgroundColor: inTheme(colour), borderColor: inTheme(colour), maxBarThickness: 48,
      borderWidth: asLines ? 1.5 : 0, pointRadius: labels.length > MANY_BARS ? 0 : 3, spanGaps: true,
    }));
    const [along, amount] = across ? "yx" : "xy";
    this.show(asLines && !across ? "line" : "bar", { labels: labels.map(label => shortened(label, innerWidth > 800 ? 40 : 24)), datasets }, {
      indexAxis: along,
      interaction: { mode: "index", intersect: false, axis: along },
      scales: {
        [along]: { stacked, name: axis, ticks: { autoSkip: !across, autoSkipPadding: 16 } },
        [amount]: numberAxis(format, { stacked, beginAtZero: true }),
      },
      tooltip: {
        filter: item => item.raw !== null,
        callbacks: {
          title: ([item]) => item && `${axis ?? ""} ${labels[item.dataIndex]}`.trim(),
          label: item => `${item.dataset.label}: ${FORMATS[format](item.raw)}`,
        },
      },
    });
  }
}

// Busy time by category, which adds up with the idle time to the whole.
class Categories extends Picture {
  constructor(view, ledger, sources) {
    super(view);
    Object.assign(this, { ledger, source: sources.category });
  }

  draw() {
    const { rows, sums, nameOf } = this.source(), isNarrowed = this.ledger.chosen().some(choice => choice.by !== "category");
    const bars = rows.map(group => ({ group, y: nameOf(group)[0], x: sums.of(group)("busy_ns") / 1000 }));
    if (this.view.idle && !isNarrowed) bars.push({ y: this.view.idle.name, x: this.view.idle.us });
    bars.sort((a, b) => b.x - a.x);
    const chosen = state.get("category"), whole = bars.reduce((total, bar) => total + bar.x, 0);
    const colours = bars.map(({ group }) => themed(group == null || (chosen !== null && +chosen !== group) ? "grey" : "accent"));
    this.show("bar", { labels: bars.map(bar => bar.y), datasets: [{ data: bars, backgroundColor: colours, maxBarThickness: 32 }] }, {
      indexAxis: "y",
      interaction: { mode: "index", intersect: false, axis: "y" },
      scales: { x: numberAxis("time"), y: { ticks: { autoSkip: false } } },
      tooltip: { callbacks: { label: ({ raw }) => `${time(raw.x)}, ${FORMATS.percent((100 * raw.x) / whole)}` } },
      choose: bar => bar.group != null && state.choose("category", bar.group),
    });
  }
}

// Where each kind of scatter puts a shape, or nothing if the shape has no place in it.
const PLACES = {
  roofline: (sum, measure) => sum("bytes") > 0 && [sum("flops") / sum("bytes"), measure("tflops")],
  sizes: (sum, measure) => sum("products") > 0 && [Math.cbrt(sum("flops") / sum("products") / 2), measure("tflops")],
  bandwidth: (sum, measure) => !sum("call_ns") && [sum("bytes") / Math.max(sum("calls"), 1), measure("bandwidth_pct")],
};

class Scatter extends Picture {
  constructor(view, ledger, sources) {
    super(view);
    Object.assign(this, { ledger, source: sources.shape });
  }

  draw() {
    const { rows, sums, nameOf } = this.source(), { x, y, place } = this.view, all = [];
    for (const group of rows) {
      const sum = sums.of(group), at = PLACES[place](sum, name => this.ledger.measure(name, sum));
      if (at && at[0] > 0 && at[1] > 0) all.push({ group, x: at[0], y: at[1], ns: sum("duration_ns"), hidden: 0 });
    }
    const range = (axis, more) => [Math.min, Math.max].map(end => all.reduce((far, point) => end(far, point[axis]), end(...more)));
    const styles = this.view.styles, styleOf = point => this.view.styleOf?.[point.group] ?? 0;
    const used = [...new Set(all.map(styleOf))].sort((a, b) => a - b), peaks = used.map(index => styles[index].peak).filter(Boolean);
    const slope = this.view.bandwidth / 1000, ridges = slope ? peaks.map(peak => peak / slope) : [];
    const [xs, ys] = all.length ? [range("x", ridges), range("y", peaks)] : [[1, 10], [1, 10]];
    const points = this.thinned(all, xs, ys, styleOf), longest = Math.max(1, ...points.map(point => point.ns));
    const [left, right] = [xs[0] / 2, xs[1] * 2], chosen = state.get("shape");
    const datasets = used.flatMap(index => {
      const { name, colour, marker, peak } = styles[index], own = points.filter(point => styleOf(point) === index);
      const roof = [left, ...(slope ? [peak / slope] : []), right].map(each => ({ x: each, y: Math.min(peak, slope ? each * slope : peak) }));
      const shared = { borderColor: inTheme(colour), backgroundColor: inTheme(colour) + "b0" };
      return [
        {
          ...shared, label: name, data: own, pointStyle: marker, pointHitRadius: 3, pointHoverRadius: 9,
          pointRadius: own.map(point => (String(point.group) === chosen ? 12 : 3 + 5 * Math.sqrt(point.ns / longest))),
        },
        ...(peak ? [{ ...shared, data: roof, showLine: true, borderDash: [5, 4], borderWidth: 1, pointRadius: 0, pointHitRadius: 0, pointHoverRadius: 0 }] : []),
      ];
    });
    const merged = points.length < all.length ? `, drawn as ${counted(points.length, "point")} where they overlap` : "";
    this.note.textContent = all.length ? `${counted(all.length, "shape")}${merged}.` : "No shape has a place in it.";
    this.frame.style.visibility = all.length ? "" : "hidden";
    this.show("scatter", { datasets }, {
      parsing: false,
      interaction: { mode: "nearest", intersect: true },
      scales: {
        x: this.logarithmic(x, left, right),
        y: y.linear ? numberAxis(y.format, { name: y.name, min: 0 }) : this.logarithmic(y, ys[0] / 2, ys[1] * 1.5),
      },
      tooltip: {
        filter: (item, index) => !index && item.raw.group != null,
        callbacks: {
          title: ([item]) => item && nameOf(item.raw.group).slice(0, 2).map(text => shortened(text)),
          label: ({ raw, dataset }) => [
            dataset.label, `${FORMATS[y.format](raw.y)} for ${time(raw.ns / 1000)}`, `${FORMATS[x.format](raw.x)}: ${x.name}`,
            raw.hidden && `and ${counted(raw.hidden, "shorter shape")} at this spot`,
          ].filter(Boolean),
        },
      },
      choose: point => point.group != null && state.choose("shape", point.group),
    });
  }

  // Of many points in one small cell, the longest stands for all.
  thinned(all, xs, ys, styleOf) {
    if (all.length <= 500) return all;
    const chosen = Number(state.get("shape") ?? -1), cells = new Map();
    const along = (value, [low, high], cells) => Math.round((cells * Math.log(value / low)) / (Math.log(high / low) || 1));
    for (const point of all) {
      const cell = (styleOf(point) * 256 + along(point.x, xs, CELLS[0])) * 256 + along(point.y, ys, CELLS[1]), other = cells.get(cell);
      const longer = point.group === chosen || !other || (other.ns < point.ns && other.group !== chosen) ? point : other;
      longer.hidden = other ? other.hidden + 1 : 0;
      cells.set(cell, longer);
    }
    return [...cells.values()];
  }

  logarithmic({ name, format }, min, max) {
    const decades = Math.log10(max / min), digits = decades < 2 ? [1, 2, 5] : [1], stride = Math.ceil(decades / 5), ticks = [];
    for (let power = Math.floor(Math.log10(min)); 10 ** power <= max; power += stride) ticks.push(...digits.map(digit => digit * 10 ** power));
    const afterBuildTicks = scale => (scale.ticks = ticks.filter(value => min <= value && value <= max).map(value => ({ value })));
    return { type: "logarithmic", name, min, max, afterBuildTicks, ticks: { callback: tick(format) } };
  }
}
