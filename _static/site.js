// Lets a plot open at full size, marks what scrolls sideways, and names bare controls.
(() => {
  for (const plot of document.querySelectorAll("img.sphx-glr-single-img, img.sphx-glr-multi-img")) {
    const link = Object.assign(document.createElement("a"), { href: plot.src, title: "Enlarge" });
    link.className = "enlarge";
    plot.replaceWith(link);
    link.append(plot);
  }

  document.querySelector("figure.plot > a")?.classList.add("enlarge");

  // The theme and the gallery leave these without a name that a screen reader can say.
  for (const toggle of document.querySelectorAll(".bd-links summary")) {
    toggle.ariaLabel = `Pages under ${toggle.closest("li").querySelector("a").textContent}`;
  }
  for (const link of document.querySelectorAll(".sphx-glr-thumbcontainer a")) {
    link.ariaLabel = link.textContent;
  }

  // Sphinx sets a long signature as a list that has no terms.
  for (const part of document.querySelectorAll(".sig dl, .sig dd")) part.role = "none";

  const watcher = new ResizeObserver((entries) => {
    for (const { target } of entries) {
      const scrolls = target.scrollWidth > target.clientWidth + 1;
      target.classList.toggle("scrolls", scrolls);
      if (scrolls) target.tabIndex = 0;
    }
  });
  for (const box of document.querySelectorAll(".pr-table, .tabular, .pst-scrollable-table-container")) {
    watcher.observe(box);
  }
})();
