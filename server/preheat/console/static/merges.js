// Steps through the merges that build a text's tokens, in the order in which byte-pair encoding makes them.

import { chip, completionHint, tint } from "./chips.js";
import { count, counted, spelling } from "./format.js";
import { button, element, empty, quiet, scrollWithin } from "./page.js";

// Of a long text, this many tokens are drawn on each side of the current merge.
const NEARBY_TOKENS = 150;

/** `pieceTexts` has the text of each piece, by its name in the vocabulary. */
export function mergeStepper(tokens, pieceTexts) {
  const steps = inRuleOrder(tokens);
  if (!steps.length) return empty("No token of this text is made by a merge.");
  const spell = (name) => spelling(pieceTexts[name]);
  const slider = element("input", { type: "range", min: 0, max: steps.length, value: 0, ariaLabel: "Merges done" });
  const caption = element("p", { id: "merge-rule", className: "quiet", role: "status" });
  const pieces = element("div", { id: "merge-pieces", className: "chips" });

  function draw() {
    const taken = steps.slice(0, slider.valueAsNumber);
    const step = taken.at(-1);
    pieces.replaceChildren(...piecesAfter(taken, tokens, spell));
    if (!step) {
      caption.textContent = `${counted(steps.length, "merge")}, earliest rule first.`;
      pieces.scrollTop = 0;
      return;
    }
    const { rule, left, right } = step.merge;
    const progress = `Merge ${count(taken.length)} of ${count(steps.length)}`;
    caption.replaceChildren(`${progress}: rule ${count(rule)} joins `, chip(spell(left)), " and ", chip(spell(right)));
    scrollWithin(pieces, pieces.querySelector(".fresh"));
  }

  function move(distance) {
    slider.stepUp(distance);
    draw();
  }

  slider.oninput = draw;
  draw();
  const back = button("Back", () => move(-1));
  const onward = button("Next", () => move(1));
  const controls = element("div", { className: "stepper" }, back, slider, onward);
  return element("div", { className: "stack" }, controls, caption, pieces);
}

/** Each step is the merge with the earliest rule that applies, and the indexes of the tokens that it applies in. */
function inRuleOrder(tokens) {
  const numDone = tokens.map(() => 0);
  const stepsByRule = new Map();
  function queueNextMerge(index) {
    const merge = tokens[index].merges[numDone[index]++];
    if (!merge) return;
    if (!stepsByRule.has(merge.rule)) stepsByRule.set(merge.rule, { merge, indexes: [] });
    stepsByRule.get(merge.rule).indexes.push(index);
  }

  const steps = [];
  for (const index of tokens.keys()) queueNextMerge(index);
  while (stepsByRule.size) {
    const earliest = Math.min(...stepsByRule.keys());
    const step = stepsByRule.get(earliest);
    stepsByRule.delete(earliest);
    steps.push(step);
    step.indexes.forEach(queueNextMerge);
  }
  return steps;
}

function piecesAfter(taken, tokens, spell) {
  const numDone = tokens.map(() => 0);
  for (const index of taken.flatMap((step) => step.indexes)) numDone[index]++;
  const step = taken.at(-1);
  const changed = new Set(step?.indexes);
  const centre = step ? Math.min(...changed) : 0;
  const start = Math.max(centre - NEARBY_TOKENS, 0);
  const stop = Math.min(centre + NEARBY_TOKENS, tokens.length);

  const nodes = [];
  if (start) nodes.push(quiet(`… ${counted(start, "earlier token")}`));
  for (let index = start; index < stop; index++) {
    const token = tokens[index];
    if (token.merges.length) {
      for (const name of token.merges[numDone[index] - 1]?.pieces ?? [...token.name]) {
        const piece = chip(spell(name), tint(index));
        piece.classList.toggle("fresh", changed.has(index) && name === step.merge.left + step.merge.right);
        nodes.push(piece);
      }
    } else {
      nodes.push(chip(spelling(token.text), tint(index)));
    }
    nodes.at(-1).append(completionHint(token));
  }
  if (stop < tokens.length) nodes.push(quiet(`${counted(tokens.length - stop, "later token")} …`));
  return nodes;
}
