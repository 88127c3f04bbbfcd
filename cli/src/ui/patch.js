// Brings elements in line with a description of them, and touches only what differs, so that the focus and a
// selection stay. Whatever the cluster says goes into text nodes and attributes. Nothing here parses markup.
"use strict";

// An element's description. A child is another, a string, or nothing. `key` tells it from its siblings.
function el(tag, { key, ...attributes } = {}, ...children) {
  return { tag, key, attributes, children: children.flat().filter((child) => child) };
}

function create(wanted) {
  if (typeof wanted === "string") return document.createTextNode("");
  // A copy of the page's own `svg` or `path` is in the right namespace.
  const template = document.getElementById("shapes").content.querySelector(wanted.tag);
  return template ? template.cloneNode(false) : document.createElement(wanted.tag);
}

function update(node, wanted) {
  if (typeof wanted === "string") {
    if (node.data !== wanted) node.data = wanted;
    return;
  }
  for (const [name, value] of Object.entries(wanted.attributes)) {
    if (value === undefined || value === false) node.removeAttribute(name);
    else if (node.getAttribute(name) !== String(value)) node.setAttribute(name, value);
  }
  if (!wanted.attributes["data-own-content"]) patch(node, wanted.children);
}

const keys = new WeakMap();

function patch(parent, children) {
  const old = new Map([...parent.childNodes].map((node) => [keys.get(node), node]));
  const repeats = new Map();
  const nodes = children.map((wanted) => {
    const name = `${wanted.tag} ${wanted.key}`;
    repeats.set(name, (repeats.get(name) ?? 0) + 1);
    const key = `${name} ${repeats.get(name)}`;
    const node = old.get(key) ?? create(wanted);
    old.delete(key);
    keys.set(node, key);
    update(node, wanted);
    return node;
  });
  for (const node of old.values()) node.remove();
  arrange(parent, nodes);
}

// A node that is moved loses the focus and its selection, so the others are moved around the one that has those.
function arrange(parent, nodes) {
  if (nodes.every((node, at) => parent.childNodes[at] === node)) return;
  const holder = (inner) => nodes.findIndex((node) => node.contains(inner));
  const selection = getSelection();
  const selected = selection.isCollapsed ? -1 : holder(selection.anchorNode);
  const focused = document.activeElement;
  const fixed = [selected, holder(focused), nodes.findIndex((node) => node.parentNode), 0].find((at) => at >= 0);
  if (!nodes[fixed].parentNode) parent.append(nodes[fixed]);
  for (let at = fixed - 1; at >= 0; at--) {
    if (nodes[at].nextSibling !== nodes[at + 1]) nodes[at + 1].before(nodes[at]);
  }
  for (let at = fixed + 1; at < nodes.length; at++) {
    if (nodes[at].previousSibling !== nodes[at - 1]) nodes[at - 1].after(nodes[at]);
  }
  if (focused.isConnected && document.activeElement !== focused) focused.focus({ preventScroll: true });
}
