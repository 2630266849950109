const FRAME_HEIGHT = 23;
const NARROWEST_FRAME = 0.002;

function frameTree() {
  const frame = (name, parent, kind) => ({ name, parent, kind, seconds: 0, numbers: [], children: new Map() });
  const root = frame("one run", null, null);
  for (const each of profile.dispatches.filter((each) => each.seconds > 0)) {
    const stack = profile.stacks[each.number];
    let parent = root;
    stack.forEach((name, depth) => {
      const kind = depth === stack.length - 1 ? each.kind : null;
      const key = `${kind}/${name}`;
      if (!parent.children.has(key)) parent.children.set(key, frame(name, parent, kind));
      parent = parent.children.get(key);
      parent.seconds += each.seconds;
      parent.numbers.push(each.number);
    });
  }
  root.children.set("", { ...frame("host overhead", root, null), seconds: profile.overhead * profile.seconds });
  root.seconds = profile.seconds;
  root.children.forEach(joinChains);
  return root;
}

// A module that holds just one other takes no row of its own.
function joinChains(frame) {
  for (let only; frame.children.size === 1 && !([only] = frame.children.values(), only.kind); ) {
    frame.name += `/${only.name}`;
    frame.children = only.children;
  }
  for (const child of frame.children.values()) {
    child.parent = frame;
    joinChains(child);
  }
}

// A module takes a tint of the kernel in which it spends most, since its own dispatches may be too narrow to draw.
function chiefKind(frame) {
  const seconds = secondsByKind(frame.numbers.map((number) => profile.dispatches[number]));
  return seconds.keys().next().value;
}

function drawFlame(focus, onChoose) {
  const boxes = [];
  let rows = 0;
  function box(frame, depth, start, width) {
    const place = `top:${depth * FRAME_HEIGHT}px;left:${100 * start}%;width:${100 * width}%`;
    const tint = frame.numbers.length ? `color-mix(in srgb, ${colour(chiefKind(frame))} ${frame.kind ? 100 : 30}%, var(--module))` : "";
    const node = html("div", { class: frame.kind ? "kernel" : "", style: `${place};background:${tint}` }, width > 0.02 ? frame.name : "");
    node.onclick = () => {
      byId("tip").hidden = true;
      drawFlame(frame, onChoose);
      onChoose(frame.parent ? frame.numbers : null);
    };
    const name = frame.kind ? `${frame.parent.name}: ${frame.name}` : frame.name;
    boxes.push(withTip(node, () => `${name}\n${duration(frame.seconds)}, ${percent(frame.seconds / profile.seconds)} of a run`));
    rows = Math.max(rows, depth + 1);
  }
  function descend(frame, depth, start, width) {
    if (width < NARROWEST_FRAME) return;
    box(frame, depth, start, width);
    for (const child of frame.children.values()) {
      descend(child, depth + 1, start, child.seconds / focus.seconds);
      start += child.seconds / focus.seconds;
    }
  }
  const ancestors = [];
  for (let frame = focus.parent; frame; frame = frame.parent) ancestors.unshift(frame);
  ancestors.forEach((frame, depth) => box(frame, depth, 0, 1));
  descend(focus, ancestors.length, 0, 1);
  byId("flame").style.height = `${rows * FRAME_HEIGHT}px`;
  byId("flame").replaceChildren(...boxes);
}
