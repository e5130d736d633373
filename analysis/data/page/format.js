// Numbers as people read them. These match reports/formatting.py, which a test checks.

const withCommas = text => text.replace(/^(-?\d+)/, digits => digits.replace(/\B(?=(\d{3})+$)/g, ","));

function significant(value) {
  if (!value) return "0";
  if (Math.abs(value) < 1e-4) return value.toExponential(2);
  return withCommas(value.toFixed(Math.max(0, 2 - Math.floor(Math.log10(Math.abs(value))))));
}

function scaled(value) {
  const power = Math.min(Math.floor(Math.log(Math.max(Math.abs(value), 1)) / Math.log(1000)), 6);
  return power ? `${significant(value / 1000 ** power)} ${"kMGTPE"[power - 1]}` : `${+value.toPrecision(3)} `;
}

function time(microseconds) {
  const size = Math.abs(microseconds), [unit, scale] = size >= 1e6 ? ["s", 1e6] : size >= 1e3 ? ["ms", 1e3] : ["µs", 1];
  return `${significant(Math.round(microseconds * 1000) / 1000 / scale)} ${unit}`;
}

const FORMATS = {
  time,
  significant,
  tally: value => withCommas(value.toFixed(0)),
  work: value => scaled(value).trim(),
  size: value => scaled(value) + "B",
  percent: value => (0 < value && value < 0.05 ? "<0.1%" : value.toFixed(1) + "%"),
  flopRate: tflops => scaled(tflops * 1e12) + "FLOP/s",
};

// Children are nodes or text, so a name from a trace never becomes markup.
function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else if (value != null && value !== false) node.setAttribute(name, value);
  }
  node.append(...children.filter(child => child != null && child !== false));
  return node;
}

const counted = (number, noun) => `${FORMATS.tally(number)} ${noun}${number === 1 ? "" : "s"}`;
