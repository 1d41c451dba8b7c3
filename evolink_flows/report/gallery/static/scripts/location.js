// The view, filters, page and open result, held in the URL's fragment.

export const FILTER_NAMES = ["q", "step", "verdict", "status", "model", "check", "column", "value"];
let urlParameters = new URLSearchParams(location.hash.slice(1));

export const getParameter = (name) => urlParameters.get(name) ?? "";

export function reloadParameters() {
  urlParameters = new URLSearchParams(location.hash.slice(1));
}

/** An empty value removes its parameter. `addsHistoryEntry` lets the Back button revert the change. */
export function setParameters(values, { addsHistoryEntry = false } = {}) {
  for (const [name, value] of Object.entries(values)) {
    if (value) urlParameters.set(name, value);
    else urlParameters.delete(name);
  }
  try {
    history[addsHistoryEntry ? "pushState" : "replaceState"](null, "", `#${urlParameters}`);
  } catch {
    // Browsers limit the rate of history updates, which a held key can exceed.
  }
}
