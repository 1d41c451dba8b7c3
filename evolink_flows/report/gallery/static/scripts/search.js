// Turns the URL's filters into a predicate on results.
import { getOwnValue, listFailedChecks } from "./data.js";
import { getParameter } from "./location.js";
import { getStatus, getVerdict, isPassedOn, isUnreviewed, needsChoice } from "./verdicts.js";

export const VERDICT_FILTERS = new Map([
  ["unreviewed", { label: "Unreviewed", test: isUnreviewed }],
  ["accept", { label: "Accepted", test: (result) => getVerdict(result) === "accept" }],
  ["reject", { label: "Rejected", test: (result) => getVerdict(result) === "reject" }],
  ["undecided", { label: "Needs a choice", test: needsChoice, needsManualStep: true }],
  ["selected", { label: "Passed on", test: isPassedOn, needsManualStep: true }],
]);
export const ANY_CHECK = "*";

const normalizeText = (text) =>
  text
    .normalize("NFKD")
    .replace(/[\u0300-\u036f]/g, "")
    .toLowerCase();

function getSearchText(result) {
  if (result.searchText === undefined) {
    const values = [result.input, result.meta, result.matrix, ...result.outputs].flatMap(Object.values);
    const reasons = listFailedChecks(result).flatMap((check) => [check.name, check.reason]);
    const fields = [result.id, result.model, result.error, ...result.warnings, ...reasons, ...values];
    result.searchText = normalizeText(fields.join("\n"));
  }
  return result.searchText;
}

/** A word matches anywhere in the text. A quoted phrase matches whole words only. */
function compileQuery(query) {
  return [...query.matchAll(/["“”]([^"“”]+)["“”]?|[^\s"“”]+/g)].map(([word, phrase]) => {
    if (!phrase) {
      const text = normalizeText(word);
      return (result) =>
        result.taskId === word || result.attemptId === word || getSearchText(result).includes(text);
    }
    const words = normalizeText(phrase).trim().split(/\s+/).map(RegExp.escape).join("\\s+");
    const pattern = new RegExp(`(?<![\\p{Ll}\\p{N}])${words}(?![\\p{Ll}\\p{N}])`, "u");
    return (result) => pattern.test(getSearchText(result));
  });
}

export function compileFilter() {
  const [step, verdict, status, model, check, column, value] = [
    "step",
    "verdict",
    "status",
    "model",
    "check",
    "column",
    "value",
  ].map(getParameter);
  const predicates = [
    step && ((result) => result.step === step),
    status && ((result) => getStatus(result) === status),
    model && ((result) => result.model === model),
    check && ((result) => listFailedChecks(result).some(({ name }) => check === ANY_CHECK || name === check)),
    column && value && ((result) => getOwnValue(result.meta, column) === value),
    VERDICT_FILTERS.get(verdict)?.test,
    ...compileQuery(getParameter("q")),
  ].filter(Boolean);
  return (result) => predicates.every((predicate) => predicate(result));
}
