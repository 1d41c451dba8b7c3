// The matching results in display order, their pages, and the cursor.
import { allResults, getOwnValue, getPrompt, overview, selectByStep } from "./data.js";
import { emitEvent } from "./dom.js";
import { getParameter, setParameters } from "./location.js";
import { compileFilter } from "./search.js";

const PAGE_SIZE = 60;

export const listing = { results: [], pageStarts: [0], pageIndex: 0, cursor: 0 };
let matchingResults = [];
let filteredCount = 0;
let isCursorSet = false;

export const getCurrentResult = () => listing.results[listing.cursor];
export const isComparing = () => getParameter("view") === "compare";
export const listPageResults = () =>
  listing.results.slice(listing.pageStarts[listing.pageIndex], listing.pageStarts[listing.pageIndex + 1]);

/** The dimensions that the comparison can place across, the most likely first. */
export const AXES = [
  ...overview.matrixNames.map((name) => (name === "model" ? name : `matrix.${name}`)),
  ...(overview.hasCandidates ? ["candidate"] : []),
  ...(overview.matrixNames.includes("model") ? [] : ["model"]),
  ...(selectByStep.size > 1 ? ["step"] : []),
];
export const getAxis = () => (AXES.includes(getParameter("across")) ? getParameter("across") : AXES[0]);

export function getColumnLabel(result) {
  const axis = getAxis();
  if (axis === "candidate") return `Candidate ${result.candidate}`;
  return axis.startsWith("matrix.") ? (getOwnValue(result.matrix, axis.slice(7)) ?? "–") : result[axis];
}

export function getGroupKey(result) {
  return isComparing() && getParameter("down") === "prompt" ? getPrompt(result) : result.rowId;
}

/** Steps have different models and matrices, so a comparison shows one step unless steps are its columns. */
export function getComparedStep() {
  if (!isComparing() || getAxis() === "step") return undefined;
  return getParameter("step") || overview.steps[0]?.[0];
}

function sortForComparison(results) {
  const labels = [...new Set(results.map(getColumnLabel))];
  const columnIndexes = new Map(labels.map((label, index) => [label, index]));
  const getColumnIndex = (result) => columnIndexes.get(getColumnLabel(result));
  return [...Map.groupBy(results, getGroupKey).values()].flatMap((group) =>
    group.sort((first, second) => getColumnIndex(first) - getColumnIndex(second)),
  );
}

/** A page ends between groups, unless one group would make it more than twice `PAGE_SIZE`. */
function computePageStarts(results) {
  const starts = [0];
  for (let index = PAGE_SIZE; index < results.length; index += 1) {
    const isBoundary = getGroupKey(results[index]) !== getGroupKey(results[index - 1]);
    if (isBoundary || index - starts.at(-1) >= 2 * PAGE_SIZE) {
      starts.push(index);
      index += PAGE_SIZE - 1;
    }
  }
  return starts;
}

/** Filter the newly loaded results. Earlier matches stay listed, even if a verdict has changed since. */
export function extendListing() {
  const previousResult = isCursorSet ? getCurrentResult() : undefined;
  const [matchesFilter, step] = [compileFilter(), getComparedStep()];
  const added = allResults
    .slice(filteredCount)
    .filter((result) => (!step || result.step === step) && matchesFilter(result));
  matchingResults = matchingResults.concat(added);
  filteredCount = allResults.length;
  listing.results = isComparing() ? sortForComparison(matchingResults) : matchingResults;
  listing.pageStarts = computePageStarts(listing.results);

  const openId = getParameter("open");
  const index = listing.results.findIndex((result) =>
    openId ? result.id === openId : result === previousResult,
  );
  const pageNumber = Math.min(
    Math.max(1, Number.parseInt(getParameter("page")) || 1),
    listing.pageStarts.length,
  );
  placeCursor(index >= 0 ? index : listing.pageStarts[pageNumber - 1]);
  emitEvent("listing");
}

export function rebuildListing({ keepsCursor = false } = {}) {
  matchingResults = [];
  filteredCount = 0;
  isCursorSet &&= keepsCursor;
  extendListing();
}

function placeCursor(index) {
  listing.cursor = index;
  listing.pageIndex = listing.pageStarts.findLastIndex((start) => start <= index);
}

export function moveCursor(index) {
  if (!listing.results[index]) return;
  const isOpen = getParameter("open") === getCurrentResult()?.id;
  placeCursor(index);
  isCursorSet = true;
  setParameters({
    page: listing.pageIndex ? listing.pageIndex + 1 : "",
    open: isOpen ? getCurrentResult().id : "",
  });
  emitEvent("cursor");
}

export function showPage(pageIndex) {
  moveCursor(listing.pageStarts[Math.min(Math.max(0, pageIndex || 0), listing.pageStarts.length - 1)]);
  scrollTo(0, 0);
}
