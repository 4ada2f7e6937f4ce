// Draws a list of boxes as a graph that flows downwards. Each box comes after those that it reads.
"use strict";

const LETTER = 6.7, LINE = 14, PADDING = 6, GAP_X = 12, GAP_Y = 20;

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

// Weights become lines in the box that reads them, or they would crowd out the calls.
function simplified(boxes, withViews) {
  const kept = [], standsFor = [], isRead = new Set(boxes.flatMap((box) => box.from));
  for (const [i, box] of boxes.entries()) {
    const reads = box.from.map((source) => standsFor[source]);
    if (box.kind === "weight") {
      standsFor.push(box);
    } else if (box.kind === "view" && !withViews && (isRead.has(i) || typeof reads[0] === "number")) {
      standsFor.push(reads[0]);
    } else {
      const [from, weights] = ["number", "object"].map((type) => [...new Set(reads)].filter((each) => typeof each === type));
      standsFor.push(kept.push({ ...box, from, weights }) - 1);
    }
  }
  return kept;
}

function measured(box) {
  // A short list of weights is folded, to keep its box narrow.
  const weights = box.weights.flatMap(({ title, type }) => (box.weights.length > 2 ? `${title} ${type}` : [title, ` ${type}`]));
  const types = box.type.split(/(?<=\]), /).filter(Boolean).map((type) => (weights.length ? `\u2192 ${type}` : type));
  const lines = [box.title, ...weights, ...types];
  const width = Math.max(...lines.map((line) => line.length)) * LETTER + 2 * PADDING;
  return { kind: box.kind, lines, width, height: lines.length * LINE + PADDING, above: [], below: [] };
}

// Each box lies just above its first reader. A long edge gets a waypoint in every layer that it crosses.
function inLayers(boxes, nodes) {
  const heights = boxes.map(() => 0);
  for (let i = boxes.length - 1; i >= 0; i--) {
    for (const source of boxes[i].from) heights[source] = Math.max(heights[source], heights[i] + 1);
  }
  const layers = Array.from({ length: Math.max(...heights) + 1 }, () => []);
  const waypoints = new Map(), isPlaced = new Set();
  const link = (upper, lower) => (upper.below.push(lower), lower.above.push(upper));

  // Depth first from the results, so that what belongs together starts side by side.
  function place(i) {
    if (isPlaced.has(i)) return;
    isPlaced.add(i);
    layers[heights[i]].push(nodes[i]);
    for (const source of boxes[i].from) {
      let lower = nodes[i], height = heights[i] + 1;
      for (; height < heights[source] && !waypoints.has(`${source} ${height}`); height++) {
        const waypoint = { width: 2, height: 0, above: [], below: [] };
        waypoints.set(`${source} ${height}`, waypoint);
        layers[height].push(waypoint);
        link(waypoint, lower);
        lower = waypoint;
      }
      link(waypoints.get(`${source} ${height}`) ?? nodes[source], lower);
      place(source);
    }
  }
  boxes.forEach((_, i) => heights[i] === 0 && place(i));
  return layers.reverse();
}

// As near as the widths allow to where each node wants to be, by pooling the neighbours that collide.
function settle(layer) {
  const pools = [];
  let offset = 0;
  for (const node of layer) {
    node.offset = offset + node.width / 2;
    offset += node.width + GAP_X;
    let pool = { nodes: [node], shift: node.x - node.offset };
    while (pools.length && pools.at(-1).shift > pool.shift) {
      const last = pools.pop(), nodes = [...last.nodes, ...pool.nodes];
      pool = { nodes, shift: (last.shift * last.nodes.length + pool.shift * pool.nodes.length) / nodes.length };
    }
    pools.push(pool);
  }
  for (const pool of pools) for (const node of pool.nodes) node.x = node.offset + pool.shift;
}

function arrange(layers) {
  for (const layer of layers) {
    for (const node of layer) node.x = 0;
    settle(layer);
  }
  for (const side of ["below", "above", "below"]) {
    for (const layer of side === "above" ? layers : [...layers].reverse()) {
      for (const node of layer.filter((each) => each[side].length)) {
        node.x = node[side].reduce((sum, other) => sum + other.x, 0) / node[side].length;
      }
      settle(layer);
    }
  }
  let top = 2;
  for (const layer of layers) {
    const height = Math.max(...layer.map((node) => node.height));
    for (const node of layer) Object.assign(node, { top, floor: top + height });
    top += height + GAP_Y;
  }
  return top - GAP_Y + 2;
}

function* edges(node) {
  const sources = [...node.above].sort((a, b) => a.x - b.x);
  for (const [i, source] of sources.entries()) {
    const x = node.x + (node.lines ? ((i + 1) / (sources.length + 1) - 0.5) * node.width * 0.6 : 0);
    const middle = (source.floor + node.top) / 2;
    const curve = `C${source.x},${middle} ${x},${middle} ${x},${node.top}`;
    yield shape("path", { d: `M${source.x},${source.top + source.height} V${source.floor} ${curve}` });
    if (node.lines) yield shape("path", { class: "tip", d: `M${x},${node.top} l-3,-5 h6 z` });
  }
}

function drawBox({ kind, lines, x, top, width, height }) {
  const left = x - width / 2;
  const texts = lines.map((line, i) =>
    shape("text", { x: left + PADDING, y: top + (i + 1) * LINE - 1, class: i ? "" : "title" }, line));
  return shape("g", { class: kind }, shape("rect", { x: left, y: top, width, height, rx: 4 }), ...texts);
}

function drawGraph(allBoxes, withViews) {
  const boxes = simplified(allBoxes, withViews);
  const nodes = boxes.map(measured), layers = inLayers(boxes, nodes);
  const height = arrange(layers), all = layers.flat();
  const left = Math.min(...all.map((node) => node.x - node.width / 2)) - 2;
  const width = Math.max(...all.map((node) => node.x + node.width / 2)) + 2 - left;
  const drawn = shape("svg", { viewBox: `${left} 0 ${width} ${height}`, role: "img" },
    ...all.flatMap((node) => [...edges(node)]), ...nodes.map(drawBox));
  // It shrinks to fit while it stays legible, and then scrolls. A click gives its full size.
  drawn.style.setProperty("--width", `${width}px`);
  drawn.onclick = () => drawn.classList.toggle("zoomed");
  return drawn;
}
