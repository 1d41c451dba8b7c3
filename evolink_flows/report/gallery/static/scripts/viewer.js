// The full-screen view of the current result.
import { createBadge, createBadges, describeCheck } from "./cards.js";
import {
  describeVariant,
  getPrompt,
  isChosenManually,
  listFailedChecks,
  resultsByRow,
  selectByStep,
} from "./data.js";
import {
  createDefinitionList,
  createElement,
  createText,
  emitEvent,
  formatNumber,
  formatSeconds,
  getElement,
} from "./dom.js";
import { getCurrentResult, listing, moveCursor, rebuildListing } from "./listing.js";
import { FILTER_NAMES, getParameter, setParameters } from "./location.js";
import {
  buildFileUrl,
  buildThumbnailUrl,
  createFileLink,
  createOriginal,
  createPlaceholder,
  createPreview,
  createReferenceMedia,
  getFileName,
  getMediaTag,
} from "./media.js";
import { getStatus, getVerdict, needsChoice } from "./verdicts.js";
import { renderZoom, resetZoom } from "./zoom.js";

const PREFETCH_COUNT = 2;
const chainButtons = new Map();
let viewedResult;
let viewedFileIndex = 0;

export const isViewerOpen = () => Boolean(viewedResult);

export function openViewer() {
  if (!getCurrentResult()) return;
  setParameters({ open: getCurrentResult().id }, { addsHistoryEntry: true });
  emitEvent("cursor");
}

export function closeViewer() {
  resetZoom();
  setParameters({ open: "" });
  emitEvent("cursor");
}

/** Move the cursor to `result`, clearing the filters if they hide it. */
export function revealResult(result) {
  if (!listing.results.includes(result)) {
    setParameters(Object.fromEntries(["view", ...FILTER_NAMES].map((name) => [name, ""])), {
      addsHistoryEntry: true,
    });
    rebuildListing({ keepsCursor: true });
  }
  moveCursor(listing.results.indexOf(result));
}

export function showFile(index) {
  const file = viewedResult.files[index];
  if (!file && index) return;
  viewedFileIndex = index;
  const media = file
    ? createOriginal(file, { autoplay: true, loop: true, muted: getMediaTag(file.path) === "video" })
    : createPlaceholder(viewedResult);
  if (file?.thumbnail && media.tagName === "IMG") {
    // The cached thumbnail shows until the original has loaded.
    media.style.backgroundImage = `url(${JSON.stringify(buildThumbnailUrl(file))})`;
  }
  media.onload = () => {
    media.style.backgroundImage = "";
    renderZoom();
  };
  getElement("stage").replaceChildren(media);
  for (const [buttonIndex, button] of [...getElement("viewer-files").children].entries()) {
    button.ariaCurrent = buttonIndex === index;
  }
  renderZoom();
}

export const stepFile = (offset) => showFile(viewedFileIndex + offset);

const createFigure = (caption, media) =>
  createElement("figure", {}, media, createText("figcaption", caption));

function createReferenceFigures(result) {
  const parents = resultsByRow.get(result.rowId).filter((other) => result.parentIds.includes(other.id));
  const paths = new Set(result.references.map((reference) => reference.path));
  const otherParents = parents.filter(
    (parent) => parent.files.length && !parent.files.some((file) => paths.has(file.path)),
  );
  return [
    ...result.references.map((reference) =>
      createFigure(
        `Reference · ${getFileName(reference.location)}`,
        createReferenceMedia(reference, result.shardNumber),
      ),
    ),
    ...otherParents.map((parent) => createFigure(`From ${parent.id}`, createOriginal(parent.files[0]))),
  ];
}

function createTile(attempt, ariaLabel, onclick) {
  const preview = attempt.files?.length
    ? createPreview(attempt.files[0])
    : createText("span.placeholder", attempt.status ?? "file");
  return createElement("button.tile", { type: "button", ariaLabel, title: ariaLabel, onclick }, preview);
}

function createSection(title, ...children) {
  return children.some(Boolean)
    ? createElement("section", {}, createElement("h3", {}, title), ...children)
    : null;
}

function createChainSection(result) {
  const row = resultsByRow.get(result.rowId);
  chainButtons.clear();
  if (row.length === 1) return null;
  const steps = [...Map.groupBy(row, (other) => other.step)].map(([step, results]) => {
    for (const other of results) {
      const tile = createTile(other, `Show ${other.id}`, () => revealResult(other));
      chainButtons.set(
        other,
        Object.assign(tile, { ariaCurrent: other === result, title: describeVariant(other) }),
      );
    }
    const strip = createElement("div.strip", {}, ...results.map((other) => chainButtons.get(other)));
    return createElement("div", {}, selectByStep.size > 1 && createText("p.muted", step), strip);
  });
  return createSection(selectByStep.size > 1 ? "Chain" : "Alternatives", ...steps);
}

function createAttemptItem(attempt, index) {
  const caption = `Attempt ${index + 1}`;
  const showBeside = () =>
    getElement("viewer-references").replaceChildren(
      ...attempt.files.map((file) => createFigure(caption, createOriginal(file))),
    );
  return createElement(
    "div.attempt",
    {},
    attempt.files && createTile(attempt, `Compare with attempt ${index + 1}`, showBeside),
    createElement(
      "div",
      {},
      createElement("p", {}, `${caption} `, createBadge(attempt.status)),
      createText("p.muted", `${attempt.model} · ${attempt.cost}`),
      createText("p.muted", attempt.error ?? listFailedChecks(attempt).map(describeCheck).join("; ")),
    ),
  );
}

function describeFile(file) {
  const details = [
    file.width && `${file.width}×${file.height}`,
    file.durationSeconds && formatSeconds(file.durationSeconds),
  ];
  return createElement("span", {}, createFileLink(file.path), ...details.map((text) => text && ` · ${text}`));
}

function createDetails(result) {
  const prompt = getPrompt(result);
  const checks = result.checks.map((check) =>
    createElement(
      `li.check-${check.status}`,
      { title: check.status },
      describeCheck(check),
      !["passed", "failed"].includes(check.status) && ` (${check.status})`,
    ),
  );
  return [
    createText("p.full-prompt", prompt),
    createText("p.message.error", result.error),
    createText("p.message.warning", result.warnings.join("\n")),
    isChosenManually(result) &&
      createText("p.muted", "The result accepted last in this row is the one passed on."),
    createChainSection(result),
    createSection("Checks", checks.length && createElement("ul.checks", {}, ...checks)),
    createSection("Earlier attempts", ...result.earlierAttempts.map(createAttemptItem)),
    createSection(
      "Generation",
      createDefinitionList([
        ["model", result.model],
        ["cost", result.cost],
        ["time", result.generationSeconds && formatSeconds(result.generationSeconds)],
        ...Object.entries(result.input).filter(([, value]) => value !== prompt),
        ...result.outputs.flatMap(Object.entries),
        ...result.files.map((file) => ["file", describeFile(file)]),
        ["task", result.taskId],
      ]),
    ),
    createSection("Kept columns", createDefinitionList(Object.entries(result.meta))),
  ].filter(Boolean);
}

function prefetchNextImages() {
  for (const {
    files: [file],
  } of listing.results.slice(listing.cursor + 1, listing.cursor + 1 + PREFETCH_COUNT)) {
    if (file && getMediaTag(file.path) === "img")
      createElement("img", { fetchPriority: "low", src: buildFileUrl(file.path) });
  }
}

export function renderViewer() {
  const result = getCurrentResult()?.id === getParameter("open") ? getCurrentResult() : undefined;
  const hasChanged = result !== viewedResult;
  viewedResult = result;
  getElement("viewer").hidden = !result;
  getElement("browser").inert = Boolean(result);
  getElement("viewer-position").textContent =
    `${formatNumber(listing.cursor + 1)} / ${formatNumber(listing.results.length)}`;
  if (!hasChanged) return;
  // Removing the media elements stops their playback.
  for (const id of ["stage", "viewer-references", "viewer-files"]) getElement(id).replaceChildren();
  if (!result) return;
  getElement("viewer-title").textContent = result.id;
  getElement("viewer-references").append(...createReferenceFigures(result));
  getElement("viewer-details").replaceChildren(...createDetails(result));
  if (result.files.length > 1) {
    const tiles = result.files.map((file, index) =>
      createTile({ files: [file] }, `File ${index + 1}`, () => showFile(index)),
    );
    getElement("viewer-files").append(...tiles);
  }
  showFile(0);
  updateViewer();
  prefetchNextImages();
  getElement("viewer").focus();
}

export function updateViewer() {
  if (!viewedResult) return;
  const choiceBadge = needsChoice(viewedResult) ? [createBadge("undecided", "needs a choice")] : [];
  getElement("viewer-badges").replaceChildren(...createBadges(viewedResult), ...choiceBadge);
  for (const [result, tile] of chainButtons) {
    Object.assign(tile.dataset, { status: getStatus(result), verdict: getVerdict(result) ?? "" });
  }
}
