// The header, and the controls that mirror the URL's parameters.
import { getStatusLabel } from "./cards.js";
import { allResults, getOwnValue, isManualStep, overview, selectByStep } from "./data.js";
import { formatNumber, getElement } from "./dom.js";
import { AXES, getAxis, isComparing, rebuildListing } from "./listing.js";
import { FILTER_NAMES, getParameter, setParameters } from "./location.js";
import { ANY_CHECK, VERDICT_FILTERS } from "./search.js";
import { getCount } from "./verdicts.js";

const STATUSES = [
  "stored",
  "rejected",
  "failed",
  "blocked",
  "pending",
  "running",
  "undelivered",
  "pending_checks",
  "expired",
  "unknown",
];
const MAX_SUGGESTED_VALUES = 200;
const toolbarFields = getElement("toolbar").elements;
const manualSteps = [...selectByStep.keys()].filter(isManualStep);

/** `choices` holds values or [value, label] pairs. A filter with fewer than `minChoices` is hidden. */
function fillSelect(name, emptyLabel, choices, minChoices = 1) {
  const pairs = choices.map((choice) => (Array.isArray(choice) ? choice : [choice, choice]));
  const current = getParameter(name);
  // A filter in the URL stays visible even if no result has its value.
  if (current && !pairs.some(([value]) => value === current)) pairs.push([current, current]);
  toolbarFields[name].replaceChildren(
    new Option(emptyLabel, ""),
    ...pairs.map(([value, label]) => new Option(label, value)),
  );
  toolbarFields[name].hidden = pairs.length < minChoices && !current;
  toolbarFields[name].value = current;
  toolbarFields[name].classList.toggle("active", Boolean(current));
}

export function renderStatusFilter() {
  const statuses = STATUSES.filter(getCount);
  fillSelect(
    "status",
    "Any status",
    statuses.map((status) => [status, `${getStatusLabel(status)} · ${formatNumber(getCount(status))}`]),
  );
}

function suggestColumnValues(column) {
  const values = new Set();
  for (const result of column ? allResults : []) {
    if (values.add(getOwnValue(result.meta, column) ?? "").size > MAX_SUGGESTED_VALUES) break;
  }
  getElement("column-values").replaceChildren(
    ...[...values]
      .filter(Boolean)
      .sort()
      .map((value) => new Option(value)),
  );
}

export function renderToolbar() {
  const verdictFilters = [...VERDICT_FILTERS].filter(
    ([, filter]) => !filter.needsManualStep || manualSteps.length,
  );
  const checks = overview.checkNames.map((name) => [name, `Failed ${name}`]);
  fillSelect("step", "Any step", [...selectByStep.keys()], 2);
  fillSelect(
    "verdict",
    "Any verdict",
    verdictFilters.map(([value, { label }]) => [value, label]),
  );
  fillSelect("model", "Any model", overview.models, 2);
  fillSelect("check", "Any checks", [[ANY_CHECK, "Failed a check"], ...checks], 2);
  fillSelect("column", "Kept column", overview.columnNames);
  renderStatusFilter();
  suggestColumnValues(getParameter("column"));
  for (const tab of toolbarFields.view) tab.checked = tab.value === getParameter("view");
  for (const name of ["q", "value", "down"]) {
    if (toolbarFields[name].value !== getParameter(name)) toolbarFields[name].value = getParameter(name);
  }
  toolbarFields.across.value = getAxis();
  toolbarFields.value.hidden = !getParameter("column");

  const filterCount = FILTER_NAMES.filter((name) => name !== "value" && getParameter(name)).length;
  const showsModels = getParameter("view") === "models";
  getElement("toggle-filters").textContent = filterCount ? `Filters · ${filterCount}` : "Filters";
  getElement("clear-filters").hidden = !filterCount;
  getElement("axes").hidden = !isComparing();
  for (const id of ["search", "toggle-filters", "filters", "listing"]) getElement(id).hidden = showsModels;
  getElement("statistics").hidden = !showsModels;
  getElement("choice-notice").hidden = showsModels || !manualSteps.length;
}

function applyFilters(values) {
  setParameters({ ...values, page: "" }, { addsHistoryEntry: "view" in values });
  rebuildListing();
  scrollTo(0, 0);
}

export function initializeToolbar() {
  const name = overview.destination.split(/[\\/]/).filter(Boolean).pop() ?? "Gallery";
  document.title = `${name} · gallery`;
  const texts = {
    name,
    destination: overview.destination,
    "row-count": formatNumber(overview.rowCount),
    "result-count": formatNumber(overview.resultCount),
    spent: overview.spent,
    "spent-note": overview.spentNote,
    "manual-steps": manualSteps.join(", "),
  };
  for (const [id, text] of Object.entries(texts)) getElement(id).textContent = text;
  toolbarFields.across.append(...AXES.map((axis) => new Option(axis.replace(/^matrix\./, ""), axis)));

  const noFilters = Object.fromEntries(FILTER_NAMES.map((filterName) => [filterName, ""]));
  getElement("toolbar").oninput = ({ target }) =>
    applyFilters({ [target.name]: target.value, ...(target.name === "column" && { value: "" }) });
  getElement("toolbar").onsubmit = (event) => event.preventDefault();
  getElement("clear-filters").onclick = () => applyFilters(noFilters);
  getElement("show-undecided").onclick = () => applyFilters({ ...noFilters, verdict: "undecided" });
  getElement("toggle-filters").onclick = ({ target }) => {
    target.ariaExpanded = target.ariaExpanded !== "true";
  };
}
