// Builds the page from nodes. Strings only ever become text, so stored data cannot become markup.

const SVG = new Set(["svg", "path", "line", "text", "circle"]);

export const byId = (id) => document.getElementById(id);

/** `h("td.number", {title: "..."}, ...children)`; the attributes are optional. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = SVG.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) node.setAttribute("class", classes.join(" "));
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "onclick") node.onclick = value;
    else node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

/** Updates in place, so that a refresh loses no click, focus, selection or scroll position. */
export function render(parent, ...children) {
  patchChildren(parent, h("div", ...children));
}

function patchChildren(parent, model) {
  const wanted = [...model.childNodes];
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
  wanted.forEach((next, index) => {
    const node = parent.childNodes[index];
    if (!node) parent.append(next);
    else if (node.nodeName !== next.nodeName) node.replaceWith(next);
    else if (node.nodeType !== Node.TEXT_NODE) patch(node, next);
    else if (node.data !== next.data) node.data = next.data;
  });
}

function patch(node, next) {
  for (const name of node.getAttributeNames()) if (!next.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of next.attributes) node.setAttribute(name, value);
  node.onclick = next.onclick;
  patchChildren(node, next);
}

/** Headings that end in ">" are over figures. */
export function table(headings, rows, empty) {
  if (!rows.length) return h("p.empty", empty);
  const labels = headings.map((heading) => heading.replace(">", ""));
  const cell = (tag, index, content) =>
    h(headings[index].endsWith(">") ? `${tag}.figure` : tag, { "data-label": labels[index] }, content);
  return h("div.scroll", h("table",
    h("thead", h("tr", labels.map((label, i) => cell("th", i, label)))),
    h("tbody", rows.map((row) => h("tr", row.map((content, i) => cell("td", i, content))))),
  ));
}

export const heading = (title, ...aside) => h("div.heading", h("h2", title), h("div.aside", aside));
export const button = (label, onclick, kind) => h(kind ? `button.${kind}` : "button", { onclick }, label);
export const badge = (label, tone) => h(`span.badge.${tone}`, label);
export const errorText = (error) => error && h("code.error", { title: error }, error);
