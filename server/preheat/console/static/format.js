// How numbers and tokens are written, the same in every view.

const MARKS = { " ": "·", "\n": "↵", "\t": "⇥" };
// The marks themselves are escaped too, or the token for a real dot would look like a space.
const UNSEEN = /[\p{Cc}\p{Z}\p{Default_Ignorable_Code_Point}·↵⇥]/gu;

export const count = (value) => value.toLocaleString("en");

export function counted(value, noun) {
  return `${count(value)} ${value === 1 ? noun : `${noun}s`}`;
}

export function percent(share) {
  if (share > 0 && share < 0.0005) return "<0.1%";
  return `${(100 * share).toFixed(1)}%`;
}

export function dollars(amount, roundingMode = "halfExpand") {
  const digits = amount >= 1 ? { minimumFractionDigits: 2, maximumFractionDigits: 2 } : { maximumSignificantDigits: 3 };
  return `$${amount.toLocaleString("en", { ...digits, roundingMode })}`;
}

/** A token's text, with blanks made visible. The server has already written stray bytes as `\xe4`. */
export function spelling(text) {
  const escaped = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;
  return text.replace(UNSEEN, (character) => MARKS[character] ?? escaped(character)) || "(no text)";
}
