// Upgrades every <div class="comm-dump"> into a viewer for CommDebugMode's JSON dump.
// It needs comm_viewer_dump.js, loaded before or after. Text from a dump is never parsed as HTML.
(() => {
  "use strict";

  const PAGE = 100; // children listed at a time
  const FIRST_ROWS = 60; // rows opened when a dump is loaded
  const MOST_ROWS = 400; // rows opened by "Expand" or by a filter
  const MAX_BYTES = 500e6; // about the longest string that a browser can hold
  const INCLUSIVE = "Collective counts include submodules.";

  function el(tag, name, ...content) {
    const node = document.createElement(tag);
    if (name) node.className = `cv-${name}`;
    node.append(...content);
    return node;
  }

  function set(node, attributes) {
    for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
    return node;
  }

  const button = (label, onclick) =>
    Object.assign(el("button", "button", label), { type: "button", onclick });
  const number = (n) => n.toLocaleString("en-US");
  const plural = (n, noun) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;

  // What one row shows; `pattern` captures the filter's terms.
  function cells(item, pattern) {
    const text = (name, value) => {
      const parts = pattern ? value.split(pattern) : [value];
      return el("span", name, ...parts.map((part, i) => (i % 2 ? el("mark", "", part) : part)));
    };
    const label = el("div", "label", text("name", item.name), " ");
    if (item.type && item.type !== item.name) label.append(text("note", item.type), " ");
    if (item.kind === "group") {
      const [shown, all] = [item.shown.length, item.children.length];
      label.append(el("span", "count", (shown < all ? `${number(shown)} of ` : "") + number(all)));
    }
    const tags = (item.tags ?? []).map(([key, value]) =>
      el("span", "tag", text("key", key), " ", text("placement", value), " "),
    );
    if (item.mesh) tags.push(text("key", item.mesh));
    if (tags.length) label.append(el("span", "tags", ...tags));

    const columns = (item.collectives ?? []).map(([phase, counts]) => {
      const chips = counts.map(([name, count]) => {
        const short = text("", name.split(".").pop());
        const chip = el("span", "chip", el("span", "phase", `${phase} `));
        chip.append(el("b", "", number(count)), " ", short, " ");
        return set(chip, { title: name });
      });
      return el("div", phase, ...chips);
    });
    return [item.title ? set(label, { title: item.title }) : label, ...columns];
  }

  // An ARIA tree kept as a flat list of the visible rows, so closed branches cost no DOM.
  class Tree {
    constructor() {
      this.node = set(el("div", "tree"), { role: "tree", "aria-label": "Modules" });
      this.items = new WeakMap();
      this.node.addEventListener("keydown", (event) => this.key(event));
      this.node.addEventListener("focusin", (event) => this.makeCurrent(event.target));
      this.node.addEventListener("click", (event) => {
        const row = event.target.closest(".cv-row");
        // A drag that selects a name to copy is not a request to fold the row.
        const selecting = event.detail === 1 && !getSelection().isCollapsed;
        if (row && !(selecting && row.contains(getSelection().anchorNode))) this.activate(row);
      });
    }

    // Draws `root`, opening the items that `wanted` accepts until `budget` rows are used.
    // Returns whether all of them fitted.
    show(root, wanted, budget, depthFirst = false) {
      this.open = new Set();
      let fitted = true;
      for (const todo = [root]; todo.length; ) {
        const item = todo.shift();
        if (!item.shown.length || (item !== root && !wanted(item))) continue;
        const page = item.shown.slice(0, PAGE);
        // The top levels may pass the budget, or a wide model would show only its own name.
        const alone = !todo.length && this.open.size < 3;
        if (page.length > budget && !alone) {
          fitted = false;
          if (depthFirst) break;
          continue;
        }
        budget -= page.length;
        this.open.add(item);
        todo[depthFirst ? "unshift" : "push"](...page);
      }
      this.node.replaceChildren(...this.rows({ shown: [root] }, 1, 0));
      this.makeCurrent(this.node.firstChild);
      return fitted;
    }

    // One page of `parent`'s children from `start`, each followed by its open descendants.
    rows(parent, level, start) {
      const total = parent.shown.length;
      const rows = parent.shown.slice(start, start + PAGE).flatMap((item, i) => {
        const row = this.row(item, level);
        set(row, { "aria-posinset": start + i + 1, "aria-setsize": total });
        return this.open.has(item) ? [row, ...this.rows(item, level + 1, 0)] : [row];
      });
      const left = total - start - PAGE;
      if (left > 0) {
        const name = `Show ${Math.min(left, PAGE)} more (${number(left)} left)`;
        rows.push(this.row({ kind: "more", name, shown: [], parent, start: start + PAGE }, level));
      }
      return rows;
    }

    row(item, level) {
      const row = el("div", `row cv-${item.kind}`, ...cells(item, item.text && this.pattern));
      set(row, { role: "treeitem", tabindex: -1, "aria-level": level });
      if (item.shown.length) row.setAttribute("aria-expanded", this.open.has(item));
      row.style.setProperty("--cv-depth", level - 1);
      this.items.set(row, item);
      return row;
    }

    level(row) {
      return row ? Number(row.getAttribute("aria-level")) : 0;
    }

    makeCurrent(row) {
      if (!this.items.has(row)) return;
      if (this.current) this.current.tabIndex = -1;
      this.current = row;
      row.tabIndex = 0;
    }

    activate(row) {
      const [item, level] = [this.items.get(row), this.level(row)];
      if (item.kind === "more") {
        const rows = this.rows(item.parent, level, item.start);
        row.replaceWith(...rows);
        rows[0].focus();
      } else if (item.shown.length) {
        if (this.open.delete(item)) {
          while (this.level(row.nextSibling) > level) row.nextSibling.remove();
        } else {
          this.open.add(item);
          row.after(...this.rows(item, level + 1, 0));
        }
        row.setAttribute("aria-expanded", this.open.has(item));
      }
    }

    key(event) {
      if (event.altKey || event.ctrlKey || event.metaKey) return;
      const row = this.current;
      const expanded = row.getAttribute("aria-expanded");
      const toParent = () => {
        let above = row;
        while (this.level(above) >= this.level(row)) above = above.previousSibling;
        above?.focus();
      };
      const action = {
        ArrowDown: () => row.nextSibling?.focus(),
        ArrowUp: () => row.previousSibling?.focus(),
        ArrowRight: () => {
          if (expanded === "true") row.nextSibling.focus();
          if (expanded === "false") this.activate(row);
        },
        ArrowLeft: () => (expanded === "true" ? this.activate(row) : toParent()),
        Home: () => this.node.firstChild.focus(),
        End: () => this.node.lastChild.focus(),
        Enter: () => this.activate(row),
        " ": () => this.activate(row),
      }[event.key];
      if (!action) return;
      event.preventDefault();
      // Sphinx turns the page on the left and right arrows when navigation_with_keys is set.
      event.stopPropagation();
      action();
    }
  }

  function upgrade(host) {
    const { BadDump, decode, filter, load } = window.CommDump;
    const tree = new Tree();
    let root, builtIn, timer;
    let latest = 0;

    const picker = set(el("input"), { type: "file", hidden: "" });
    const source = el("span", "source", "No dump open");
    const back = button("Back to this page's dump", () => {
      latest += 1;
      display(builtIn, "This page's dump");
      choose.focus();
    });
    const choose = button("Open a dump…", () => picker.click());
    const search = set(el("input", "filter"), {
      type: "search",
      placeholder: "Filter: name, collective, operation, phase",
      "aria-label": "Filter by module name, type, collective, placement, operation or phase",
      spellcheck: false,
    });
    const hasModules = (item) => item.shown.some((child) => child.kind === "module");
    const expand = button("Expand", () => draw(() => true, MOST_ROWS));
    const collapse = button("Collapse", () => draw(() => false, 0));
    const tools = el("div", "bar", search, expand, collapse);
    const error = set(el("div", "error"), { role: "alert" });
    const status = set(el("span", "status"), { role: "status" });
    const titles = ["Module", "Forward", "Backward"].map((title) => el("span", "", title));
    const head = set(el("div", "head", ...titles), { "aria-hidden": true });
    const scroller = el("div", "scroll", head, tree.node);
    const empty = el("div", "empty");
    const hint = el("span", "hint", "Drop a file here; it stays in your browser.");

    // Filters and redraws. Without arguments it opens the matches, or else the top modules.
    function draw(wanted, budget) {
      clearTimeout(timer);
      const terms = search.value.toLowerCase().split(/\s+/).filter(Boolean);
      const escaped = (letter) => letter.replace(/[\\^$.*+?()[\]{}|]/, "\\$&");
      const spelt = (term) => [...(term.replace(/[-_]/g, "") || term)].map(escaped).join("[-_]?");
      const literal = terms.map(spelt);
      tree.pattern = terms.length ? new RegExp(`(${literal.join("|")})`, "i") : null;
      let { found, counts } = filter(root, terms);
      const loosely = !found && terms.length > 1;
      if (loosely) ({ found, counts } = filter(root, terms, "some"));
      let fitted = true;
      if (wanted) fitted = tree.show(root, wanted, budget);
      else if (!terms.length) tree.show(root, hasModules, FIRST_ROWS);
      else if (found) fitted = tree.show(root, (item) => item.leadsToMatch, MOST_ROWS, true);

      const kinds = Object.keys(counts).filter((kind) => counts[kind]);
      const tally = kinds.map((kind) => plural(counts[kind], kind)).join(", ") || "none";
      const rest = fitted ? "" : " Some rows stay closed.";
      const note = terms.length ? `Matches${loosely ? " of any word" : ""}: ${tally}.` : `${tally}. ${INCLUSIVE}`;
      status.textContent = note + rest;
      empty.replaceChildren(`Nothing matches “${search.value.trim()}”.`);
      empty.hidden = found;
      scroller.hidden = !found;
      scroller.scrollTop = 0;
    }

    function display(item, name) {
      root = item;
      source.textContent = name;
      error.textContent = search.value = "";
      tools.hidden = false;
      back.hidden = !builtIn || item === builtIn;
      draw();
    }

    function fail(name, cause) {
      error.textContent = `${name} ${cause instanceof BadDump ? cause.message : "cannot be read"}.`;
      error.scrollIntoView({ block: "center" });
    }

    async function open(file) {
      const turn = ++latest; // a slow read must not replace a later choice
      try {
        if (file.size > MAX_BYTES) throw new BadDump("is too large; try a lower noise_level");
        const buffer = await file.arrayBuffer();
        if (turn === latest) display(load(decode(buffer)), file.name);
      } catch (cause) {
        if (turn === latest) fail(file.name, cause);
      }
    }

    picker.onchange = () => {
      if (picker.files.length) open(picker.files[0]);
      picker.value = ""; // so that choosing the same file again reads it again
    };
    search.oninput = () => {
      clearTimeout(timer);
      timer = setTimeout(draw, 120);
    };
    search.onkeydown = (event) => {
      if (event.isComposing || (event.key !== "ArrowDown" && event.key !== "Enter")) return;
      event.preventDefault();
      draw();
      tree.current.focus();
    };

    const zone = "dropAnywhere" in host.dataset ? document.documentElement : host;
    for (const type of ["dragenter", "dragover", "dragleave", "drop"]) {
      zone.addEventListener(type, (event) => {
        const { types, files } = event.dataTransfer;
        if (!types.includes("Files")) return;
        event.preventDefault();
        host.classList.toggle("cv-dragging", type === "dragenter" || type === "dragover");
        if (type !== "drop") return;
        if (files.length > 1) error.textContent = "Drop one file at a time.";
        else if (files.length) open(files[0]);
      });
    }

    tools.hidden = scroller.hidden = back.hidden = true;
    const call = el("span", "call", 'comm_mode.generate_json_dump("dump.json")');
    empty.append(el("b", "", "Drop a CommDebugMode dump here"), "Write one with", call);
    host.classList.add("cv", "tex2jax_ignore", "mathjax_ignore");
    const top = el("div", "bar", source, back, choose, picker);
    host.replaceChildren(top, tools, error, scroller, empty, el("div", "foot", status, hint));
    try {
      if (host.dataset.dump) display((builtIn = load(host.dataset.dump)), "This page's dump");
    } catch (cause) {
      fail("This page's dump", cause);
    }
  }

  const start = () => document.querySelectorAll("div.comm-dump:not(.cv)").forEach(upgrade);
  if (window.CommDump && document.readyState !== "loading") start();
  else document.addEventListener("DOMContentLoaded", start);
})();
