// Keyboard shortcuts. The help dialog is generated from the same table.
import { createElement, getElement } from "./dom.js";
import { isListingVisible, showNextSteps } from "./footer.js";
import { findVerticalNeighbor, focusCurrentCard } from "./grid.js";
import { listing, moveCursor } from "./listing.js";
import { reviewCurrentResult, showNextUnreviewed, undoVerdicts } from "./review.js";
import { closeViewer, isViewerOpen, openViewer, stepFile } from "./viewer.js";
import { multiplyZoom, toggleZoom } from "./zoom.js";

function moveVertically(direction) {
  if (isViewerOpen()) return stepFile(direction);
  const neighbor = findVerticalNeighbor(direction);
  const adjacentPageIndex =
    direction > 0 ? listing.pageStarts[listing.pageIndex + 1] : listing.pageStarts[listing.pageIndex] - 1;
  moveCursor(
    neighbor ? listing.results.indexOf(neighbor, listing.pageStarts[listing.pageIndex]) : adjacentPageIndex,
  );
}

function focusSearch() {
  if (isViewerOpen()) closeViewer();
  getElement("search").select();
}

const KEY_LABELS = {
  arrowright: "→",
  arrowleft: "←",
  arrowdown: "↓",
  arrowup: "↑",
  enter: "Enter",
  escape: "Esc",
};
const SHORTCUTS = [
  {
    keys: ["arrowright", "j"],
    label: "Next result",
    repeats: true,
    run: () => moveCursor(listing.cursor + 1),
  },
  {
    keys: ["arrowleft", "k"],
    label: "Previous result",
    repeats: true,
    run: () => moveCursor(listing.cursor - 1),
  },
  {
    keys: ["arrowdown"],
    label: "The result below, or the next file",
    repeats: true,
    run: () => moveVertically(1),
  },
  {
    keys: ["arrowup"],
    label: "The result above, or the previous file",
    repeats: true,
    run: () => moveVertically(-1),
  },
  { keys: ["n"], label: "Next unreviewed result", run: showNextUnreviewed },
  { keys: ["a"], label: "Accept, and move on", run: () => reviewCurrentResult("accept") },
  { keys: ["x", "r"], label: "Reject, and move on", run: () => reviewCurrentResult("reject") },
  { keys: ["c"], label: "Clear the verdict", run: () => reviewCurrentResult(null) },
  { keys: ["u"], label: "Undo", run: undoVerdicts },
  {
    keys: ["enter", "f"],
    label: "Open or close the full-screen view",
    run: () => (isViewerOpen() ? closeViewer() : openViewer()),
  },
  { keys: ["escape"], label: "Close", run: () => isViewerOpen() && closeViewer() },
  { keys: ["z"], label: "Zoom in, or fit", run: () => toggleZoom() },
  { keys: ["+", "="], label: "Zoom in", repeats: true, run: () => isViewerOpen() && multiplyZoom(1.5) },
  { keys: ["-"], label: "Zoom out", repeats: true, run: () => isViewerOpen() && multiplyZoom(1 / 1.5) },
  { keys: ["/"], label: "Search", run: focusSearch },
  { keys: ["s"], label: "Save, and next steps", isGlobal: true, run: showNextSteps },
  { keys: ["?"], label: "This help", isGlobal: true, run: () => getElement("help").showModal() },
];

function handleKey(event) {
  const { target } = event;
  let key = event.key?.toLowerCase();
  if (document.querySelector("dialog[open]") || event.altKey || event.isComposing) return;
  if (target.matches("input:not([type=radio]), select")) {
    if (target.id === "search" && ["enter", "escape"].includes(key)) {
      event.preventDefault();
      focusCurrentCard();
    }
    return;
  }
  if (event.ctrlKey || event.metaKey) {
    if (key !== "z" || event.shiftKey) return;
    key = "u";
  }
  // These keys belong to the focused control.
  if (key === "enter" && target.matches("button, a")) return;
  if (key?.startsWith("arrow") && target.matches("input:focus-visible, video, audio")) return;
  const shortcut = SHORTCUTS.find(({ keys }) => keys.includes(key));
  if (!shortcut || !(shortcut.isGlobal || isListingVisible())) return;
  event.preventDefault();
  if (!event.repeat || shortcut.repeats) shortcut.run();
}

export function bindKeyboard() {
  for (const { keys, label } of SHORTCUTS) {
    const caps = keys.map((key) => createElement("kbd", {}, KEY_LABELS[key] ?? key.toUpperCase()));
    getElement("shortcuts").append(createElement("dt", {}, ...caps), createElement("dd", {}, label));
  }
  addEventListener("keydown", handleKey);
}
