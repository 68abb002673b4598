// Lets long lines of code and output wrap under a hanging indent, while a printed table scrolls.
(() => {
  const RULE = /^ *-{3,}( {2}-{3,})+$/;
  const LABEL = /^(Measured|Recorded|Modelled) /;
  const WIDTH = 79; // at which the library wraps a finding for a terminal

  const span = (className, ...content) => {
    const node = Object.assign(document.createElement("span"), { className });
    node.append(...content);
    return node;
  };

  // No token of Pygments' spans a line, so the newlines are all in the listing's own text nodes.
  function linesOf(pre) {
    const lines = [span("listing-line")];
    for (const node of [...pre.childNodes]) {
      const pieces = node.nodeType === Node.TEXT_NODE ? node.data.split(/(?<=\n)/) : [node];
      for (const piece of pieces) {
        lines.at(-1).append(piece);
        if ((piece.textContent ?? piece).endsWith("\n")) lines.push(span("listing-line"));
      }
    }
    return lines.filter((line) => line.textContent);
  }

  // Whether a finding's sentence goes on in the next line only because this one was full.
  const runsOn = (text, next) =>
    [text, next].every((each) => /^ {2}\S/.test(each)) &&
    text.length + 1 + next.trim().split(" ")[0].length > WIDTH;

  function asOutput(lines) {
    const texts = lines.map((line) => line.textContent.trimEnd());
    const blocks = [];
    for (let i = 0; i < lines.length; ) {
      let end = i + 1;
      if (RULE.test(texts[end] ?? "")) {
        while (texts[end] && !LABEL.test(texts[end])) end += 1;
        blocks.push(span("tabular", `${texts.slice(i, end).join("\n")}\n`));
      } else {
        while (runsOn(texts[end - 1], texts[end] ?? "")) end += 1;
        const whole = `  ${texts.slice(i, end).map((text) => text.trim()).join(" ")}\n`;
        blocks.push(end > i + 1 ? span("listing-line", whole) : lines[i]);
        // The copy button leaves out what has Pygments' class for a command's output.
        if (lines[i].querySelector(".go")) blocks.at(-1).classList.add("go");
      }
      i = end;
    }
    return blocks;
  }

  for (const pre of document.querySelectorAll(".bd-article div.highlight pre")) {
    const isOutput = pre.closest(".sphx-glr-script-out, .highlight-console");
    const blocks = isOutput ? asOutput(linesOf(pre)) : linesOf(pre);
    for (const block of blocks) {
      const [indent, comment] = block.textContent.match(/^ *(# )?/);
      const hanging = comment || isOutput ? 0 : 4;
      block.style.setProperty("--hang", `${indent.length + hanging}ch`);
    }
    pre.replaceChildren(...blocks);
  }
})();
