function drawRoofline(onChoose) {
  const [left, right, top, bottom] = [54, 630, 10, 292];
  const peak = profile.roofline.flops;
  const memory = profile.roofline.bandwidths.at(-1)[1];
  const cache = Math.max(...profile.roofline.bandwidths.map(([, rate]) => rate));
  // A dispatch that takes next to no time would only stretch the axes.
  const points = profile.dispatches.filter((each) => each.flops > 0 && each.bytes > 0 && each.seconds > slowest / 200);
  const intensity = (each) => each.flops / each.bytes;

  function axis(values, from, to) {
    const low = Math.floor(Math.log10(values.reduce((a, b) => Math.min(a, b))));
    const high = Math.log10(values.reduce((a, b) => Math.max(a, b)) * 2.2);
    const place = (value) => from + ((Math.log10(value) - low) / (high - low)) * (to - from);
    const ticks = Array.from({ length: Math.floor(high) - low + 1 }, (_, step) => 10 ** (low + step));
    return Object.assign(place, { ticks, lowest: 10 ** low });
  }
  const x = axis([...points.map(intensity), peak / cache / 2, (2 * peak) / memory], left, right);
  const y = axis([...points.map((each) => each.flops_per_second), peak / 20, peak], bottom, top);
  const label = (text, attributes) => svg("text", { "text-anchor": "middle", ...attributes }, text);

  function roof(name, bandwidth) {
    const start = Math.max(x.lowest, y.lowest / bandwidth);
    const [x1, y1, x2, y2] = [x(start), y(start * bandwidth), x(peak / bandwidth), y(peak)];
    const turn = `translate(${(x1 + x2) / 2} ${(y1 + y2) / 2}) rotate(${(Math.atan2(y2 - y1, x2 - x1) * 180) / Math.PI})`;
    return [
      svg("polyline", { class: `roof ${name}`, points: `${x1},${y1} ${x2},${y2} ${right},${y2}` }),
      label(`${name} ${figure(bandwidth / 1e9)} GB/s`, { transform: turn, y: -5 }),
    ];
  }

  const scale = points.length > 300 ? 6 : 10;
  const circles = points.sort((a, b) => b.seconds - a.seconds).map((each) => {
    const r = Math.max(scale * Math.sqrt(each.seconds / slowest), 2.2);
    const circle = svg("circle", { cx: x(intensity(each)), cy: y(each.flops_per_second), r, fill: colour(each.kind) });
    circle.onclick = () => onChoose([each.number]);
    return withTip(circle, () =>
      `#${each.number} ${each.name}\n${each.kind}, ${duration(each.seconds)}, ${figure(each.flops_per_second / 1e9)} GFLOP/s\n` +
      `${percent(each.roofline_share, 0)} of what ${each.bound} allows`);
  });

  byId("roofline").replaceChildren(
    ...x.ticks.flatMap((tick) => [
      svg("line", { class: "grid", x1: x(tick), x2: x(tick), y1: top, y2: bottom }),
      label(figure(tick), { x: x(tick), y: bottom + 16 }),
    ]),
    ...y.ticks.flatMap((tick) => [
      svg("line", { class: "grid", x1: left, x2: right, y1: y(tick), y2: y(tick) }),
      label(figure(tick / 1e9), { x: left - 6, y: y(tick) + 4, "text-anchor": "end" }),
    ]),
    label("operations for each byte", { x: (left + right) / 2, y: bottom + 34 }),
    label("GFLOP/s", { transform: `translate(11 ${(top + bottom) / 2}) rotate(-90)` }),
    label(`fp32 peak ${figure(peak / 1e9)} GFLOP/s`, { x: right, y: y(peak) - 10, "text-anchor": "end" }),
    ...roof("cache", cache),
    ...roof("memory", memory),
    ...circles,
  );
}
