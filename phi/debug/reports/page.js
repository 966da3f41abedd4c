// The timeline of a trace. `TimelineData` in timeline_data.py describes the data. Times are nanoseconds.
"use strict";

const AXIS_HEIGHT = 24, LABEL_HEIGHT = 20, BAR_HEIGHT = 28, LANE_HEIGHT = 54;
const HOVER_REACH = 4, DRAG_THRESHOLD = 4, TICK_SPACING = 90, NARROWEST_VIEW = 200;
const LONG_SPAN_IN_CALLS = 8;

const byId = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

function element(tag, text) {
  const made = document.createElement(tag);
  made.textContent = text;
  return made;
}

// The index of the first number that is not below `value`.
function search(sorted, value) {
  let low = 0, high = sorted.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (sorted[middle] < value) low = middle + 1;
    else high = middle;
  }
  return low;
}

// With enough digits to tell apart times that differ by `resolution`.
function duration(time, resolution = time / 100) {
  const [unit, factor] = time >= 1e9 ? ["s", 1e9] : time >= 1e6 ? ["ms", 1e6] : ["µs", 1e3];
  const digits = time ? clamp(Math.ceil(Math.log10(factor / resolution) - 1e-9), 0, Math.log10(factor)) : 0;
  return `${(time / factor).toFixed(digits)} ${unit}`;
}

function readLane(data, { name, calls: numbers }, index, calls) {
  const spans = [];
  let start = 0;
  for (let at = 0; at < numbers.length; ) {
    const [parts, facts] = data.kinds[numbers[at++]];
    start += numbers[at++];
    const call = { facts, lane: index, start, end: start, spans: [] };
    for (const number of parts) {
      const part = data.parts[number], end = call.end + numbers[at++];
      if (part) {
        // `left` and `right` are its places on the axis, once that is chosen.
        const span = { call, part, number, start: call.end, end, left: 0, right: 0 };
        spans.push(span);
        call.spans.push(span);
      }
      call.end = end;
    }
    calls.push(call);
  }
  return { name, spans: spans.sort((a, b) => a.start - b.start), furthestRight: new Float64Array(spans.length) };
}

// Maps times to places and back. Time runs evenly, except in `cuts`, each of which takes up only `length`.
class Axis {
  constructor(cuts = [], length = 0) {
    this.times = cuts.flat();
    this.places = [];
    let saved = 0;
    for (const [start, end] of cuts) {
      this.places.push(start - saved, start - saved + length);
      saved += end - start - length;
    }
  }

  // Cuts each stretch in which nothing begins or ends, if it is much longer than the median call.
  static shortened(lanes, calls) {
    const lengths = Float64Array.from(calls, (call) => call.end - call.start).sort();
    const length = LONG_SPAN_IN_CALLS * Math.max(lengths[lengths.length >> 1], NARROWEST_VIEW);
    const moments = [0], cuts = [];
    for (const lane of lanes) for (const span of lane.spans) moments.push(span.start, span.end);
    Float64Array.from(moments).sort().forEach((end, at, sorted) => {
      if (at && end - sorted[at - 1] > length) cuts.push([sorted[at - 1], end]);
    });
    return new Axis(cuts, length);
  }

  static convert(value, from, to) {
    const at = search(from, value);
    if (at === 0) return value;
    const slope = at % 2 ? (to[at] - to[at - 1]) / (from[at] - from[at - 1]) : 1;
    return to[at - 1] + (value - from[at - 1]) * slope;
  }

  place(time) { return Axis.convert(time, this.times, this.places); }
  time(place) { return Axis.convert(place, this.places, this.times); }
}

class Timeline {
  constructor(data) {
    this.data = data;
    this.calls = [];
    this.lanes = data.lanes.map((lane, index) => readLane(data, lane, index, this.calls));
    this.calls.sort((a, b) => a.start - b.start);
    this.end = this.calls.reduce((end, call) => Math.max(end, call.end), NARROWEST_VIEW);
    this.selected = this.hovered = null;
    this.height = AXIS_HEIGHT + this.lanes.length * LANE_HEIGHT;
    this.canvas = document.querySelector("canvas");
    this.canvas.style.height = `${this.height}px`;
    this.lanes.forEach((lane, index) => {
      const label = element("div", lane.name);
      label.className = "lane";
      label.style.top = `${AXIS_HEIGHT + index * LANE_HEIGHT + 2}px`;
      byId("plot").append(label);
    });
    this.useAxis(new Axis());
  }

  useAxis(axis) {
    this.axis = axis;
    for (const { spans, furthestRight } of this.lanes) {
      let furthest = 0; // threads that share a lane overlap, so the right ends alone are not in order
      spans.forEach((span, at) => {
        span.left = axis.place(span.start);
        span.right = axis.place(span.end);
        furthestRight[at] = furthest = Math.max(furthest, span.right);
      });
    }
    this.show(0, Infinity);
  }

  show(left, length) {
    const whole = this.axis.place(this.end);
    this.length = clamp(length, NARROWEST_VIEW, whole);
    this.left = clamp(left, 0, whole - this.length);
    this.redraw();
  }

  // `anchor` is the share of the width at which the picture stays still.
  zoom(factor, anchor = 0.5) {
    const length = Math.max(this.length / factor, NARROWEST_VIEW);
    this.show(this.left + anchor * (this.length - length), length);
  }

  pan(share) { this.show(this.left + share * this.length, this.length); }

  zoomTo(call) {
    const left = this.axis.place(call.start), length = this.axis.place(call.end) - left;
    this.show(left - length / 2, 2 * length);
  }

  select(call) {
    this.selected = call;
    this.describe(call, byId("selected"));
    this.redraw();
  }

  step(direction) {
    const inView = this.calls.findIndex((call) => call.end >= this.axis.time(this.left));
    const at = this.selected ? this.calls.indexOf(this.selected) + direction : inView;
    this.select(this.calls[clamp(at, 0, this.calls.length - 1)]);
    this.zoomTo(this.selected);
  }

  forEachSpan(lane, left, right, visit) {
    const { spans, furthestRight } = lane;
    for (let at = search(furthestRight, left); at < spans.length && spans[at].left <= right; at++) {
      if (spans[at].right >= left) visit(spans[at]);
    }
  }

  callAt({ offsetX, offsetY }) {
    const lane = this.lanes[Math.floor((offsetY - AXIS_HEIGHT) / LANE_HEIGHT)];
    if (!lane) return null;
    const pixel = this.length / this.canvas.clientWidth, place = this.left + offsetX * pixel;
    let nearest = null, least = Infinity;
    this.forEachSpan(lane, place - HOVER_REACH * pixel, place + HOVER_REACH * pixel, (span) => {
      const distance = Math.max(span.left - place, place - span.right, 0);
      if (distance <= least) [nearest, least] = [span.call, distance];
    });
    return nearest;
  }

  factsOf(call) {
    const texts = call.facts.map((index) => this.data.strings[index]);
    return texts.flatMap((label, at) => (at % 2 ? [] : [[label, texts[at + 1]]]));
  }

  describe(call, box) {
    box.hidden = !call;
    if (!call) return;
    const [[, name], ...facts] = this.factsOf(call);
    const spent = new Map();
    for (const { part, start, end } of call.spans) spent.set(part, (spent.get(part) ?? 0) + end - start);
    const times = [...spent].map(([part, time]) => `${part} ${duration(time)}`).join(", ");
    const list = element("dl", "");
    for (const [label, value] of [...facts, ["began at", duration(call.start, 1e3)], ["time", times]]) {
      list.append(element("dt", label), element("dd", value));
    }
    box.replaceChildren(element("h3", name), list);
  }

  hover(event) {
    const call = event && this.callAt(event), tip = byId("tip");
    if (call !== this.hovered) {
      this.hovered = call;
      this.describe(call, tip);
      this.redraw();
    }
    if (!call) return;
    const { clientWidth, clientHeight } = document.documentElement;
    const fitsBelow = event.clientY + 24 + tip.offsetHeight < clientHeight;
    tip.style.left = `${clamp(event.clientX + 12, 8, clientWidth - tip.offsetWidth - 8)}px`;
    tip.style.top = `${Math.max(0, event.clientY + (fitsBelow ? 24 : -24 - tip.offsetHeight))}px`;
  }

  redraw() {
    const [start, end] = [this.left, this.left + this.length].map((place) => this.axis.time(place));
    const hatching = this.axis.times.length ? " Hatched stretches are shortened." : "";
    byId("range").textContent = `${duration(end - start)} from ${duration(start, (end - start) / 100)}.${hatching}`;
    this.frame ||= requestAnimationFrame(() => {
      this.frame = 0;
      new Painter(this).paint();
    });
  }
}

// Draws one frame.
class Painter {
  constructor(timeline) {
    const { canvas, height } = timeline, style = getComputedStyle(canvas), colours = {};
    this.timeline = timeline;
    this.width = canvas.clientWidth;
    this.colour = (name) => (colours[name] ??= style.getPropertyValue(`--${name}`));
    canvas.width = Math.round(this.width * devicePixelRatio);
    canvas.height = Math.round(height * devicePixelRatio);
    this.pen = canvas.getContext("2d");
    this.pen.scale(devicePixelRatio, devicePixelRatio);
    this.pen.font = `11px ${style.fontFamily}`;
    this.pen.textBaseline = "middle";
  }

  x(place) { return clamp(((place - this.timeline.left) * this.width) / this.timeline.length, -2, this.width + 2); }
  top(lane) { return AXIS_HEIGHT + lane * LANE_HEIGHT + LABEL_HEIGHT; }

  box(colour, x, y, width, height) {
    this.pen.fillStyle = this.colour(colour);
    this.pen.fillRect(x, y, width, height);
  }

  text(colour, text, x, y) {
    this.pen.fillStyle = this.colour(colour);
    this.pen.fillText(text, x, y);
  }

  paint() {
    const { lanes, hovered, selected } = this.timeline;
    this.box("panel", 0, 0, this.width, AXIS_HEIGHT);
    this.ticks();
    lanes.forEach((lane, index) => this.lane(lane, this.top(index)));
    this.cuts();
    for (const call of [hovered, selected]) if (call) this.outline(call);
  }

  ticks() {
    const { axis, left, length, height } = this.timeline;
    const least = (length * TICK_SPACING) / this.width, power = 10 ** Math.floor(Math.log10(least));
    const step = [1, 2, 5, 10].map((each) => each * power).find((each) => each >= least);
    for (let place = Math.ceil(left / step) * step; place < left + length; place += step) {
      const x = Math.round(this.x(place)), label = duration(axis.time(place), step);
      this.box("rule", x, 0, 1, height);
      if (x + 5 + this.pen.measureText(label).width < this.width) this.text("muted", label, x + 5, AXIS_HEIGHT / 2);
    }
  }

  // Spans thinner than a pixel share a column of it, stacked by their time, so that none is lost.
  lane(lane, top) {
    const { left, length, data: { parts } } = this.timeline;
    const thin = new Float64Array(this.width * parts.length);
    this.timeline.forEachSpan(lane, left, left + length, (span) => {
      const from = this.x(span.left), width = this.x(span.right) - from;
      if (width >= 1) this.span(span, from, top, width);
      else thin[clamp(Math.floor(from), 0, this.width - 1) * parts.length + span.number] += width;
    });
    for (let x = 0; x < this.width; x++) {
      const shares = thin.subarray(x * parts.length, (x + 1) * parts.length);
      const total = shares.reduce((sum, share) => sum + share);
      let y = top;
      shares.forEach((share, number) => {
        if (!share) return;
        const height = (BAR_HEIGHT * share) / total;
        this.box(parts[number], x, y, 1, height);
        y += height;
      });
    }
  }

  span(span, x, top, width) {
    this.box(span.part, x, top, width, BAR_HEIGHT);
    if (width < 30) return;
    const [[, name]] = this.timeline.factsOf(span.call);
    const named = span.part === "torch" ? name : `${name} ${span.part}`;
    const labels = [`${named}, ${duration(span.end - span.start)}`, named, name];
    const label = labels.find((each) => this.pen.measureText(each).width < width - 10);
    if (label) this.text("on-part", label, x + 6, top + BAR_HEIGHT / 2);
  }

  cuts() {
    const { pen } = this, { places } = this.timeline.axis;
    pen.beginPath();
    for (let at = 0; at < places.length; at += 2) {
      const to = this.x(places[at + 1]);
      for (let x = this.x(places[at]); x + 3 < to; x += 4) {
        pen.moveTo(x, AXIS_HEIGHT);
        pen.lineTo(x + 3, AXIS_HEIGHT - 5);
      }
    }
    pen.strokeStyle = this.colour("muted");
    pen.stroke();
  }

  outline({ start, end, lane }) {
    const [from, to] = [start, end].map((time) => this.x(this.timeline.axis.place(time)));
    this.pen.strokeStyle = this.colour("ink");
    this.pen.lineWidth = 1.5;
    this.pen.strokeRect(from - 1, this.top(lane) - 1, to - from + 2, BAR_HEIGHT + 2);
  }
}

function listenToPointers(timeline) {
  const { canvas } = timeline, pressed = new Map(); // the latest x of each finger or button that is down
  let travelled = 0;
  canvas.onpointerdown = (event) => {
    if (event.button) return;
    canvas.setPointerCapture(event.pointerId);
    if (!pressed.size) travelled = 0;
    pressed.set(event.pointerId, event.offsetX);
  };
  canvas.onpointermove = (event) => {
    if (!pressed.has(event.pointerId)) return timeline.hover(event);
    const before = pressed.get(event.pointerId), now = event.offsetX;
    const [, other] = [...pressed].find(([id]) => id !== event.pointerId) ?? [];
    const spread = (x) => Math.max(Math.abs(x - other), 10);
    pressed.set(event.pointerId, now);
    travelled += Math.abs(now - before);
    timeline.hover(null);
    if (other === undefined) timeline.pan((before - now) / canvas.clientWidth);
    else timeline.zoom(spread(now) / spread(before), other / canvas.clientWidth);
  };
  canvas.onpointerup = canvas.onpointercancel = (event) => pressed.delete(event.pointerId);
  canvas.onpointerleave = () => timeline.hover(null);
  canvas.onclick = (event) => {
    if (travelled < DRAG_THRESHOLD) timeline.select(timeline.callAt(event));
  };
  canvas.ondblclick = () => {
    if (timeline.selected) timeline.zoomTo(timeline.selected);
  };
  canvas.addEventListener("wheel", (event) => {
    const zooms = event.ctrlKey || event.metaKey, pixels = event.deltaMode ? 30 : 1;
    if (!zooms && Math.abs(event.deltaX) <= Math.abs(event.deltaY)) return; // the page scrolls
    event.preventDefault();
    if (zooms) timeline.zoom(2 ** clamp((-event.deltaY * pixels) / 60, -1, 1), event.offsetX / canvas.clientWidth);
    else timeline.pan((event.deltaX * pixels) / canvas.clientWidth);
    timeline.hover(event);
  }, { passive: false });
}

function listenToControls(timeline) {
  const zoomIn = () => timeline.zoom(2), zoomOut = () => timeline.zoom(0.5), whole = () => timeline.show(0, Infinity);
  byId("zoom-in").onclick = zoomIn;
  byId("zoom-out").onclick = zoomOut;
  byId("whole").onclick = whole;
  byId("previous").onclick = () => timeline.step(-1);
  byId("next").onclick = () => timeline.step(1);
  byId("shorten").onchange = ({ target }) =>
    timeline.useAxis(target.checked ? Axis.shortened(timeline.lanes, timeline.calls) : new Axis());
  const keys = {
    "+": zoomIn, "=": zoomIn, "-": zoomOut, Home: whole,
    ArrowLeft: () => timeline.pan(-0.2), ArrowRight: () => timeline.pan(0.2), Escape: () => timeline.select(null),
  };
  timeline.canvas.onkeydown = (event) => {
    if (!keys[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    keys[event.key]();
  };
  new ResizeObserver(() => timeline.redraw()).observe(timeline.canvas);
  matchMedia("(prefers-color-scheme: dark)").onchange = () => timeline.redraw();
}

if (byId("data")) {
  byId("viewer").hidden = false;
  const timeline = new Timeline(JSON.parse(byId("data").textContent));
  listenToPointers(timeline);
  listenToControls(timeline);
}
