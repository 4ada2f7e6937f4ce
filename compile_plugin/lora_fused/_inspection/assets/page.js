// Builds the page. A row's drawings are made when it is opened, so a large model costs little.

const report = JSON.parse(document.getElementById("content").textContent);
const LINES_AT_ONCE = 400;
const filter = { words: [], family: "all" };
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

function side(title, boxes) {
  const calls = boxes.filter((box) => box.kind !== "input").length;
  const heading = element("h3", "", `${title}: ${calls} call${calls === 1 ? "" : "s"}`);
  return element("div", "", heading, element("div", "canvas", drawGraph(boxes)));
}

function placesView(places) {
  const picker = element("select", "", ...places.map((place) => element("option", "", place.name)));
  const facts = element("span"), body = element("div");
  picker.setAttribute("aria-label", "Place");
  picker.onchange = () => {
    const place = places[picker.selectedIndex], drawing = report.drawings[place.drawing];
    facts.replaceChildren(element("code", "", place.line), place.error && `, error ${place.error}`);
    body.replaceChildren(
      element("div", "sides", side("Before", drawing.before), side("After", drawing.after)),
      element("h3", "", "The same as code"),
      diffView(drawing.diff),
    );
  };
  picker.onchange();
  return [element("div", "picker", picker, facts), body];
}

// `fill` is called on opening, and again if the filter changes while it is open.
function foldable(className, title, fill) {
  const detail = element("div", "detail");
  const view = element("details", className, element("summary", "", ...title), detail);
  view.refill = () => detail.replaceChildren(...(view.open && !view.hidden ? fill() : []));
  view.ontoggle = view.refill;
  return view;
}

function rowView(row) {
  const found = () => row.places.filter((place) =>
    matches(row.where, row.family, row.op, row.implementation, row.detail, place.path, place.name, place.line));
  const count = element("span");
  const title = [
    element("span", "where", row.where), count, element("span", "", `${row.family}: `, element("code", "", row.op)),
    ...[row.implementation, row.failed ? `${row.error}, a mismatch` : row.error || "\u2013", row.detail]
      .map((text) => element("span", "", text)),
  ];
  const view = foldable(row.failed ? "row failed" : "row", title, () => placesView(found()));
  view.update = () => {
    count.textContent = found().length;
    view.hidden = !found().length || !["all", row.family].includes(filter.family);
    view.refill();
  };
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
byId("graphs").append(...report.graphs.map((graph) =>
  foldable("", [graph.title], () => [graph.diff.length ? diffView(graph.diff) : "Nothing in it was rewritten."])));
byId("whole").hidden = !report.graphs.length;
byId("search").oninput = applyFilter;
// What needs the reader's attention goes first.
if (report.notes.length) byId("rewritten").before(byId("left"));
(document.querySelector(".row.failed") ?? document.querySelector(".row"))?.setAttribute("open", "");
applyFilter();
