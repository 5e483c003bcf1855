// The ledger by day, and the cache's tiers.

import { attempt, byId, count, dollars, element, empty, percent } from "./page.js";
import { call } from "./server.js";

const DAY_MILLISECONDS = 86_400_000;
const TIER_NAMES = { device: "Device", ram: "RAM", disk: "Disk" };

export async function show() {
  const length = Number(byId("period").value);
  const days = Array.from({ length }, (_, index) => new Date(Date.now() - (length - 1 - index) * DAY_MILLISECONDS).toISOString().slice(0, 10));
  const [{ data, total, budget }, { tiers }] = await Promise.all([call(`v1/usage?group_by=day&since=${days[0]}`), call("v1/cache")]);

  const totals = { Requests: count(total.requests), Cost: dollars(total.cost), Saved: dollars(total.saved), "Hit rate": percent(total.hit_rate) };
  if (budget) totals["Budget left"] = dollars(budget.left);
  const tile = ([name, value]) => element("div", { className: "card" }, element("dt", { className: "quiet" }, name), element("dd", {}, value));
  byId("totals").replaceChildren(...Object.entries(totals).map(tile));

  const rows = days.map((day) => data.find((row) => row.day === day) ?? { day });
  const dearest = Math.max(...data.map((row) => row.cost + row.saved));
  const charts = {
    "money-chart": () => chart(rows, { cost: "cost", saved: "saved" }, dearest, dollars),
    "hit-chart": () => chart(rows, { hit_rate: "saved" }, 1, percent),
  };
  for (const [id, make] of Object.entries(charts)) byId(id).replaceChildren(data.length ? make() : empty("No requests in this period."));
  byId("tiers").replaceChildren(...Object.entries(tiers).map(gauge));
}

/** Stacked columns. `colours` has a class for each field that is shown. */
function chart(rows, colours, top, format) {
  const column = (row) => {
    const fields = Object.keys(colours).filter((field) => field in row);
    const label = `${row.day}: ${fields.map((field) => `${field.replace("_", " ")} ${format(row[field])}`).join(", ")}`;
    const parts = fields.map((field) => element("div", { className: colours[field], style: { height: percent(row[field] / (top || 1)) } }));
    return element("div", { className: "day", ...(fields.length && { title: label, role: "img", ariaLabel: label }) }, parts);
  };
  const axis = element("div", { className: "row quiet" }, rows[0].day, element("span", { className: "push" }, `${rows.at(-1).day} (UTC)`));
  return element("div", {}, element("p", { className: "quiet" }, format(top)), element("div", { className: "chart" }, rows.map(column)), axis);
}

function gauge([name, { tokens, capacity_tokens: capacity }]) {
  const share = capacity && Math.min(tokens / capacity, 1);
  const fill = element("div", { className: "cost", style: { width: percent(share), minWidth: tokens ? "3px" : 0 } });
  const text = capacity ? `${count(tokens)} of ${count(capacity)} tokens, ${percent(share)}` : "off";
  return element("div", { className: "tier" }, TIER_NAMES[name], element("div", { className: "gauge" }, fill), element("span", { className: "quiet" }, text));
}

byId("period").onchange = byId("refresh").onclick = () => attempt(show);
