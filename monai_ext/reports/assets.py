"""The style sheet and the one script of a page, and the policy that lets nothing else load or run."""

import base64
import hashlib

STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2530; background: #fff; max-width: 1180px; margin: 2em auto;
  padding: 0 1em; overflow-wrap: break-word }
h1 { margin: 0 0 .2em; font-size: 1.8em; line-height: 1.2 }
h2 { margin: 1.6em 0 .6em; font-size: 1.35em; border-bottom: 1px solid #d5dbe1 }
h3 { margin: 1.4em 0 .4em; font-size: 1.05em }
p { margin: .5em 0 }
figcaption, small, .note { color: #56626e; font-size: 13px; font-weight: normal }
table { border-collapse: separate; border-spacing: 0; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: .25em 5px; text-align: left; border-bottom: 1px solid #e6eaee }
thead th { position: sticky; top: 0; background: #f3f5f7; vertical-align: bottom; font-size: 13px }
th button { all: unset; cursor: pointer; text-decoration: underline dotted #98a3ae }
th button:focus-visible { outline: 2px solid #1f6fb2 }
[aria-sort=ascending] button::after { content: "\\a0\\2191"; color: #1f6fb2 }
[aria-sort=descending] button::after { content: "\\a0\\2193"; color: #1f6fb2 }
.scroll { overflow: auto; max-height: 36em; border: 1px solid #e6eaee; border-radius: 4px;
  background: linear-gradient(to left, #fff 40%, #fff0) right / 40px 100% no-repeat local,
    linear-gradient(to left, #0004, #0000) right / 14px 100% no-repeat }
.scroll table { width: 100% }
.scroll td { white-space: nowrap } th[data-numeric], .n { text-align: right }
.scroll tbody tr:hover { background: #f3f8fd }
td svg { display: block }
.facts { width: 100% }
.facts th, .facts td { padding-left: 0; vertical-align: top }
.facts th { width: 1%; padding-right: 1em; white-space: nowrap; font-weight: 600 }
.facts td { white-space: pre-line; overflow-wrap: anywhere }
.facts small, .tiles b, .tiles > div > small, .warnings small { display: block }
.tiles { display: grid; grid-template-columns: repeat(auto-fill, minmax(168px, 1fr)); gap: .6em; margin: .8em 0 }
.tiles > div { padding: .5em .7em; background: #f3f5f7; border-radius: 4px }
.tiles b { font-size: 24px; line-height: 1.3 } .tiles b small { margin-left: .3em; font-size: 15px }
img { width: 100%; display: block }
figure { margin: 0; min-width: 0 }
.figures { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, var(--width)), 1fr)); gap: .8em;
  align-items: start }
.columns { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(100%, 480px), 1fr)); gap: 0 2em }
.case { margin-bottom: 1.4em } .named > p { margin: .1em 0 } .named { break-inside: avoid }
.case .figures { grid-template-columns: repeat(var(--across), 1fr); gap: 2px 4px; align-items: end;
  max-width: calc(var(--across) * 200px) }
.case figcaption { font-size: 12px } .case img { outline: 1px solid #0002 }
.case img.small { image-rendering: pixelated }
.case p { margin: .1em 0 } .key { display: inline-block; margin-right: .9em }
.key i { display: inline-block; width: .8em; height: .8em; margin-right: .3em; border-radius: 2px }
.warnings { max-height: 18em; overflow: auto; margin: 0; padding: 0; list-style: none }
.warnings li { margin-bottom: .3em; padding: .3em .7em; background: #fff8e6; border-left: 3px solid #e0a100;
  white-space: pre-line; overflow-wrap: anywhere }
.filter { display: flex; flex-wrap: wrap; gap: .4em 1.2em; align-items: center }
.filter [type=search] { flex: 0 1 22em; padding: .3em .5em; font: inherit } .filter output { color: #56626e }
.filtered > table { width: 100%; table-layout: fixed }
.filtered > table > thead th { z-index: 1; width: 7.5em } .filtered > table > thead th:first-child { width: 20% }
.filtered > table > thead th:last-child { width: auto; padding-left: 1.5em }
.filtered > table > tbody > tr > td { vertical-align: top; overflow-wrap: anywhere }
.filtered > table > tbody > tr > td:last-child { padding-left: 1.5em }
.marked > td:first-child { box-shadow: inset 3px 0 #e0a100; font-weight: 600 }
.filtered ul { margin: 0 0 .4em; padding-left: 1.1em } .filtered .scroll { margin: .3em 0 }
.filtered .case { margin: 0 } .cell { content-visibility: auto; contain-intrinsic-height: auto 1.45em }
.marked .cell { contain-intrinsic-height: auto 30em }
.filtered .case .figures { max-width: calc(var(--across) * 240px) }
summary { color: #1f6fb2; cursor: pointer }
@media (max-width: 480px) { .tiles { grid-template-columns: 1fr 1fr } .facts th { white-space: normal } }
@media print { .scroll, .warnings { max-height: none; overflow: visible } .case, figure { break-inside: avoid } }
"""

SCRIPT = """
const collator = new Intl.Collator("en", {numeric: true});
document.addEventListener("click", event => {
  const heading = event.target.closest("th");
  if (!heading || !heading.querySelector("button")) return;
  const body = heading.closest("table").tBodies[0], isNumeric = "numeric" in heading.dataset;
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  const keyed = Array.from(body.rows, row => {
    const text = row.cells[heading.cellIndex].textContent;
    return [isNumeric ? parseFloat(text.replace(/[,<]/g, "").replace("inf", "Infinity")) : text, row];
  });
  keyed.sort(([a], [b]) => isNumeric ? isNaN(a) - isNaN(b) || sign * (a - b) || 0 : sign * collator.compare(a, b));
  for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  body.replaceChildren();
  for (const [, row] of keyed) body.append(row);
});
document.addEventListener("input", event => {
  const box = event.target.closest(".filtered");
  const words = box.querySelector("[type=search]").value.toLowerCase().split(/\\s+/);
  const onlyMarked = box.querySelector("[type=checkbox]").checked, rows = box.querySelector("table").tBodies[0].rows;
  let shown = 0;
  for (const row of rows) {
    row.searched ??= [row.cells[0], row.cells[1], ...row.querySelectorAll("li, .scroll td:first-child")]
      .filter(part => !part.closest("details")).map(part => part.textContent).join(" ").toLowerCase();
    row.hidden = (onlyMarked && !row.matches(".marked")) || !words.every(word => row.searched.includes(word));
    shown += !row.hidden;
  }
  box.querySelector("output").value = `${shown} of ${rows.length}`;
});
document.addEventListener("toggle", ({target}) => {
  target.insertAdjacentHTML("beforeend", target.dataset.content ?? "");
  delete target.dataset.content;
}, true);
"""

_SCRIPT_HASH = base64.b64encode(hashlib.sha256(SCRIPT.encode()).digest()).decode()
POLICY = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{_SCRIPT_HASH}'"
