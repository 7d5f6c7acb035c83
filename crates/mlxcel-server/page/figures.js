// Numbers as the page writes them.

const NUMBER = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

/** @param {number} value */
export function count(value) {
  return NUMBER.format(value);
}

/** @param {number} tokensPerSecond */
export function speed(tokensPerSecond) {
  return tokensPerSecond >= 100 ? count(tokensPerSecond) : tokensPerSecond.toFixed(1);
}

/** @param {number} value */
export function bytes(value) {
  if (value >= 1e9) return `${(value / 1e9).toFixed(1)} GB`;
  if (value >= 1e6) return `${count(value / 1e6)} MB`;
  return `${count(value / 1e3)} kB`;
}

/** @param {number} seconds */
export function duration(seconds) {
  if (seconds >= 7200) return `${count(seconds / 3600)} h`;
  return seconds >= 120 ? `${count(seconds / 60)} min` : `${count(seconds)} s`;
}
