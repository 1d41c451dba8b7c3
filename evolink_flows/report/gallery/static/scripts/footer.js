// The bar that stays on screen: progress, verdict buttons, save status and the next steps.
import { isReviewable, overview } from "./data.js";
import { createElement, formatCount, formatNumber, getElement } from "./dom.js";
import { getCurrentResult, listing, moveCursor } from "./listing.js";
import { getParameter } from "./location.js";
import { downloadVerdicts, saveErrors, savesToServer } from "./persistence.js";
import { canUndo, reviewCurrentResult, setVerdicts, showNextUnreviewed, undoVerdicts } from "./review.js";
import { getCount, savedChanges, unsavedChanges } from "./verdicts.js";

export const isListingVisible = () => getParameter("view") !== "models";

function describeSaveStatus() {
  if (!savesToServer)
    return unsavedChanges.size ? `${formatCount(unsavedChanges.size, "verdict")} in this browser only` : "";
  if (unsavedChanges.size)
    return saveErrors.write ? `${formatNumber(unsavedChanges.size)} not saved` : "Saving…";
  return savedChanges.size && !saveErrors.refusal ? "Saved" : "";
}

export function renderFooter() {
  const [reviewed, unreviewed, undecided] = ["reviewed", "unreviewed", "undecided"].map(getCount);
  const total = reviewed + unreviewed;
  getElement("reviewed-count").textContent = `${formatNumber(reviewed)} of ${formatNumber(total)} reviewed`;
  getElement("undecided-count").textContent = undecided
    ? `${formatCount(undecided, "row")} ${undecided === 1 ? "needs" : "need"} a choice`
    : "";
  Object.assign(getElement("progress"), { max: total || 1, value: reviewed });

  const isEnabled = {
    accept: isReviewable(getCurrentResult()),
    reject: isReviewable(getCurrentResult()),
    undo: canUndo(),
    "previous-result": listing.cursor > 0,
    "next-result": listing.cursor < listing.results.length - 1,
    "next-unreviewed": unreviewed > 0,
  };
  for (const [id, enabled] of Object.entries(isEnabled))
    getElement(id).disabled = !enabled || !isListingVisible();

  const error = saveErrors.write || saveErrors.refusal || saveErrors.poll;
  // Rewriting an unchanged live region would make a screen reader repeat it.
  for (const [id, text] of [
    ["save-error", error],
    ["save-status", describeSaveStatus()],
  ]) {
    if (getElement(id).textContent !== text) getElement(id).textContent = text;
  }
  getElement("save-error").hidden = !error;
  getElement("export-step").hidden = savesToServer && !saveErrors.write;
  getElement("save-verdicts").disabled = !unsavedChanges.size;
  getElement("matching-count").textContent = `${formatCount(listing.results.length, "matching result")}:`;
}

export function showNextSteps() {
  getElement("next-steps").showModal();
}

export function initializeFooter() {
  for (const [name, command] of Object.entries(overview.commands)) {
    // One element per word, so that a line does not break at a flag's hyphens.
    const words = command.split(" ").flatMap((word) => [" ", createElement("span", {}, word)]);
    getElement(`${name}-command`).append(...words.slice(1));
  }
  getElement("save-verdicts").textContent = `Save ${overview.verdictsFile}`;
  getElement("finish").textContent = savesToServer ? "Next steps" : "Save…";
  const reviewMatching = (verdict) => {
    setVerdicts(listing.results, verdict);
    getElement("next-steps").close();
  };
  const actions = {
    accept: () => reviewCurrentResult("accept"),
    reject: () => reviewCurrentResult("reject"),
    undo: undoVerdicts,
    finish: showNextSteps,
    "previous-result": () => moveCursor(listing.cursor - 1),
    "next-result": () => moveCursor(listing.cursor + 1),
    "next-unreviewed": showNextUnreviewed,
    "show-help": () => getElement("help").showModal(),
    "save-verdicts": downloadVerdicts,
    "reject-matching": () => reviewMatching("reject"),
    "clear-matching": () => reviewMatching(null),
  };
  for (const [id, action] of Object.entries(actions)) getElement(id).onclick = action;

  const footer = document.querySelector("footer");
  new ResizeObserver(() => {
    document.documentElement.style.setProperty("--footer-height", `${footer.offsetHeight}px`);
  }).observe(footer);
}
