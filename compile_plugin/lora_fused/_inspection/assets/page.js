// Builds the page. Only the chosen place is drawn, so a large model costs little.

const report = JSON.parse(document.getElementById("content").textContent);
const LINES_AT_ONCE = 400;
const filter = { words: [], family: "all" };
let shownPlaces = [];
const byId = (id) => document.getElementById(id);

// Strings become text nodes, never markup.
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

function matches(...texts) {
  const text = texts.join(" ").toLowerCase();
  return filter.words.every((word) => text.includes(word));
}

function diffView(lines) {
  const view = element("pre"), more = element("button"), kinds = { "-": "removed", "+": "added", "@": "skipped" };
  let shown = 0;
  more.onclick = () => {
    const next = lines.slice(shown, (shown += LINES_AT_ONCE));
    more.before(...next.map((line) => element("div", kinds[line[0]], `${line[0]} ${line.slice(1)}`)));
    more.textContent = `Show more of the other ${lines.length - shown} lines`;
    more.hidden = shown >= lines.length;
  };
  view.append(more);
  more.click();
  return view;
}

function side(title, boxes, code) {
  const calls = boxes.filter((box) => !["input", "weight"].includes(box.kind)).length;
  const heading = element("h3", "", `${title}: ${calls} call${calls === 1 ? "" : "s"}`);
  return element("div", "", heading, element("div", "canvas", drawGraph(boxes, byId("views").checked)), diffView(code));
}

function showPlace() {
  const place = shownPlaces[byId("place").selectedIndex], drawing = report.drawings[place.drawing];
  byId("facts").replaceChildren(element("code", "", place.line), place.error && `, error ${place.error}`);
  byId("sides").replaceChildren(side("Before", drawing.before, drawing.removed), side("After", drawing.after, drawing.added));
}

function choose(view) {
  for (const other of byId("rows").children) other.setAttribute("aria-current", other === view);
  byId("chosen").hidden = !view;
  if (!view) return;
  shownPlaces = view.places;
  byId("meaning").textContent = view.meaning;
  byId("place").replaceChildren(...shownPlaces.map((place) => element("option", "", place.name)));
  showPlace();
}

function rowView(row) {
  const count = element("span");
  const view = element("button", row.failed ? "row failed" : "row",
    element("code", "", row.where), count, element("span", "", `${row.family}: `, element("code", "", row.op)),
    ...[row.implementation, row.failed ? `${row.error}, a mismatch` : row.error || "\u2013", row.detail]
      .map((text) => element("span", "", text)));
  view.meaning = row.meaning;
  view.onclick = () => {
    choose(view);
    byId("place").scrollIntoView({ block: "nearest" });
  };
  view.update = () => {
    view.places = row.places.filter((place) =>
      matches(row.family, row.op, row.implementation, row.detail, place.path, place.name, place.line));
    if (!view.places.length && matches(row.where)) view.places = row.places;
    count.textContent = view.places.length;
    view.hidden = !view.places.length || !["all", row.family].includes(filter.family);
  };
  return view;
}

function graphView({ title, diff }) {
  const view = element("details", "", element("summary", "", title));
  const fill = () => view.append(diff.length ? diffView(diff) : element("p", "", "Nothing in it was rewritten."));
  view.addEventListener("toggle", fill, { once: true });
  return view;
}

function noteView(note) {
  const facts = [["In", note.where.join("\n")], ["At", note.source_line], ["Try", note.advice]];
  const list = element("dl", "", ...facts.filter(([, text]) => text).flatMap(([title, text]) =>
    [element("dt", "", title), element("dd", "", title === "Try" ? text : element("code", "", text))]));
  const view = element("div", "note", element("b", "", `${note.title}: `), note.reason, list);
  view.update = () => {
    // A graph break belongs to no family, and may hide any.
    const isOfFamily = !note.family || ["all", note.family].includes(filter.family);
    view.hidden = !isOfFamily || !matches(note.title, note.reason, ...facts.map(([, text]) => text), note.paths.join(" "));
  };
  return view;
}

function applyFilter() {
  filter.words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  for (const button of byId("families").children) button.setAttribute("aria-pressed", button.value === filter.family);
  const none = { rows: "Nothing was rewritten.", notes: "Nothing was declined, and Dynamo had no graph break or recompile." };
  for (const [id, message] of Object.entries(none)) {
    const views = [...byId(id).children], empty = byId(id).nextElementSibling;
    for (const view of views) view.update();
    empty.hidden = views.some((view) => !view.hidden);
    empty.textContent = views.length ? "Nothing here matches." : message;
  }
  const first = (wanted) => document.querySelector(`.row${wanted}:not([hidden])`);
  choose(first('[aria-current="true"]') ?? first(".failed") ?? first(""));
}

function familyButton([family, count]) {
  const button = element("button", "", `${family} ${count}`);
  button.value = family;
  button.onclick = () => {
    filter.family = family;
    applyFilter();
  };
  return button;
}

const total = Object.values(report.counts).reduce((sum, count) => sum + count, 0);
byId("headline").textContent = report.headline;
byId("subject").textContent = report.subject;
byId("findings").append(...report.findings.map((finding) =>
  element("div", `finding ${finding.mood}`, element("b", "", finding.title), finding.text)));
byId("families").append(...Object.entries({ all: total, ...report.counts }).map(familyButton));
byId("rows").append(...report.rows.map(rowView));
byId("notes").append(...report.notes.map(noteView));
byId("graphs").append(...report.graphs.map(graphView));
byId("whole").hidden = !report.graphs.length;
byId("search").oninput = applyFilter;
if (report.notes.length) byId("rewritten").before(byId("left")); // what needs attention goes first
byId("place").onchange = byId("views").onchange = showPlace;
applyFilter();
