// Line charts over the last minutes, in SVG.

/** @typedef {{at: number, values: (number | null)[]}} Sample `at` is in seconds; null is a gap. */

const SERIES = ["in", "out"];
const LONGEST_WINDOW = 300;

/**
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 * @param {string} [text]
 * @returns {SVGElement}
 */
function shape(tag, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, String(value));
  node.textContent = text;
  return node;
}

/**
 * The least round number, with a round half, that is at least `value`.
 * @param {number} value
 * @returns {number}
 */
function ceiling(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([1, 2, 4, 6, 8].find((step) => step * power >= value) ?? 10);
}

/**
 * @param {Element} figure
 * @param {Sample[]} samples
 * @param {(value: number | null) => string} format
 * @param {number} leastTop
 */
function drawChart(figure, samples, format, leastTop) {
  const svg = /** @type {SVGElement} */ (figure.querySelector("svg"));
  const [left, right, top, bottom] = [52, svg.clientWidth - 2, 8, svg.clientHeight - 22];
  const last = samples.at(-1);
  const end = last?.at ?? 0;
  const span = [30, 60, 120].find((seconds) => end - (samples[0]?.at ?? 0) <= seconds) ?? LONGEST_WINDOW;
  const most = ceiling(Math.max(leastTop, ...samples.flatMap(({ values }) => values.map(Number))));

  const shapes = [0, 0.5, 1].flatMap((part) => {
    const y = Math.round(bottom - part * (bottom - top)) + 0.5;
    const ago = span * (1 - part);
    const anchor = ["start", "middle", "end"][part * 2];
    return [
      shape("line", { x1: left, x2: right, y1: y, y2: y }),
      shape("text", { x: left - 8, y: y + 4, "text-anchor": "end" }, part ? format(most * part) : "0"),
      shape("text", { x: left + part * (right - left), y: bottom + 18, "text-anchor": anchor }, ago ? `${ago} s ago` : "now"),
    ];
  });

  SERIES.forEach((series, index) => {
    /** @type {number[][][]} */
    const runs = [[]];
    for (const { at, values } of samples) {
      const value = values[index];
      const x = right - ((end - at) / span) * (right - left);
      if (value === null) runs.push([]);
      else runs[runs.length - 1].push([x, bottom - (value / most) * (bottom - top)]);
    }
    for (const run of runs.filter((points) => points.length)) {
      // Starting with the first point twice makes a lone one show as a dot.
      const line = `M${run[0]}L${run.join("L")}`;
      shapes.push(
        shape("path", { class: `area ${series}`, d: `${line}V${bottom}H${run[0][0]}Z` }),
        shape("path", { class: `curve ${series}`, d: line }),
      );
    }
    figure.querySelectorAll(".key b")[index].textContent = format(last?.values[index] ?? null);
  });
  svg.replaceChildren(...shapes);
}
