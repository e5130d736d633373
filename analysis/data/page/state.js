// What the reader has chosen, filtered and sorted. It lives in the address, so Back, Reload and links keep it.

const state = {
  values: new URLSearchParams(location.hash.slice(1)),
  panels: [],
  waiting: 0,

  get(name) {
    return this.values.get(name);
  },

  // A choice is a step that Back undoes. Typing and sorting are not.
  set(changes, { isChoice = false } = {}) {
    for (const [name, value] of Object.entries(changes)) {
      if (value == null || value === "") this.values.delete(name);
      else this.values.set(name, value);
    }
    try {
      history[isChoice ? "pushState" : "replaceState"](null, "", "#" + this.values);
    } catch {
      // A sandboxed frame has no address of its own.
    }
    if (isChoice) this.refresh();
  },

  choose(by, value) {
    this.set({ [by]: this.get(by) === String(value) ? null : value }, { isChoice: true });
  },

  // What is in view is drawn at once, and the rest one panel at a time.
  refresh() {
    clearTimeout(this.waiting);
    const isInView = panel => {
      const box = panel.node.getBoundingClientRect();
      return box.bottom > 0 && box.top < innerHeight;
    };
    const later = this.panels.filter(panel => !isInView(panel));
    const used = this.panels.findLast(panel => isInView(panel) && panel.node.matches(":hover, :focus-within"));
    // Panels change their height, and the one in use must stay under the pointer.
    const draw = panel => {
      const anchor = (used ?? this.panels.find(isInView))?.node, top = anchor?.getBoundingClientRect().top;
      panel.draw();
      const moved = anchor && anchor.getBoundingClientRect().top - top;
      if (moved) scrollBy(0, moved);
    };
    this.panels.filter(panel => !later.includes(panel)).forEach(draw);
    const next = () => {
      document.body.setAttribute("aria-busy", later.length > 0);
      if (later.length) this.waiting = setTimeout(() => (draw(later.shift()), next()));
    };
    next();
  },
};

addEventListener("popstate", () => {
  state.values = new URLSearchParams(location.hash.slice(1));
  state.refresh();
});
