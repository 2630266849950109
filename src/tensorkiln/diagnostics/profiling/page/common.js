"use strict";
// Names come from the model's file, so they only ever enter the page as text nodes.
const byId = (id) => document.getElementById(id);
const profile = JSON.parse(byId("data").textContent);
const sum = (items, measure) => items.reduce((total, item) => total + measure(item), 0);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS(byId("roofline").namespaceURI, tag), attributes, children);

const figure = (value) => value.toLocaleString("en", value < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 });
const percent = (share, digits = 1) => `${(100 * share).toFixed(digits)}%`;
const shapes = (list) => list.map((shape) => shape.join("×") || "scalar").join(", ");
const counted = (count, one, many = `${one}s`) => `${figure(count)} ${count === 1 ? one : many}`;
function duration(seconds) {
  if (seconds >= 1) return `${figure(seconds)} s`;
  return seconds >= 1e-3 ? `${figure(seconds * 1e3)} ms` : `${figure(seconds * 1e6)} µs`;
}

// From the slowest kind down.
function secondsByKind(dispatches) {
  const seconds = new Map();
  for (const each of dispatches) seconds.set(each.kind, (seconds.get(each.kind) ?? 0) + each.seconds);
  return new Map([...seconds].sort((a, b) => b[1] - a[1]));
}
const kindSeconds = secondsByKind(profile.dispatches);
const kinds = [...kindSeconds.keys()];
const slowest = profile.dispatches.reduce((most, each) => Math.max(most, each.seconds), 0);
const PALETTE = ["#f2a05e", "#6fb3e0", "#7cc79a", "#c9a0dc", "#e9cd5c", "#ee8f9b", "#72cfcb", "#bda58a"];
const colour = (kind) => PALETTE[kinds.indexOf(kind)] ?? "#b4b9bf";
const swatch = (kind) => html("span", { class: "swatch", style: `background:${colour(kind)}` });
const bar = (share) => html("span", { class: "bar", style: `width:${percent(Math.min(share, 1))}` });

function withTip(node, text) {
  const tip = byId("tip");
  node.onmousemove = (event) => {
    tip.textContent = text();
    tip.hidden = false;
    tip.style.left = `${Math.max(Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20), 0)}px`;
    tip.style.top = `${Math.min(event.clientY + 16, innerHeight - tip.offsetHeight - 8)}px`;
  };
  node.onmouseleave = () => (tip.hidden = true);
  return node;
}
