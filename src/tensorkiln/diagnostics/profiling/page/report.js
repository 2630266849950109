const ROWS_AT_ONCE = 200;
const withBar = (text, share) => [text, html("span", { class: "track" }, bar(share))];

// A heading, a class, what to sort by, and what to show if that is something else.
const COLUMNS = [
  ["#", "number", (each) => each.number],
  ["Source node", "name", (each) => each.name, (each) => [each.name, html("small", {}, each.origins.length > 1 ? ` +${each.origins.length - 1}` : "")]],
  ["Kernel", "", (each) => each.kind, (each) => [swatch(each.kind), each.kind]],
  ["Writes", "shapes", (each) => sum(each.writes, (shape) => shape.reduce((a, b) => a * b, 1)), (each) => [shapes(each.writes)]],
  ["Calls", "number", (each) => each.calls],
  ["Time", "number", (each) => each.seconds, (each) => [duration(each.seconds)]],
  ["Share", "number", (each) => each.seconds, (each) => withBar(percent(each.seconds / profile.seconds), each.seconds / slowest)],
  ["GFLOP/s", "number", (each) => each.flops_per_second, (each) => [(each.flops_per_second / 1e9).toFixed(1)]],
  ["GB/s", "number", (each) => each.bytes_per_second, (each) => [(each.bytes_per_second / 1e9).toFixed(1)]],
  ["Roofline", "number", (each) => each.roofline_share, (each) => withBar(percent(each.roofline_share, 0), each.roofline_share)],
  ["Bound by", "", (each) => (each.calls ? each.bound : "not run")],
];
const view = { column: 5, direction: -1, chosen: null, limit: ROWS_AT_ONCE };
const searchable = profile.dispatches.map((each) => [each.name, each.kind, ...each.origins, ...each.operators].join("\n").toLowerCase());

function details(each) {
  const facts = {
    "Source nodes": each.origins.join("\n"),
    "Fused operations": each.operators.join(" "),
    Reads: shapes(each.reads),
    Writes: shapes(each.writes),
    Code: each.symbol ? `${each.symbol} (${profile.target})` : "Python",
    Threads: each.calls ? `${counted(each.tasks, "task")} a call, waiting ${percent(each.idle_seconds / (each.seconds || 1), 0)} of the time` : "",
    Remarks: each.remarks.join("\n"),
  };
  const list = Object.entries(facts).flatMap(([term, text]) => (text ? [html("dt", {}, term), html("dd", {}, text)] : []));
  return html("tr", { class: "details" }, html("td", {}), html("td", { colspan: COLUMNS.length - 1 }, html("dl", {}, ...list)));
}

function row(each) {
  const cells = COLUMNS.map(([, kind, key, show]) => html("td", { class: kind }, ...(show ? show(each) : [key(each)])));
  const node = html("tr", { class: "dispatch", tabindex: 0 }, ...cells);
  node.onclick = () => (node.nextSibling?.className === "details" ? node.nextSibling.remove() : node.after(details(each)));
  node.onkeydown = (event) => event.key === "Enter" && node.click();
  return node;
}

function drawTable() {
  const wanted = byId("filter").value.trim().toLowerCase();
  const key = COLUMNS[view.column][2];
  const shown = profile.dispatches
    .filter((each) => (view.chosen?.has(each.number) ?? true) && searchable[each.number].includes(wanted))
    .sort((a, b) => view.direction * ((key(a) > key(b)) - (key(a) < key(b))));
  byId("rows").replaceChildren(...shown.slice(0, view.limit).map(row));
  if (shown.length === 1) byId("rows").append(details(shown[0]));
  const share = sum(shown, (each) => each.seconds) / profile.seconds;
  byId("shown").textContent = `${figure(shown.length)} of ${figure(profile.dispatches.length)}, with ${percent(share)} of the time. Click one for more.`;
  byId("more").hidden = shown.length <= view.limit;
  byId("more").textContent = `Show the other ${figure(shown.length - view.limit)}`;
  byId("everything").hidden = !view.chosen;
  [...byId("headings").children].forEach((heading, column) => {
    heading.ariaSort = column !== view.column ? null : view.direction > 0 ? "ascending" : "descending";
  });
}

function update(changes) {
  Object.assign(view, { limit: ROWS_AT_ONCE }, changes);
  drawTable();
}
const choose = (numbers) => update({ chosen: numbers && new Set(numbers) });
function reveal(numbers) {
  choose(numbers);
  byId("shown").scrollIntoView({ block: "center" });
}

function heading([title, kind], column) {
  const button = html("button", {}, title);
  button.onclick = () => update({ column, direction: column === view.column ? -view.direction : column < 3 ? 1 : -1 });
  return html("th", { class: kind }, button);
}

function finding(advice) {
  const where = html("button", {}, `Show ${counted(advice.dispatches.length, "dispatch", "dispatches")}`);
  where.onclick = () => reveal(advice.dispatches);
  where.hidden = !advice.dispatches.length;
  return html("div", { class: "finding" },
    html("b", {}, advice.kind), html("small", {}, `${percent(advice.share, 0)} of the time`), where,
    html("p", {}, advice.message), html("p", { class: "quiet" }, advice.remedy));
}

function drawSummary() {
  const inputs = Object.entries(profile.input_shapes).map(([name, shape]) => `${name} ${shapes([shape])}`);
  if (inputs.length > 5) inputs.splice(4, Infinity, `${inputs.length - 4} more inputs`);
  const machine = `${profile.processor}, ${profile.target}, ${profile.device ? profile.device.name : counted(profile.threads, "thread")}`;
  document.title = `${profile.title} · ${document.title}`;
  byId("title").textContent = profile.title;
  byId("setting").textContent = [machine, ...inputs].join("  ·  ");

  const device = profile.device;
  const waiting = device ? [
    ["Transfers", duration(device.upload_seconds + device.download_seconds), `${figure((device.upload_bytes + device.download_bytes) / 1e6)} MB`],
    ["Launch gaps", duration(device.gap_seconds), `between ${figure(device.launches)} kernels`],
  ] : [["Threads waiting", percent(profile.imbalance), "of their time"]];
  const totals = [
    ["One run", duration(profile.seconds), `typical of ${counted(profile.runs, "run")}`],
    ["In kernels", duration(profile.kernel_seconds), counted(sum(profile.dispatches, (each) => each.calls), "call")],
    ["Host overhead", percent(profile.overhead), duration(profile.overhead * profile.seconds)],
    ...waiting,
    ["Of the roofline", percent(profile.roofline_share, 0), `${figure(sum(profile.dispatches, (each) => each.flops) / profile.seconds / 1e9)} GFLOP/s`],
  ];
  byId("totals").append(...totals.map(([name, value, remark]) =>
    html("div", { class: "total" }, html("small", {}, name), html("b", {}, value), html("small", {}, remark))));
  byId("legend").append(...kinds.map((kind) =>
    html("span", {}, swatch(kind), `${kind} `, html("small", {}, percent(kindSeconds.get(kind) / profile.seconds)))));
  byId("findings").append(...(profile.findings.length ? profile.findings.map(finding) : ["Nothing stands out."]));

  const phases = Object.entries(profile.startup);
  const start = sum(phases, ([, seconds]) => seconds);
  byId("startup-total").textContent = duration(start);
  byId("startup").append(...phases.flatMap(([name, seconds]) =>
    [html("span", {}, name), html("span", { class: "number" }, duration(seconds)), html("span", {}, bar(seconds / start))]));
}

const tree = frameTree();
byId("headings").append(...COLUMNS.map(heading));
byId("filter").oninput = () => update({});
byId("more").onclick = () => update({ limit: Infinity });
byId("everything").onclick = () => {
  drawFlame(tree, choose);
  choose(null);
};
drawSummary();
drawFlame(tree, choose);
drawRoofline(reveal);
drawTable();
