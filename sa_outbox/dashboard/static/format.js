// Numbers and times for reading.

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

export const whole = (number) => Math.round(number).toLocaleString("en");
export const brief = (number) => compact.format(number);
export const plural = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
export const when = (time) => time && new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
export const secondsBetween = (from, to) => (new Date(to) - new Date(from)) / 1000;

export function span(seconds) {
  if (seconds === null) return "–";
  for (const [unit, size] of [["d", 86400], ["h", 3600], ["min", 60]]) {
    if (seconds >= 2 * size) return `${whole(seconds / size)} ${unit}`;
  }
  return `${Math.max(0, seconds < 10 ? Number(seconds.toFixed(1)) : Math.round(seconds))} s`;
}
