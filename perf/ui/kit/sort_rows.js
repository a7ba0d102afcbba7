// Clicking a heading of one of report.py's tables sorts its rows. Cells without a number go last.
document.body.onclick = ({ target }) => {
  const heading = target.closest("table.rows th");
  if (!heading) return;
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of heading.parentElement.cells) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";

  const text = (row) => row.cells[heading.cellIndex].textContent;
  const number = (row) => parseFloat(text(row).replace(/[,≈]/g, "").replace("−", "-"));
  const byNumber = (a, b) => isNaN(number(a)) - isNaN(number(b)) || sign * (number(a) - number(b));
  const byText = (a, b) => sign * text(a).localeCompare(text(b), "en", { numeric: true });
  const body = heading.closest("table").tBodies[0];
  body.append(...[...body.rows].sort(heading.classList.contains("number") ? byNumber : byText));
};
