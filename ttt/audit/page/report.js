"use strict";
// Stored text reaches the page only through textContent and fillText. One page of rows is in the DOM at a time.

const PAGE = 100, LEFT = 84, LANE = 19;
const COLOURS = {
  "in force": "#1f6fd0", superseded: "#a86400", reverted: "#6b7685", quarantined: "#8a3fc4",
  refused: "#c92f2f", forgotten: "#1c2430", snapshot: "#15803d",
};
const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);

const visible = (text) =>
  text.replace(/[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g, (c) => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`);
const folded = (text) => [...text.normalize("NFKC")].map((c) => data.typed[c] ?? c).join("").toLowerCase().replace(/\s+/g, " ");
const stamp = (time) => new Date(time).toISOString().slice(0, 19).replace("T", " ");
const number = (count) => count.toLocaleString("en");
const percent = (share) => `${Number((100 * share).toPrecision(2))}%`;
const heatColour = (level) => `hsl(${48 - 48 * level} 90% ${84 - 52 * level}%)`;

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: visible(text), className });
}

function readEntries() {
  const notes = new Map(), texts = new Map(data.writes.map(({ id, text }) => [id, text]));
  for (const { id, sentence, by, newer } of data.superseded) {
    if (!notes.has(id)) notes.set(id, []);
    notes.get(id).push(
      sentence === newer ? `“${sentence}” is repeated by ${by}.`
      : `${sentence === texts.get(id) ? "Replaced" : `“${sentence}” is replaced`} by ${by}: “${newer}”`,
    );
  }
  const writes = data.writes.map((write) => ({
    ...write,
    status: write.quarantined ? "quarantined" : !write.in_force ? "reverted" : notes.has(write.id) ? "superseded" : "in force",
    lane: write.kind === "records" ? "remember" : "read",
    note: [
      write.kind === "chained" && `A read of ${number(write.tokens)} tokens.`,
      write.text === null && "The text was not kept.",
      write.cut && `${number(write.cut)} more characters are neither shown nor searched.`,
      ...(notes.get(write.id) ?? []),
    ].filter(Boolean).join("\n"),
  }));
  const others = [
    ...data.snapshots.map(({ name, point, time }) => ({ time, status: "snapshot", text: name, note: `At ${point}.` })),
    ...data.forgotten.map((tombstone) => ({ ...tombstone, status: "forgotten", note: "Erased. Only this tombstone is left." })),
    ...data.refused.map((refusal) => ({ ...refusal, status: "refused", note: `${refusal.check}: ${refusal.reason}` })),
  ].map((entry) => ({ ...entry, lane: entry.status }));
  return [...writes, ...others]
    .sort((a, b) => (a.time > b.time) - (a.time < b.time))
    .map((entry) => ({
      ...entry,
      at: Date.parse(entry.time),
      searched: folded([entry.id, entry.text, entry.source, entry.note].join("\n")),
    }));
}

const entries = readEntries();
const shares = entries.flatMap((entry) => Object.values(entry.change ?? {})).filter((share) => share > 0);
const [least, most] = [Math.min, Math.max].map((pick) => shares.reduce((a, b) => pick(a, b), shares[0]));
const state = { status: "all", shown: entries, page: 0, selected: null };

// Clear a canvas, and label its lanes. Returns its context, and the width to the right of the labels.
function prepare(canvas, labels) {
  const height = (labels.length + 1) * LANE, ratio = window.devicePixelRatio;
  canvas.style.height = `${height}px`;
  Object.assign(canvas, { width: canvas.clientWidth * ratio, height: height * ratio });
  const pen = canvas.getContext("2d"), width = canvas.clientWidth - LEFT;
  pen.scale(ratio, ratio);
  Object.assign(pen, { font: "12px system-ui, sans-serif", textBaseline: "middle" });
  labels.forEach((label, lane) => {
    pen.fillStyle = "#f3f5f8";
    pen.fillRect(LEFT, lane * LANE, width, LANE - 2);
    pen.fillStyle = "#5b6675";
    pen.fillText(label, 0, (lane + 0.5) * LANE);
  });
  return [pen, width];
}

function drawEnds(pen, width, lanes, first, last) {
  pen.fillStyle = "#5b6675";
  pen.fillText(first, LEFT, (lanes + 0.6) * LANE);
  pen.fillText(last, LEFT + width - pen.measureText(last).width, (lanes + 0.6) * LANE);
}

function drawTimeline() {
  const lanes = ["remember", "read", "snapshot", "forgotten", "refused"].filter((lane) => entries.some((e) => e.lane === lane));
  const [pen, width] = prepare($("timeline"), lanes);
  if (!entries.length) return;
  const start = entries[0].at, end = entries.at(-1).at;
  const place = (entry) => LEFT + ((entry.at - start) / (end - start || 1)) * (width - 3);
  let free = 0; // where the last snapshot's label ends
  const isPlain = (entry) => entry.status === "in force"; // drawn first, so that a crowd of them hides no other mark
  for (const entry of [...state.shown].sort((a, b) => isPlain(b) - isPlain(a))) {
    const x = place(entry), y = lanes.indexOf(entry.lane) * LANE;
    pen.fillStyle = COLOURS[entry.status];
    pen.fillRect(x, y, 3, LANE - 2);
    if (entry.status === "snapshot") {
      const label = visible(entry.text).replace(/(?<=^.{24}).+/su, "…"), size = pen.measureText(label).width;
      const left = x + 7 + size > LEFT + width ? x - 4 - size : x + 7;
      if (left > free) pen.fillText(label, left, y + LANE / 2 - 1), (free = left + size + 4);
    }
  }
  drawEnds(pen, width, lanes.length, stamp(start), stamp(end));
  $("timeline").onclick = ({ offsetX, offsetY }) => {
    const near = state.shown.filter((entry) => entry.lane === lanes[Math.floor(offsetY / LANE)]);
    select(near.reduce((a, b) => (Math.abs(place(b) - offsetX) < Math.abs(place(a) - offsetX) ? b : a), near[0]));
  };
}

function drawHeat() {
  const [pen, width] = prepare($("heat"), data.layers.map((layer) => `layer ${layer}`));
  const writes = state.shown.filter((entry) => entry.change), columns = Math.min(writes.length, Math.floor(width));
  // With more writes than pixels, a column shows the largest of its writes, so that no outlier is hidden.
  const largest = (column, layer) =>
    writes
      .slice(Math.floor((column * writes.length) / columns), Math.floor(((column + 1) * writes.length) / columns))
      .reduce((a, b) => ((b.change[layer] ?? 0) > (a.change[layer] ?? 0) ? b : a));
  for (let column = 0; column < columns; column++) {
    const [from, to] = [column, column + 1].map((edge) => Math.round((edge * width) / columns));
    data.layers.forEach((layer, lane) => {
      const share = largest(column, layer).change[layer];
      if (!share) return;
      pen.fillStyle = heatColour(most > least ? Math.log(share / least) / Math.log(most / least) : 0.5);
      pen.fillRect(LEFT + from, lane * LANE, to - from - (to - from > 5), LANE - 2);
    });
  }
  if (columns) drawEnds(pen, width, data.layers.length, "oldest", `newest of ${number(writes.length)}`);
  const under = ({ offsetX, offsetY }) => {
    const column = Math.floor(((offsetX - LEFT) / width) * columns), layer = data.layers[Math.floor(offsetY / LANE)];
    return column >= 0 && column < columns && layer !== undefined ? [largest(column, layer), layer] : [];
  };
  $("heat").onclick = (event) => select(under(event)[0]);
  $("heat").onmousemove = (event) => {
    const [write, layer] = under(event);
    const said = write && `${write.id}, layer ${layer}: ${percent(write.change[layer] ?? 0)}. ${(write.text ?? "").slice(0, 200)}`;
    $("pointed").textContent = visible(said ?? "");
  };
}

function row(entry) {
  const changes = Object.values(entry.change ?? {}), tr = element("tr", "", entry === state.selected ? "selected" : "");
  const status = element("td", entry.status), text = element("td", ""), source = element("td", "");
  status.style.color = COLOURS[entry.status];
  text.append(element("div", entry.text ?? ""), element("div", entry.note, "quiet"));
  source.append(element("div", entry.source ?? ""));
  const change = element("td", changes.length ? percent(Math.max(...changes)) : "");
  tr.append(element("td", stamp(entry.at)), element("td", entry.id ?? ""), status, text, source, change);
  return tr;
}

function drawRows() {
  const total = state.shown.length, first = state.page * PAGE, last = Math.min(first + PAGE, total);
  $("rows").replaceChildren(...state.shown.slice(total - last, total - first).reverse().map(row));
  $("count").textContent = total ? `${number(first + 1)}–${number(last)} of ${number(total)}` : "No entries";
  $("newer").disabled = first === 0;
  $("older").disabled = last === total;
}

function select(entry) {
  if (!entry) return;
  Object.assign(state, { selected: entry, page: Math.floor((state.shown.length - 1 - state.shown.indexOf(entry)) / PAGE) });
  drawRows();
  document.querySelector(".selected").scrollIntoView({ block: "nearest" });
}

function filter() {
  const wanted = folded($("filter").value).trim();
  const passes = (entry) => ["all", entry.status].includes(state.status) && entry.searched.includes(wanted);
  Object.assign(state, { shown: entries.filter(passes), page: 0 });
  for (const button of $("statuses").children) button.setAttribute("aria-pressed", button.value === state.status);
  drawTimeline(), drawHeat(), drawRows();
}

for (const status of ["all", ...Object.keys(COLOURS)]) {
  const count = entries.filter((entry) => ["all", entry.status].includes(status)).length;
  const onclick = () => ((state.status = status), filter());
  if (count) $("statuses").append(Object.assign(element("button", `${status} ${number(count)}`), { value: status, onclick }));
}
document.title = `Session ${visible(data.session)}`;
$("name").textContent = visible(data.session);
$("about").textContent = visible([data.model, `as of ${stamp(data.time)} UTC`].filter(Boolean).join(", "));
$("digest").textContent = data.digest;
if (data.unchecked.length) {
  $("unchecked").textContent = `Not checked for superseded facts, as their text was not kept: ${data.unchecked.join(", ")}.`;
}
if (shares.length) {
  [$("low").textContent, $("high").textContent] = [percent(least), percent(most)];
  $("scale").style.background = `linear-gradient(to right, ${[0, 0.5, 1].map(heatColour)})`;
}
$("filter").oninput = filter;
$("newer").onclick = () => (state.page--, drawRows());
$("older").onclick = () => (state.page++, drawRows());
window.onresize = () => (drawTimeline(), drawHeat());
filter();
