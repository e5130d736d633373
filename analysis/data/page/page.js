// Builds each section's panels from the page's data, and shows what the reader has chosen.

const data = JSON.parse(document.getElementById("data").textContent);
const ledger = data.ledger && new Ledger(data.ledger);
const linked = data.panels.filter(view => view.grouping);
const sources = Object.fromEntries(linked.map(view => [view.id, ledger.source(view)]));
const PANELS = {
  table: view => new Table(view, sources[view.id] ?? fixedSource(view)),
  tree: view => new Tree(view, ledger),
  series: view => new Series(view),
  categories: view => new Categories(view, ledger, sources),
  scatter: view => new Scatter(view, ledger, sources),
};

function goTo(id) {
  const section = document.getElementById(id);
  section.scrollIntoView();
  section.focus({ preventScroll: true });
}

function addChoices() {
  ledger.addChoice("finding", index => {
    const finding = ledger.findings[index];
    return finding?.rows && { name: finding.title, holds: row => finding.rows[row] === "1" };
  });
  const node = document.getElementById("chosen"), buttons = [...document.querySelectorAll("[data-by]")];
  const choicesOf = ({ dataset }) => ({ finding: ledger.findings[dataset.finding].rows ? dataset.finding : null, [dataset.by]: dataset.value });
  const isPressed = button => Object.entries(choicesOf(button)).every(([by, value]) => state.get(by) === value);
  for (const button of buttons) {
    button.onclick = () => {
      const none = Object.fromEntries(Object.keys(ledger.choices).map(by => [by, null]));
      state.set({ ...none, ...choicesOf(button) }, { isChoice: true });
      goTo(button.dataset.by === "finding" ? "category" : button.dataset.by);
    };
  }
  const clear = names => () => {
    state.set(Object.fromEntries(names.map(by => [by, null])), { isChoice: true });
    (node.querySelector("button") ?? document.querySelector("nav a")).focus({ preventScroll: true });
  };
  addEventListener("keydown", event => event.key === "Escape" && !event.target.value && !node.hidden && clear(Object.keys(ledger.choices))());
  const draw = () => {
    const chosen = ledger.chosen(), durations = ledger.amount("duration_ns");
    const ns = ledger.rows().reduce((total, row) => total + durations[row], 0);
    node.hidden = !chosen.length;
    node.replaceChildren(
      `Narrowed to ${time(ns / 1000)}, ${FORMATS.percent((100 * ns) / ledger.whole)} of the work's time:`,
      ...chosen.map(({ by, name }) => element("button", { class: "chip", title: `Remove ${by} ${name}`, onclick: clear([by]) }, `${by}: ${shortened(name, 40)} ✕`)),
      element("button", { class: "chip", onclick: clear(chosen.map(choice => choice.by)) }, "Show all"),
    );
    for (const button of buttons) button.setAttribute("aria-pressed", isPressed(button));
  };
  state.panels.push({ node: document.querySelector("header"), draw });
}

for (const [index, view] of data.panels.entries()) {
  const panel = PANELS[view.kind](view);
  document.querySelector(`[data-panel="${index}"]`).replaceWith(panel.node);
  state.panels.push(panel);
}
if (ledger) addChoices();
// The address holds the state, so the contents must not write to it.
for (const link of document.querySelectorAll("nav a")) {
  link.onclick = event => {
    event.preventDefault();
    goTo(link.hash.slice(1));
  };
}
const drawAll = () => state.panels.forEach(panel => panel.draw());
matchMedia("screen and (prefers-color-scheme: dark)").onchange = drawAll;
drawAll();
document.body.setAttribute("aria-busy", false);
