// One result as a card. Clicks are handled in main.js, by `data-action`.
import { getPrompt, isReviewable, listFailedChecks } from "./data.js";
import { createDefinitionList, createElement, createText } from "./dom.js";
import { createPlaceholder, createPreview } from "./media.js";
import { getStatus, getVerdict, isPassedOn } from "./verdicts.js";

const MAX_CARD_FILES = 4;
const MAX_CARD_COLUMNS = 3;

export const getStatusLabel = (status) => (status === "pending_checks" ? "waiting for a check" : status);
export const createBadge = (kind, text = getStatusLabel(kind)) =>
  createElement(`span.badge.${kind}`, {}, text);

export function createBadges(result) {
  const status = getStatus(result);
  if (isPassedOn(result)) return [createBadge("selected", "passed on")];
  if (getVerdict(result) === "accept") return [createBadge("accepted")];
  return status === "stored" ? [] : [createBadge(status)];
}

export function describeCheck(check) {
  const score = typeof check.score === "number" ? ` (${Number(check.score.toPrecision(3))})` : "";
  return `${check.name}${score}${check.reason ? `: ${check.reason}` : ""}`;
}

function createActionButton(selector, action, ariaLabel, ...children) {
  const button = createElement(selector, { type: "button", ariaLabel }, ...children);
  button.dataset.action = action;
  return button;
}

/** A compact card omits the prompt and the kept columns, which its row shows. */
export function createCard(result, { title = result.id, isCompact = false } = {}) {
  const previews = result.files.slice(0, MAX_CARD_FILES).map(createPreview);
  const values = [...Object.entries(isCompact ? {} : result.meta), ...result.outputs.flatMap(Object.entries)];
  const isWaiting = result.status === "blocked" && !result.error?.startsWith("upstream_failed");
  const verdictButtons =
    isReviewable(result) &&
    createElement(
      "span.verdict-buttons",
      {},
      createActionButton("button.reject", "reject", `Reject ${result.id}`, "✕"),
      createActionButton("button.accept", "accept", `Accept ${result.id}`, "✓"),
    );
  const card = createElement(
    "article",
    { tabIndex: -1, ariaLabel: result.id },
    createActionButton(
      "button.previews",
      "open",
      `Open ${result.id}`,
      ...(previews.length ? previews : [createPlaceholder(result)]),
    ),
    createElement("span.badges"),
    createElement(
      "div.card-text",
      {},
      createElement(
        "div.card-title",
        {},
        createElement("h3", { dir: "auto", title: result.id }, title),
        verdictButtons,
      ),
      !isCompact && createText("p.prompt", getPrompt(result)),
      !isWaiting && createText("p.message.error", result.error),
      createText(
        "p.message.failed-checks",
        !result.error && listFailedChecks(result).map(describeCheck).join("\n"),
      ),
      createText("p.message.warning", result.warnings.join("\n")),
      createDefinitionList(values.slice(0, MAX_CARD_COLUMNS)),
      createElement(
        "p.card-footer",
        {},
        createText("span.model", result.model),
        createText("span.cost", result.cost),
      ),
    ),
  );
  card.dataset.id = result.id;
  return card;
}

export function updateCard(card, result) {
  const verdict = getVerdict(result);
  Object.assign(card.dataset, { status: getStatus(result), verdict: verdict ?? "" });
  card.querySelector(".badges").replaceChildren(...createBadges(result));
  for (const button of card.querySelectorAll(".verdict-buttons button")) {
    button.ariaPressed = button.dataset.action === verdict;
  }
}
