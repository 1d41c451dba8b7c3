// "Which model is worth it": the stored statistics, adjusted by the verdicts made since.
import { createBadge } from "./cards.js";
import { isChosenManually, isManualStep, overview, resultsByAttempt, selectByStep } from "./data.js";
import { createElement, createText, formatCount, formatNumber, formatSeconds, getElement } from "./dom.js";
import { getStatus, getVerdict, savedChanges, unsavedChanges } from "./verdicts.js";

const MIN_RELIABLE_SAMPLE_SIZE = 20;

function computeStatistics() {
  const items = overview.statistics.map((item) => ({ ...item }));
  for (const attemptId of new Set([...savedChanges.keys(), ...unsavedChanges.keys()])) {
    const result = resultsByAttempt.get(attemptId);
    const item = items.find(({ step, model }) => step === result?.step && model === result.model);
    if (!item) continue;
    const isKept = (status, verdict) =>
      status === "stored" && (!isChosenManually(result) || verdict === "accept");
    item.kept_count += isKept(getStatus(result), getVerdict(result)) - isKept(result.status, result.verdict);
    item.rejected_count += (getStatus(result) === "rejected") - (result.status === "rejected");
  }
  for (const item of items) {
    const isDefined = item.kept_count && (item.cost || !item.unknown_cost_count);
    item.costPerKept = isDefined ? item.cost / item.kept_count : Infinity;
  }
  return items;
}

/** Rounds up, as the command line does. */
function formatCost(item, amount) {
  if (amount === Infinity) return "–";
  if (item.unknown_cost_count && !amount) return "unknown";
  const prefix = item.unknown_cost_count ? "≥ " : "";
  const units = Math.ceil(amount);
  if (item.currency === "credits") return prefix + formatCount(units, "credit");
  // The rule of `Currency.format_amount`.
  const exponent = Math.floor(Math.log10(units / overview.ucPerUsd));
  const digits = units > 0 && exponent < 0 ? Math.max(4, 2 - exponent) : 2;
  const dollars = Math.ceil((units * 10 ** digits) / overview.ucPerUsd) / 10 ** digits;
  return `${prefix}$${dollars.toLocaleString("en", { minimumFractionDigits: digits })}`;
}

const formatRate = (count, total) =>
  total ? (count / total).toLocaleString("en", { style: "percent", maximumFractionDigits: 1 }) : "–";

const STATISTICS_COLUMNS = [
  ["Cost per kept result", (item) => formatCost(item, item.costPerKept)],
  ["Kept", (item) => formatNumber(item.kept_count)],
  ["Attempts", (item) => formatNumber(item.attempt_count)],
  ["Cost", (item) => formatCost(item, item.cost)],
  ["Failed", (item) => formatRate(item.failed_count, item.attempt_count)],
  ["Rejected", (item) => formatRate(item.rejected_count, item.delivered_count)],
  [
    "Median time",
    (item) => (item.median_generation_seconds === null ? "–" : formatSeconds(item.median_generation_seconds)),
  ],
];

function createStatisticsTable(items) {
  const headings = ["Model", ...STATISTICS_COLUMNS.map(([title]) => title)];
  const rows = items.map((item) =>
    createElement(
      "tr",
      {},
      createElement(
        "th",
        { scope: "row" },
        item.model,
        " ",
        item.attempt_count < MIN_RELIABLE_SAMPLE_SIZE && createBadge("pending", "small sample"),
      ),
      ...STATISTICS_COLUMNS.map(([, formatCell]) => createElement("td", {}, formatCell(item))),
    ),
  );
  return createElement(
    "div.scroller",
    {},
    createElement(
      "table",
      {},
      createElement(
        "thead",
        {},
        createElement("tr", {}, ...headings.map((title) => createElement("th", { scope: "col" }, title))),
      ),
      createElement("tbody", {}, ...rows),
    ),
  );
}

function createCostChart(items) {
  const maxCost = Math.max(...items.map((item) => item.costPerKept).filter(Number.isFinite), 1);
  const createSegment = (className, amount) => {
    const segment = createElement(`span.${className}`);
    segment.style.width = `calc((100% - 7em) * ${amount / maxCost})`;
    return segment;
  };
  const bars = items.flatMap((item) => {
    const costPerAttempt = item.cost / item.attempt_count;
    const content = Number.isFinite(item.costPerKept)
      ? [
          createSegment("attempt-cost", costPerAttempt),
          createSegment("discarded-cost", item.costPerKept - costPerAttempt),
          createText("strong", formatCost(item, item.costPerKept)),
        ]
      : [createText("span.muted", item.kept_count ? "cost unknown" : "nothing kept yet")];
    return [createText("span.bar-label", item.model), createElement("div.bar", {}, ...content)];
  });
  return createElement(
    "figure.chart",
    {},
    createElement(
      "figcaption",
      {},
      createText("strong", "Cost per kept result"),
      createElement("span", {}, createElement("i.attempt-cost"), "One attempt, on average"),
      createElement("span", {}, createElement("i.discarded-cost"), "Attempts that were not kept"),
    ),
    createElement("div.bars", {}, ...bars),
  );
}

export function renderStatistics() {
  const sections = [...Map.groupBy(computeStatistics(), (item) => item.step)].map(([step, items]) => {
    items.sort((first, second) => first.costPerKept - second.costPerKept || 0);
    return createElement(
      "section",
      {},
      selectByStep.size > 1 && createText("h3", step),
      createCostChart(items),
      createStatisticsTable(items),
    );
  });
  const explanation = sections.length
    ? "Every finished attempt counts, including replaced ones. A result is kept if it is stored and not rejected" +
      (overview.steps.some(([step]) => isManualStep(step))
        ? "; in a step with manual selection, if you accepted it."
        : ".")
    : "No attempt has finished yet.";
  getElement("statistics").replaceChildren(
    createText("h2", "Which model is worth it"),
    createText("p.muted", explanation),
    ...sections,
  );
}
