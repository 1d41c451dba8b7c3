// Zoom and pan for the viewer's image. The zoom is kept between results, to compare one detail.
import { getElement } from "./dom.js";

const MAX_SCALE = 16;
const DRAG_THRESHOLD_PX = 4;
const stage = getElement("stage");
// `scale` is relative to the fitted size, and the offsets are pixels from the stage's centre.
const zoom = { scale: 1, x: 0, y: 0 };
const activePointers = new Map();
let dragDistance = 0;

const clampValue = (value, minimum, maximum) => Math.min(Math.max(value, minimum), maximum);

/** Return the scale at which one image pixel covers one CSS pixel. */
function getNativeScale(image) {
  return Math.max(image.naturalWidth / stage.clientWidth, image.naturalHeight / stage.clientHeight);
}

export function renderZoom() {
  const image = stage.querySelector("img");
  getElement("toggle-zoom").hidden = !image;
  stage.classList.toggle("zoomed", Boolean(image) && zoom.scale > 1);
  if (!image) return;
  const [maxX, maxY] = [stage.clientWidth, stage.clientHeight].map((size) => (size * (zoom.scale - 1)) / 2);
  zoom.x = clampValue(zoom.x, -maxX, maxX);
  zoom.y = clampValue(zoom.y, -maxY, maxY);
  image.style.transform = `translate(${zoom.x}px, ${zoom.y}px) scale(${zoom.scale})`;
  const isFitted = zoom.scale === 1 || !image.naturalWidth;
  getElement("toggle-zoom").textContent = isFitted
    ? "Fit"
    : `${Math.round((100 * zoom.scale) / getNativeScale(image))}%`;
}

/** Multiply the scale by `factor`, keeping the image still at `point` or at the centre. */
export function multiplyZoom(factor, point) {
  const { left, top, width, height } = stage.getBoundingClientRect();
  const [x, y] = point ? [point.clientX - left - width / 2, point.clientY - top - height / 2] : [0, 0];
  const scale = clampValue(zoom.scale * factor, 1, MAX_SCALE);
  const ratio = scale / zoom.scale;
  Object.assign(zoom, { scale, x: x - (x - zoom.x) * ratio, y: y - (y - zoom.y) * ratio });
  renderZoom();
}

export const resetZoom = () => multiplyZoom(0);

export function toggleZoom(point) {
  const image = stage.querySelector("img");
  if (image) multiplyZoom(zoom.scale > 1 ? 0 : Math.max(2, getNativeScale(image)), point);
}

function handlePointerMove(event) {
  const previous = activePointers.get(event.pointerId);
  if (!previous) return;
  const other = [...activePointers.values()].find((pointer) => pointer !== previous);
  const measureDistance = (from, to) => Math.hypot(from.clientX - to.clientX, from.clientY - to.clientY);
  activePointers.set(event.pointerId, event);
  dragDistance += measureDistance(event, previous);
  if (other)
    return multiplyZoom(measureDistance(event, other) / measureDistance(previous, other) || 1, other);
  zoom.x += event.clientX - previous.clientX;
  zoom.y += event.clientY - previous.clientY;
  renderZoom();
}

export function bindZoom() {
  stage.onpointerdown = (event) => {
    if (!stage.querySelector("img") || event.button) return;
    stage.setPointerCapture(event.pointerId);
    activePointers.set(event.pointerId, event);
    dragDistance = 0;
  };
  stage.onpointermove = handlePointerMove;
  stage.onpointerup = stage.onpointercancel = (event) => activePointers.delete(event.pointerId);
  stage.onclick = (event) => dragDistance < DRAG_THRESHOLD_PX && toggleZoom(event);
  stage.addEventListener(
    "wheel",
    (event) => {
      if (!stage.querySelector("img")) return;
      event.preventDefault();
      multiplyZoom(Math.exp(-event.deltaY / 400), event);
    },
    { passive: false },
  );
  getElement("toggle-zoom").onclick = () => toggleZoom();
}
