// The reviewer's commands: verdicts, undo, and moving on.
import { isChosenManually, isReviewable, listAlternatives } from "./data.js";
import { getCurrentResult, listing, moveCursor } from "./listing.js";
import { saveVerdicts } from "./persistence.js";
import { findChoice, getVerdict, isUnreviewed } from "./verdicts.js";
import { revealResult } from "./viewer.js";

const undoStack = [];
export const canUndo = () => undoStack.length > 0;

export function setVerdicts(results, verdict) {
  // Accepting an accepted result again is a change if it makes that result the row's choice.
  const changesChoice = (result) =>
    verdict === "accept" && isChosenManually(result) && findChoice(result) !== result;
  const changed = results.filter(
    (result) => isReviewable(result) && (getVerdict(result) !== verdict || changesChoice(result)),
  );
  if (!changed.length) return;
  // The previous choices are restored last, so that they are again the ones accepted last.
  const choices = changed
    .filter((result) => isChosenManually(result))
    .map(findChoice)
    .filter(Boolean);
  undoStack.push([...changed, ...new Set(choices)].map((result) => [result, getVerdict(result)]));
  saveVerdicts(changed.map((result) => [result, verdict]));
}

export function undoVerdicts() {
  const previousVerdicts = undoStack.pop();
  if (!previousVerdicts) return;
  saveVerdicts(previousVerdicts);
  revealResult(previousVerdicts[0][0]);
}

/** Move to the next result that satisfies `predicate`, if there is one. */
function advanceCursor(predicate, { wrapsAround = false } = {}) {
  const { results, cursor } = listing;
  const end = wrapsAround ? cursor + results.length : results.length - 1;
  for (let index = cursor + 1; index <= end; index += 1) {
    if (predicate(results[index % results.length])) return moveCursor(index % results.length);
  }
}

export const showNextUnreviewed = () => advanceCursor(isUnreviewed, { wrapsAround: true });

/** Set the current result's verdict and move on. A choice also skips its alternatives. */
export function reviewCurrentResult(verdict) {
  const result = getCurrentResult();
  if (!isReviewable(result)) return;
  setVerdicts([result], verdict);
  const skipped = verdict === "accept" && isChosenManually(result) ? listAlternatives(result) : [];
  if (verdict) advanceCursor((other) => isReviewable(other) && !skipped.includes(other));
}
