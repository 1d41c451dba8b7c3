// Users' text enters the page only as text nodes and attribute values, never as markup.

export const getElement = (id) => document.getElementById(id);
export const formatNumber = (value) => value.toLocaleString("en");
export const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
export const formatSeconds = (seconds) => `${formatNumber(Number(seconds.toPrecision(3)))} s`;

/** `selector` is a tag name with optional classes, such as "p.muted". Falsy children are skipped. */
export function createElement(selector, properties = {}, ...children) {
  const [tag, ...classNames] = selector.split(".");
  const element = Object.assign(document.createElement(tag), properties);
  element.classList.add(...classNames);
  element.append(...children.filter(Boolean));
  return element;
}

export function createText(selector, text) {
  return text ? createElement(selector, { dir: "auto" }, text) : null;
}

export function createDefinitionList(pairs) {
  const items = pairs.flatMap(([name, value]) =>
    value ? [createElement("dt", {}, name), createElement("dd", { dir: "auto" }, value)] : [],
  );
  return items.length ? createElement("dl.facts", {}, ...items) : null;
}

const eventBus = new EventTarget();
export const emitEvent = (name) => eventBus.dispatchEvent(new Event(name));
export const subscribeEvent = (name, listener) => eventBus.addEventListener(name, () => listener());
