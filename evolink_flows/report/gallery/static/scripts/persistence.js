// Saves verdicts: to the server if it can record them, otherwise to local storage and a CSV file.
import { overview, pageData, resultsByAttempt } from "./data.js";
import { createElement, emitEvent, getElement } from "./dom.js";
import { isFullyLoaded } from "./shards.js";
import { applyChanges, savedChanges, unsavedChanges } from "./verdicts.js";

const POLL_INTERVAL_MS = 2000;
const REQUEST_TIMEOUT_MS = 60_000;
const STORAGE_KEY = `evolink-flows verdicts ${overview.destination}`;

export const savesToServer = Boolean(pageData.server?.canSave);
export const saveErrors = { write: "", refusal: "", poll: "" };
let serverToken = pageData.server?.token;
let isSending = false;
let writeCount = 0;
let lastPolledChanges = "[]";

function buildChange(result, verdict) {
  const previous = unsavedChanges.get(result.attemptId);
  const wasExported = Boolean(previous?.wasExported || previous?.exportedVersion);
  // An undone verdict is left out of the file, where it could overwrite another reviewer's.
  if (!savesToServer && !wasExported && verdict === result.verdict && verdict !== "accept") return null;
  return { verdict, wasExported, csvId: result.csvId ?? result.id, baseVerdict: result.verdict };
}

/** Set the verdicts of [result, verdict] pairs on screen, and start saving them. */
export function saveVerdicts(pairs) {
  const entries = pairs.map(([result, verdict]) => [result.attemptId, buildChange(result, verdict)]);
  saveErrors.refusal = "";
  applyChanges(unsavedChanges, entries);
  if (savesToServer) sendChanges();
  else storeChanges();
}

async function requestVerdicts(options) {
  const signal = AbortSignal.timeout(REQUEST_TIMEOUT_MS);
  const response = await fetch("api/verdicts", { ...options, signal }).catch(() => {
    throw new Error("The server does not respond. Is `evolink-flows view` still running?");
  });
  if (!response.ok) throw Object.assign(new Error(await response.text()), { status: response.status });
  return response;
}

// One request at a time, because the order decides which result was accepted last.
async function sendChanges() {
  if (isSending) return;
  isSending = true;
  for (const [attemptId, change] of unsavedChanges) {
    writeCount += 1;
    try {
      await requestVerdicts({
        method: "POST",
        headers: { "Content-Type": "application/json", "X-Gallery-Token": serverToken },
        body: JSON.stringify({ attemptId, verdict: change.verdict }),
      });
      savedChanges.set(attemptId, change);
    } catch (error) {
      if (error.status !== 422) {
        saveErrors.write = `Not saved yet, retrying. ${error.message}`;
        break;
      }
      saveErrors.refusal = `The verdict on ${change.csvId} was not saved. ${error.message}`;
    }
    saveErrors.write = "";
    lastPolledChanges = null;
    if (unsavedChanges.get(attemptId) === change) applyChanges(unsavedChanges, [[attemptId, null]]);
  }
  isSending = false;
  emitEvent("verdicts");
}

async function pollChanges() {
  const writeCountBefore = isSending ? null : writeCount;
  try {
    const { changes, version, token } = await (await requestVerdicts()).json();
    serverToken = token;
    saveErrors.poll = "";
    getElement("outdated-notice").hidden = version === pageData.version;
    // A response that overlaps a write may predate it.
    if (
      writeCountBefore === writeCount &&
      !unsavedChanges.size &&
      JSON.stringify(changes) !== lastPolledChanges
    ) {
      lastPolledChanges = JSON.stringify(changes);
      applyChanges(
        savedChanges,
        changes.map(([attemptId, verdict]) => [attemptId, { verdict }]),
      );
    }
  } catch (error) {
    saveErrors.poll = `Verdicts on screen may be out of date. ${error.message}`;
  }
  if (savesToServer && unsavedChanges.size) sendChanges();
  emitEvent("saveStatus");
  schedulePoll();
}

function schedulePoll() {
  // Each poll reads the ledger, which a tab in the background does not need.
  setTimeout(
    () => (document.hidden && !unsavedChanges.size ? schedulePoll() : pollChanges()),
    POLL_INTERVAL_MS,
  );
}

function storeChanges() {
  try {
    localStorage.setItem(STORAGE_KEY, JSON.stringify([...unsavedChanges]));
    saveErrors.write = "";
  } catch {
    saveErrors.write = `This browser cannot store the verdicts. Save ${overview.verdictsFile} before you leave.`;
  }
  emitEvent("saveStatus");
}

function restoreChanges() {
  try {
    const entries = JSON.parse(localStorage.getItem(STORAGE_KEY)) ?? [];
    applyChanges(unsavedChanges, [
      ...[...unsavedChanges.keys()].map((attemptId) => [attemptId, null]),
      ...entries,
    ]);
  } catch {
    // The browser denies storage, which `storeChanges` reports at the first verdict.
  }
}

/** Drop exported changes once the ledger has them, or they would override its later verdicts. */
export function pruneChanges() {
  const obsolete = [...unsavedChanges].filter(([attemptId, change]) => {
    if (!change.exportedVersion || change.exportedVersion === pageData.version) return false;
    const result = resultsByAttempt.get(attemptId);
    if (!result) return isFullyLoaded();
    if (result.verdict !== change.baseVerdict) return true;
    return result.verdict === change.verdict && (result.verdict !== "accept" || result.selected);
  });
  if (!obsolete.length) return;
  applyChanges(
    unsavedChanges,
    obsolete.map(([attemptId]) => [attemptId, null]),
  );
  storeChanges();
}

export function downloadVerdicts() {
  const quoteCell = (text) => `"${text.replaceAll('"', '""')}"`;
  const lines = ["id,attempt_id,verdict"];
  for (const [attemptId, change] of unsavedChanges) {
    // An attempt that was replaced since the verdict is no longer in the page.
    if (isFullyLoaded() && !resultsByAttempt.has(attemptId)) continue;
    lines.push(`${quoteCell(change.csvId)},${quoteCell(attemptId)},${change.verdict ?? "clear"}`);
    change.exportedVersion = pageData.version;
  }
  const file = new Blob([lines.join("\r\n"), "\r\n"], { type: "text/csv;charset=utf-8" });
  createElement("a", { href: URL.createObjectURL(file), download: overview.verdictsFile }).click();
  if (!savesToServer) storeChanges();
}

/** Resolves when the verdicts that are newer than the page have been applied. */
export async function startPersistence() {
  addEventListener("beforeunload", (event) => {
    if (unsavedChanges.size && (savesToServer || saveErrors.write)) event.preventDefault();
  });
  if (!savesToServer) {
    restoreChanges();
    pruneChanges();
    addEventListener("storage", (event) => event.key === STORAGE_KEY && restoreChanges());
  }
  if (pageData.server) await pollChanges();
}
