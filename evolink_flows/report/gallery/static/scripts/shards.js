// Loads the results that the page does not embed, one shard at a time.
import { addResults, allResults, overview, pageData } from "./data.js";
import { createElement, emitEvent, formatNumber, getElement } from "./dom.js";
import { recountRows } from "./verdicts.js";

// Bounds the tab's memory, at about 1 KB a result, until the user asks for more.
const RESULTS_PER_LOAD = 250_000;
let loadedShardCount = 0;
let isLoadingShards = false;

export const isFullyLoaded = () => loadedShardCount === pageData.shards.length;

function readShard(key, expectedDigest) {
  return new Promise((resolve, reject) => {
    const script = createElement("script", { src: `${key}?${expectedDigest}` });
    window.receiveGalleryShard = (digest, payload) => {
      if (digest !== expectedDigest) return reject(new Error("a run has replaced it. Reload the page"));
      const stream = new Blob([Uint8Array.fromBase64(payload)]).stream();
      resolve(new Response(stream.pipeThrough(new DecompressionStream("gzip"))).json());
    };
    script.onload = script.onerror = () => {
      script.remove();
      reject(new Error("it is missing or damaged. Keep the gallery directory beside index.html"));
    };
    document.head.append(script);
  });
}

export function registerResults(records, shardNumber) {
  addResults(records, shardNumber);
  recountRows(records);
}

function renderLoadingStatus() {
  const progress = `${formatNumber(allResults.length)} of ${formatNumber(overview.resultCount)}`;
  getElement("loading").textContent = isFullyLoaded() ? "" : `Loaded ${progress}.`;
  getElement("load-more").hidden = isFullyLoaded() || isLoadingShards;
}

export async function loadShards() {
  const resultLimit = allResults.length + RESULTS_PER_LOAD;
  const notice = getElement("shard-notice");
  notice.hidden = isLoadingShards = true;
  while (!isFullyLoaded() && allResults.length < resultLimit) {
    renderLoadingStatus();
    const [key, digest] = pageData.shards[loadedShardCount];
    try {
      registerResults(await readShard(key, digest), loadedShardCount + 1);
    } catch (error) {
      Object.assign(notice, { hidden: false, textContent: `Cannot load ${key}: ${error.message}.` });
      break;
    }
    loadedShardCount += 1;
    emitEvent("results");
  }
  isLoadingShards = false;
  renderLoadingStatus();
}
