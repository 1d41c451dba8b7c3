// Lays out the current page: as cards, as one chain per row, or as the comparison table.
import { createBadge, createCard, updateCard } from "./cards.js";
import { describeVariant, getPrompt, isChosenManually, overview, selectByStep } from "./data.js";
import { createElement, createText, formatCount, formatNumber, getElement } from "./dom.js";
import {
  getAxis,
  getColumnLabel,
  getComparedStep,
  getCurrentResult,
  getGroupKey,
  isComparing,
  listing,
  listPageResults,
} from "./listing.js";
import { getParameter } from "./location.js";
import { needsChoice } from "./verdicts.js";

export const cardsByResult = new Map();
const choiceBadges = new Map();
let renderedLayout;

function addCard(result, options) {
  cardsByResult.set(result, createCard(result, options));
  return cardsByResult.get(result);
}

const addCompactCard = (result) => addCard(result, { title: describeVariant(result), isCompact: true });

function addChoiceBadge(results) {
  if (!results.some((result) => isChosenManually(result))) return null;
  choiceBadges.set(results, createBadge("undecided", "needs a choice"));
  return choiceBadges.get(results);
}

function createChain([rowId, results]) {
  const steps = [...Map.groupBy(results, (result) => result.step)].map(([step, stepResults]) => {
    const prompts = new Set(stepResults.map(getPrompt));
    const cards = stepResults.map(addCompactCard);
    const element = createElement(
      "div.step",
      {},
      createElement(
        "div.step-title",
        {},
        selectByStep.size > 1 && createText("strong", step),
        addChoiceBadge(stepResults),
        prompts.size === 1 && createText("span.muted", [...prompts][0]),
      ),
      createElement("div.step-cards", {}, ...cards),
    );
    element.style.setProperty("--card-count", cards.length);
    return element;
  });
  return createElement(
    "section.chain",
    {},
    createElement(
      "div.chain-title",
      {},
      createText("h2", rowId),
      createText("span.muted", Object.values(results[0].meta).filter((value) => value !== rowId).join(" · ")),
    ),
    createElement("div.steps", {}, ...steps),
  );
}

function createComparison(results) {
  const labels = [...new Set(results.map(getColumnLabel))];
  const rows = [...Map.groupBy(results, getGroupKey)].map(([key, group]) => {
    const cells = Map.groupBy(group, getColumnLabel);
    const isByPrompt = getParameter("down") === "prompt";
    const addCellCard = isByPrompt ? (result) => addCard(result, { isCompact: true }) : addCompactCard;
    return createElement(
      "tr",
      {},
      createElement(
        "th",
        { scope: "row" },
        !isByPrompt && createText("h2", key),
        createText("p.prompt", getPrompt(group[0])),
        addChoiceBadge(group),
      ),
      ...labels.map((label) =>
        createElement("td", {}, createElement("div.cell", {}, ...(cells.get(label) ?? []).map(addCellCard))),
      ),
    );
  });
  const headings = labels.map((label) => createElement("th", { scope: "col" }, label));
  const table = createElement(
    "table.comparison",
    {},
    createElement(
      "thead",
      {},
      createElement(
        "tr",
        {},
        createElement("td", {}, getComparedStep() && selectByStep.size > 1 && getComparedStep()),
        ...headings,
      ),
    ),
    createElement("tbody", {}, ...rows),
  );
  table.style.setProperty("--column-count", labels.length);
  return createElement("div.scroller", {}, table);
}

function createLayout(results) {
  if (isComparing()) return [createComparison(results)];
  if (overview.rowCount < overview.resultCount)
    return [createElement("div.chains", {}, ...[...Map.groupBy(results, getGroupKey)].map(createChain))];
  return [createElement("div.cards", {}, ...results.map((result) => addCard(result)))];
}

function renderPagination(shownCount) {
  const { results, pageStarts, pageIndex } = listing;
  const start = pageStarts[pageIndex];
  const range =
    pageStarts.length > 1 ? `${formatNumber(start + 1)}–${formatNumber(start + shownCount)} of ` : "";
  getElement("showing").textContent = shownCount
    ? range + formatCount(results.length, "result")
    : "No results match.";
  getElement("pages").hidden = pageStarts.length === 1;
  Object.assign(getElement("page-number"), { value: pageIndex + 1, max: pageStarts.length });
  getElement("page-count").textContent = `of ${formatNumber(pageStarts.length)}`;
  getElement("previous-page").disabled = pageIndex === 0;
  getElement("next-page").disabled = pageIndex === pageStarts.length - 1;
}

export function renderGrid() {
  const results = listPageResults();
  const layout = isComparing() ? `${getAxis()} ${getParameter("down")}` : "";
  // Keeping unchanged cards avoids reloading their images when a shard arrives.
  if (
    layout !== renderedLayout ||
    results.length !== cardsByResult.size ||
    !results.every((result) => cardsByResult.has(result))
  ) {
    renderedLayout = layout;
    cardsByResult.clear();
    choiceBadges.clear();
    getElement("grid").replaceChildren(...(results.length ? createLayout(results) : []));
    updateGrid();
  }
  for (const [result, card] of cardsByResult) card.classList.toggle("current", result === getCurrentResult());
  renderPagination(results.length);
}

export function updateGrid() {
  for (const [result, card] of cardsByResult) updateCard(card, result);
  for (const [results, badge] of choiceBadges) badge.hidden = !results.some(needsChoice);
}

export function focusCurrentCard() {
  const card = cardsByResult.get(getCurrentResult());
  card?.focus({ preventScroll: true });
  card?.scrollIntoView({ block: "nearest", inline: "nearest" });
}

/** Return the result whose card is nearest below (`direction` 1) or above (-1) the current one. */
export function findVerticalNeighbor(direction) {
  const origin = cardsByResult.get(getCurrentResult())?.getBoundingClientRect();
  let nearest = { distance: Infinity };
  for (const [result, card] of origin ? cardsByResult : []) {
    const { top, left } = card.getBoundingClientRect();
    const offset = (top - origin.top) * direction;
    const distance = offset * 10 + Math.abs(left - origin.left);
    if (offset > origin.height / 2 && distance < nearest.distance) nearest = { distance, result };
  }
  return nearest.result;
}
