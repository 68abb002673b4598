// Reads a CommDebugMode JSON dump and turns it into the items of a tree. It touches no DOM.
// perfrecipes/comm/_dump/reading.py reads the same format in Python.
window.CommDump = (() => {
  "use strict";

  const MAX_DEPTH = 100;
  const INLINE_PARAMETERS = 4;
  const PHASES = ["forward", "backward"];
  const OPERATIONS = {
    operations_forward: ["Forward operations", "forward"],
    operations_backward: ["Backward operations", "backward"],
    operations_checkpointing: ["Recomputed operations", "recomputed"],
  };
  const PHASE_WORDS = [...PHASES, "recomputed"];

  // Its message completes a sentence that starts with the file's name.
  class BadDump extends Error {}

  function decode(buffer) {
    const [a, b] = new Uint8Array(buffer);
    let encoding = "utf-8";
    if ((a === 0xff && b === 0xfe) || (a && b === 0)) encoding = "utf-16le";
    if ((a === 0xfe && b === 0xff) || (a === 0 && b)) encoding = "utf-16be";
    try {
      // Streaming lets a file that ends inside a character count as cut off.
      return new TextDecoder(encoding, { fatal: true }).decode(buffer, { stream: true });
    } catch {
      throw new BadDump("is not a text file; if it is compressed, unpack it first");
    }
  }

  function parse(text) {
    if (!text.trim()) throw new BadDump("is empty");
    if (/^\s*Global\s*(\n|$)/.test(text)) {
      throw new BadDump("is CommDebugMode's text log; write the dump with generate_json_dump()");
    }
    let root;
    try {
      root = JSON.parse(text);
    } catch {
      const bare = text.replace(/"[^"\\]*(?:\\.[^"\\]*)*(?:"|\\?$)/gs, "").trimStart();
      const cut = bare[0] === "{" && bare.split("{").length > bare.split("}").length;
      throw new BadDump(cut ? "is cut off: it ends before its JSON does" : "is not valid JSON");
    }
    if (root?.traceEvents) throw new BadDump("is a profiler trace, not a CommDebugMode dump");
    if (!isModule(root)) {
      throw new BadDump('is not a CommDebugMode dump: it has no top-level "fqn" and "children"');
    }
    check(root, 0);
    return root;
  }

  const isText = (value) => typeof value === "string";
  const isList = (value = [], valid) => Array.isArray(value) && value.every(valid);
  const isPair = (second) => (value) =>
    Array.isArray(value) && value.length === 2 && isText(value[0]) && second(value[1]);
  const isModule = (value) => isText(value?.fqn) && "children" in value;
  const isOperation = (value) =>
    isText(value?.name) &&
    isText(value.device_mesh ?? "") &&
    isList(value.input_shape, isText) &&
    isList(value.input_sharding, isText);
  const LISTS = [
    ["children", isModule],
    ["parameters", isPair(isText)],
    ...PHASES.map((phase) => [`collectives_${phase}`, isPair(Number.isInteger)]),
    ...Object.keys(OPERATIONS).map((key) => [key, isOperation]),
  ];

  function check(node, depth) {
    if (depth > MAX_DEPTH) throw new BadDump("is nested too deeply to be a CommDebugMode dump");
    let bad = LISTS.find(([key, valid]) => !isList(node[key], valid))?.[0];
    if (!isText(node.module_type ?? "")) bad ??= "module_type";
    if (bad) {
      throw new BadDump(`is a damaged dump: "${bad}" of ${node.fqn.slice(0, 80)} is malformed`);
    }
    for (const child of node.children) check(child, depth + 1);
  }

  // "(Shard(dim=0),)" becomes "Shard(0)"; a tuple over several mesh axes stays one.
  const placement = (text) => text.replace(/^\((.*),\)$/, "$1").replaceAll("(dim=", "(");
  const shape = (text) => text.replace(/^torch\.Size\((.*)\)$/, "$1");

  // Every item has a kind, a name, its children, and the lower-case text that the filter reads.
  // `inPhase` has that text for each phase in which the item communicates or runs.
  const searchable = (parts) => parts.flat(2).join(" ").toLowerCase();

  function operationItem(operation, phase) {
    const { name, input_shape: shapes = [], input_sharding: sharding = [] } = operation;
    const tags = shapes.map((text, i) => [shape(text), placement(sharding[i] ?? "")]);
    const text = searchable([name, tags, sharding]);
    const [mesh, inPhase] = [operation.device_mesh, { [phase]: text }];
    return { kind: "operation", name, tags, mesh, text, inPhase, children: [] };
  }

  function parameterItem([name, raw]) {
    const tags = [["", placement(raw)]];
    return { kind: "parameter", name, tags, text: searchable([name, tags, raw]), children: [] };
  }

  function moduleItem(node, parent) {
    const { fqn, parameters = [] } = node;
    const name = fqn.startsWith(`${parent}.`) ? fqn.slice(parent.length + 1) : fqn;
    const type = (node.module_type ?? "").replace(/^class '(?:.*\.)?(.*)'$/, "$1");
    const collectives = PHASES.map((phase) => [phase, node[`collectives_${phase}`] ?? []]);
    const inline = parameters.length <= INLINE_PARAMETERS ? parameters : [];
    const tags = inline.map(([key, raw]) => [key, placement(raw)]);
    const names = collectives.map(([, counts]) => counts.map(([collective]) => collective));

    const groups = Object.entries(OPERATIONS).map(([key, [title, phase]]) => [
      title,
      (node[key] ?? []).map((operation) => operationItem(operation, phase)),
    ]);
    if (inline !== parameters) groups.unshift(["Parameters", parameters.map(parameterItem)]);
    const children = groups
      .filter(([, items]) => items.length)
      .map(([title, items]) => ({ kind: "group", name: title, text: "", children: items }))
      .concat(node.children.map((child) => moduleItem(child, fqn)));

    const text = searchable([fqn, type, names, tags, inline]);
    const inPhase = {};
    for (const [i, phase] of PHASES.entries()) {
      if (names[i].length) inPhase[phase] = searchable([fqn, type, names[i], tags, inline]);
    }
    const title = `${fqn}\n${node.module_type ?? ""}`.trim();
    return { kind: "module", name, type, title, tags, collectives, text, inPhase, children };
  }

  // torch spells one collective as all_gather, allgather and all-gather.
  const bare = (text) => text.replace(/[-_]/g, "");

  // Sets each item's `shown` to the children to list, and counts the matching items by kind.
  // A match with no match below it keeps all its children, so that it can still be explored.
  function filter(root, terms, quantifier = "every") {
    const phases = terms.filter((term) => PHASE_WORDS.includes(term));
    const wanted = terms.filter((term) => !phases.includes(term)).map(bare);
    const holds = (text) => !wanted.length || wanted[quantifier]((term) => text.includes(term));
    const counts = { module: 0, operation: 0, parameter: 0 };
    function visit(item) {
      const kept = item.children.filter(visit);
      item.leadsToMatch = kept.length > 0;
      item.shown = item.leadsToMatch ? kept : item.children;
      const texts = phases.length
        ? phases.flatMap((phase) => item.inPhase?.[phase] ?? []).map(bare)
        : [(item.bare ??= bare(item.text))];
      const matches = item.kind !== "group" && texts.some(holds);
      if (matches) counts[item.kind] += 1;
      return matches || item.leadsToMatch;
    }
    return { found: visit(root), counts };
  }

  return { BadDump, decode, filter, load: (text) => moduleItem(parse(text), "") };
})();
