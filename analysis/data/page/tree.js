// The modules as a tree. A bar's length is the time of a module and all inside it, and its colour how near its bound that is.

const BOUND_COLOURS = ["#d55e00", "#e69f00", "#b8c4a0", "#56b4e9", "#0072b2"], MOST_CHILDREN = 100, OPEN_SHARE = 0.15;
const SUMMED = ["duration_ns", "bound_ns", "judged_ns", "flops", "math_ns", "ideal_ns", "rated_ns", "bounded_ns", "unknown_ns"];

class Tree {
  constructor(view, ledger) {
    Object.assign(this, { view, ledger, opened: new Map(), inFull: new Set() });
    const { of } = ledger.groupings.module, holds = (path, name) => name === path || name.startsWith(path + ".");
    ledger.addChoice("module", path => {
      const inside = view.paths.map((each, module) => holds(path, each) || holds(path, view.folded[module]));
      return inside.includes(true) && { name: path, holds: row => inside[of[row]] };
    });
    this.fold = element("input", { type: "checkbox", onchange: () => (state.set({ unfold: this.fold.checked ? null : 1, module: null }, { isChoice: true })) });
    const folds = view.paths.some((path, module) => path !== view.folded[module]);
    const steps = BOUND_COLOURS.map((colour, index) => element("span", { class: "swatch", style: `--colour: ${colour}` }, `${20 * index}–${20 * index + 20}%`));
    this.rows = element("div", { class: "tree" });
    this.node = element(
      "div", {},
      element("div", { class: "tools" }, folds && element("label", {}, this.fold, " Fold repeated layers"), element("span", { class: "legend" }, "Of its bound: ", ...steps)),
      this.rows,
    );
  }

  grown() {
    const { of, size } = this.ledger.groupings.module, sums = this.ledger.summed(of, size, this.ledger.rows("module"));
    const branch = (name, path) => ({ name, path, own: 0, children: new Map(), sums: Object.fromEntries(SUMMED.map(each => [each, 0])) });
    const root = branch("", ""), paths = this.fold.checked ? this.view.folded : this.view.paths;
    for (const module of sums.groups) {
      const sum = sums.of(module);
      let node = root;
      for (const part of [null, ...paths[module].split(".")]) {
        if (part !== null && !node.children.has(part)) node.children.set(part, branch(part, node === root ? part : `${node.path}.${part}`));
        node = part === null ? root : node.children.get(part);
        for (const name of SUMMED) node.sums[name] += sum(name);
      }
      node.own += sum("duration_ns");
    }
    return root;
  }

  draw() {
    const focused = this.rows.contains(document.activeElement) && document.activeElement.dataset.key;
    this.fold.checked = !state.get("unfold");
    const root = this.grown(), none = element("p", { class: "nothing" }, "Nothing here belongs to what you chose.");
    this.rows.replaceChildren(...(root.children.size ? this.children(root, 0, root.sums.duration_ns) : [none]));
    [...this.rows.querySelectorAll("button")].find(button => button.dataset.key === focused)?.focus({ preventScroll: true });
  }

  children(parent, depth, whole) {
    const all = [...parent.children.values()].sort((a, b) => b.sums.duration_ns - a.sums.duration_ns);
    const shown = this.inFull.has(parent.path) ? all : all.slice(0, MOST_CHILDREN);
    const rows = shown.flatMap(node => {
      let name = node.name;
      while (node.children.size === 1 && !node.own) name += "." + (node = [...node.children.values()][0]).name;
      const holdsChoice = state.get("module")?.startsWith(node.path + ".");
      const isOpen = this.opened.get(node.path) ?? (holdsChoice || node.sums.duration_ns > OPEN_SHARE * whole);
      return [this.row(node, name, depth, whole, isOpen), ...(isOpen ? this.children(node, depth + 1, whole) : [])];
    });
    const rest = () => (this.inFull.add(parent.path), this.draw());
    return shown.length === all.length ? rows : [...rows, element("button", { onclick: rest }, `Show ${all.length - shown.length} more`)];
  }

  row(node, name, depth, whole, isOpen) {
    const sum = each => node.sums[each], measure = each => this.ledger.measure(each, sum);
    const [bound, rate, isChosen] = [measure("bound_pct"), measure("tflops"), state.get("module") === node.path];
    const colour = bound === null ? "var(--grey)" : BOUND_COLOURS[Math.min(Math.floor(bound / 20), 4)];
    const facts = [time(measure("duration_us")), FORMATS.percent(measure("time_pct")), bound === null ? "no bound known" : `${bound.toFixed(0)}% of bound`];
    const own = node.children.size > 0 && node.own > 0 && `${time(node.own / 1000)} of it in its own code`;
    const toggle = node.children.size > 0 && element("button", {
      class: "toggle", "data-key": "+" + node.path, "aria-expanded": String(isOpen), "aria-label": `The modules inside ${node.path}`,
      onclick: () => (this.opened.set(node.path, !isOpen), this.draw()),
    });
    const choose = element("button", {
      class: "branch", "data-key": node.path, "aria-pressed": String(isChosen), onclick: () => state.choose("module", node.path),
      title: [node.path, ...facts, rate && FORMATS.flopRate(rate), own].filter(Boolean).join("\n"),
    },
      element("span", { class: "name" }, name),
      element("span", { class: "track" }, element("span", { style: `width: ${(100 * sum("duration_ns")) / (whole || 1)}%; background: ${colour}` })),
      ...facts.map(fact => element("span", { class: "fact" }, fact)),
    );
    return element("div", { class: isChosen ? "node chosen" : "node", style: `--depth: ${depth}` }, toggle || element("span", { class: "toggle" }), choose);
  }
}
