// Verdicts that are newer than the page's data, and the state that follows from them.
import {
  isChosenManually,
  isReviewable,
  listAlternatives,
  listFailedChecks,
  resultsByAttempt,
  resultsByRow,
} from "./data.js";
import { emitEvent } from "./dom.js";

// Both map an attempt id to { verdict, sequence }. An unsaved change overrides a saved one.
export const savedChanges = new Map();
export const unsavedChanges = new Map();
let lastSequence = 0;

const getChange = (result) => unsavedChanges.get(result.attemptId) ?? savedChanges.get(result.attemptId);
export const getVerdict = (result) => (getChange(result) ?? result).verdict;

export function getStatus(result) {
  const verdict = getVerdict(result);
  if (verdict === result.verdict || !isReviewable(result)) return result.status;
  const isRejected = verdict ? verdict === "reject" : listFailedChecks(result).length > 0;
  if (isRejected) return "rejected";
  return !verdict && result.checks?.some((check) => check.status === "error") ? "pending_checks" : "stored";
}

const listAccepted = (result) => listAlternatives(result).filter((other) => getVerdict(other) === "accept");

/** Return the alternative of `result` that was accepted last, if the page can tell which. */
export function findChoice(result) {
  const accepted = listAccepted(result);
  const getOrder = (other) => getChange(other)?.sequence ?? (other.selected ? 0 : -1);
  const last = accepted.toSorted((first, second) => getOrder(first) - getOrder(second)).at(-1);
  return accepted.length > 1 && getOrder(last) < 0 ? undefined : last;
}

export function isPassedOn(result) {
  if (isChosenManually(result)) return findChoice(result) === result;
  return result.select !== "all" && result.selected && getStatus(result) === "stored";
}

export function needsChoice(result) {
  return isChosenManually(result) && isReviewable(result) && !listAccepted(result).length;
}

/** A choice in a manual step completes the review of all its alternatives. */
export function isUnreviewed(result) {
  return isReviewable(result) && !getVerdict(result) && (!isChosenManually(result) || needsChoice(result));
}

// Counts are updated by row, so a verdict takes the same time in a destination of any size.
const counts = new Map();
const countedKeysByRow = new Map();
export const getCount = (key) => counts.get(key) ?? 0;

export function recountRows(results) {
  for (const rowId of new Set(results.map((result) => result.rowId))) {
    const row = resultsByRow.get(rowId);
    const keys = row.map(getStatus);
    for (const result of row.filter(isReviewable))
      keys.push(isUnreviewed(result) ? "unreviewed" : "reviewed");
    if (row.some(needsChoice)) keys.push("undecided");
    for (const key of countedKeysByRow.get(rowId) ?? []) counts.set(key, getCount(key) - 1);
    for (const key of keys) counts.set(key, getCount(key) + 1);
    countedKeysByRow.set(rowId, keys);
  }
}

/** Apply [attempt id, change] pairs, oldest first, to `changes`. A null change removes the entry. */
export function applyChanges(changes, entries) {
  for (const [attemptId, change] of entries) {
    changes.delete(attemptId);
    if (change) changes.set(attemptId, { ...change, sequence: ++lastSequence });
  }
  recountRows(entries.map(([attemptId]) => resultsByAttempt.get(attemptId)).filter(Boolean));
  emitEvent("verdicts");
}
