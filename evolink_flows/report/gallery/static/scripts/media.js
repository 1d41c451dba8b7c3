// Elements that show files, and their fallbacks.
import { pageData } from "./data.js";
import { createElement, formatSeconds, getElement } from "./dom.js";

const MEDIA_TAGS = [
  ["img", /\.(png|apng|jpe?g|webp|gif|avif|bmp|svg)$/i],
  ["video", /\.(mp4|m4v|mov|webm|mkv|ogv)$/i],
  ["audio", /\.(mp3|wav|m4a|aac|flac|ogg|opus|weba|mka)$/i],
];
const EMPTY_DESCRIPTIONS = {
  pending: "Not submitted yet",
  blocked: "Waiting for an earlier step",
  running: "Still being generated",
  undelivered: "Paid for, and not stored yet",
  failed: "Nothing was generated",
  expired: "The URL expired before the file was stored",
  unknown: "The response was lost. A redo may pay twice",
};

export const getMediaTag = (path) => MEDIA_TAGS.find(([, pattern]) => pattern.test(path))?.[0];
export const getFileName = (path) => path.split(/[\\/]/).pop();
export const buildFileUrl = (path) => path.split("/").map(encodeURIComponent).join("/");

export function buildThumbnailUrl(file) {
  return file.thumbnail + (pageData.server ? `?source=${encodeURIComponent(file.path)}` : "");
}

export function createFileLink(path) {
  return createElement("a", { href: buildFileUrl(path), target: "_blank" }, getFileName(path));
}

export function createPlaceholder(attempt) {
  return createElement(
    "span.placeholder",
    {},
    EMPTY_DESCRIPTIONS[attempt.status] ?? "This task makes no file",
  );
}

/** Show `file` at full size. Video and audio get controls unless `properties` says otherwise. */
export function createOriginal(file, properties = {}) {
  const tag = getMediaTag(file.path);
  const createFallback = () => createElement("span.placeholder", {}, createFileLink(file.path));
  if (!tag) return createFallback();
  const name = getFileName(file.path);
  const defaults =
    tag === "img"
      ? { alt: name, draggable: false }
      : { controls: true, preload: "metadata", ariaLabel: name };
  const element = createElement(tag, { ...defaults, ...properties, src: buildFileUrl(file.path) });
  element.onerror = () => {
    element.replaceWith(createFallback());
    getElement("media-notice").hidden = false;
  };
  return element;
}

/** Show the thumbnail of `file`, or the original if there is none. */
export function createPreview(file) {
  const tag = getMediaTag(file.path);
  const properties = { loading: "lazy", decoding: "async", controls: false };
  const preview = createElement("span.preview");
  if (tag === "audio") {
    preview.append(createElement("span.placeholder.audio", {}, "♪"));
  } else if (file.thumbnail) {
    const image = createElement("img", {
      ...properties,
      alt: getFileName(file.path),
      src: buildThumbnailUrl(file),
    });
    image.onerror = () => image.replaceWith(createOriginal(file, properties));
    preview.append(image);
  } else {
    preview.append(createOriginal(file, properties));
  }
  if (tag === "video" || tag === "audio") {
    preview.append(
      createElement(
        "span.duration",
        {},
        "▶",
        file.durationSeconds && ` ${formatSeconds(file.durationSeconds)}`,
      ),
    );
  }
  return preview;
}

export function createReferenceMedia(reference, shardNumber) {
  if (reference.path) return createOriginal(reference);
  const src = pageData.server ? `references/${shardNumber}/${reference.sha256}` : reference.fileUrl;
  const tag = { image: "img", video: "video", audio: "audio" }[reference.mediaType.split("/")[0]];
  const fallback = createElement("span.placeholder", {}, "Not available here, or changed since it was used");
  if (!src || !tag || (!pageData.server && location.protocol !== "file:")) return fallback;
  const element = createElement(tag, { src, controls: true, alt: getFileName(reference.location) });
  element.onerror = () => element.replaceWith(fallback);
  return element;
}
