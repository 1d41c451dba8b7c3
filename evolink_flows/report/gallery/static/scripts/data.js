// The loaded results, and their indexes.
import { getElement } from "./dom.js";

export const pageData = JSON.parse(getElement("gallery-data").textContent);
export const overview = pageData.overview;
export const selectByStep = new Map(overview.steps);
export const allResults = [];
export const resultsByRow = new Map();
export const resultsByAttempt = new Map();

const NO_ITEMS = Object.freeze([]);
const NO_VALUES = Object.freeze({});

export function addResults(records, shardNumber) {
  for (const result of records) {
    result.shardNumber = shardNumber;
    result.rowId ??= result.id;
    result.candidate ??= 1;
    result.verdict ??= null;
    result.select ??= selectByStep.get(result.step);
    result.matrix ??= NO_VALUES;
    result.meta ??= NO_VALUES;
    for (const name of [
      "files",
      "checks",
      "outputs",
      "warnings",
      "references",
      "parentIds",
      "earlierAttempts",
    ]) {
      result[name] ??= NO_ITEMS;
    }
    allResults.push(result);
    if (result.attemptId) resultsByAttempt.set(result.attemptId, result);
    if (!resultsByRow.get(result.rowId)?.push(result)) resultsByRow.set(result.rowId, [result]);
  }
}

export const getPrompt = (result) => result.input.prompt ?? result.input.input ?? "";
export const getOwnValue = (values, name) => (Object.hasOwn(values, name) ? values[name] : undefined);
export const isManualStep = (step) => selectByStep.get(step) === "manual";
export const isChosenManually = (result) => result.select === "manual";
export const isReviewable = (result) =>
  Boolean(result?.attemptId) && ["stored", "pending_checks", "rejected"].includes(result.status);
export const listFailedChecks = (attempt) =>
  attempt.checks?.filter((check) => check.status === "failed") ?? [];

/** Return the results of the same row and step, including `result`. */
export function listAlternatives(result) {
  return resultsByRow.get(result.rowId).filter((other) => other.step === result.step);
}

/** Return a label that distinguishes `result` from its alternatives. */
export function describeVariant(result) {
  const hasCandidates = listAlternatives(result).some((other) => other.candidate > 1);
  // The model is shown apart from this label.
  const values = Object.entries(result.matrix).flatMap(([name, value]) => (name === "model" ? [] : [value]));
  const parts = [...(hasCandidates ? [`#${result.candidate}`] : []), ...values];
  return parts.join(" · ") || result.matrix.model || (selectByStep.size > 1 ? result.step : result.id);
}
