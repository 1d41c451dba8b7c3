// Connects the state to the views, and starts the page.
import { isChosenManually, pageData } from "./data.js";
import { getElement, subscribeEvent } from "./dom.js";
import { initializeFooter, isListingVisible, renderFooter } from "./footer.js";
import { cardsByResult, focusCurrentCard, renderGrid, updateGrid } from "./grid.js";
import { bindKeyboard } from "./keyboard.js";
import { extendListing, listing, moveCursor, rebuildListing, showPage } from "./listing.js";
import { getParameter, reloadParameters } from "./location.js";
import { pruneChanges, savesToServer, startPersistence } from "./persistence.js";
import { setVerdicts } from "./review.js";
import { loadShards, registerResults } from "./shards.js";
import { renderStatistics } from "./statistics.js";
import { initializeToolbar, renderStatusFilter, renderToolbar } from "./toolbar.js";
import { findChoice, getVerdict } from "./verdicts.js";
import { closeViewer, isViewerOpen, openViewer, renderViewer, updateViewer } from "./viewer.js";
import { bindZoom } from "./zoom.js";

function renderViews() {
  if (isListingVisible()) renderGrid();
  else renderStatistics();
  renderViewer();
  renderFooter();
}

function handleCardClick({ target }) {
  const card = target.closest("article");
  if (!card || target.closest("a")) return;
  const [result] = [...cardsByResult].find(([, element]) => element === card);
  const action = target.closest("[data-action]")?.dataset.action;
  const scrollPosition = [scrollX, scrollY];
  moveCursor(listing.results.indexOf(result, listing.pageStarts[listing.pageIndex]));
  scrollTo(...scrollPosition); // the card stays under the pointer
  if (action === "open") return openViewer();
  if (!action) return;
  // A pressed button clears the verdict, except that it first makes an accepted result the row's choice.
  const becomesChoice = action === "accept" && isChosenManually(result) && findChoice(result) !== result;
  setVerdicts([result], getVerdict(result) === action && !becomesChoice ? null : action);
}

subscribeEvent("listing", () => {
  renderToolbar();
  renderViews();
});
subscribeEvent("cursor", () => {
  renderViews();
  if (!isViewerOpen()) focusCurrentCard();
});
subscribeEvent("verdicts", () => {
  updateGrid();
  updateViewer();
  renderStatusFilter();
  renderFooter();
  if (!isListingVisible()) renderStatistics();
});
subscribeEvent("results", () => {
  if (!savesToServer) pruneChanges();
  extendListing();
});
subscribeEvent("saveStatus", renderFooter);
addEventListener("popstate", () => {
  const wasViewerOpen = isViewerOpen();
  reloadParameters();
  rebuildListing({ keepsCursor: wasViewerOpen });
  if (wasViewerOpen && !isViewerOpen()) focusCurrentCard();
});

getElement("grid").onclick = handleCardClick;
getElement("previous-page").onclick = () => showPage(listing.pageIndex - 1);
getElement("next-page").onclick = () => showPage(listing.pageIndex + 1);
getElement("page-number").onchange = ({ target }) => showPage(Math.trunc(target.valueAsNumber) - 1);
getElement("close-viewer").onclick = closeViewer;
getElement("load-more").onclick = loadShards;
getElement("reload").onclick = () => location.reload();
initializeToolbar();
initializeFooter();
bindKeyboard();
bindZoom();

registerResults(pageData.results, 0);
const persistenceStarted = startPersistence();
rebuildListing();
// The first screen is painted before the shards are parsed.
requestAnimationFrame(() => setTimeout(loadShards));
await persistenceStarted;
if (getParameter("verdict") || getParameter("status")) rebuildListing({ keepsCursor: true });
