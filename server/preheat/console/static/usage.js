// The ledger by day and by key, and the cache's tiers.

import { count, dollars, percent } from "./format.js";
import { byId, element, empty, legend, quiet } from "./page.js";
import { Panel } from "./panel.js";
import { call } from "./server.js";
import { keepField } from "./storage.js";

const DAY_MILLISECONDS = 86_400_000;
const TIER_NAMES = { device: "Device", ram: "RAM", disk: "Disk" };
const FIGURES = {
  Requests: (row) => count(row.requests),
  Cost: (row) => dollars(row.cost),
  Saved: (row) => dollars(row.saved),
  "Hit rate": (row) => percent(row.hit_rate),
};
// The operator's key has no name and no tenant.
const KEY_LABELS = { Key: (row) => row.key || "(operator)" };
const TENANT_LABELS = { Tenant: (row) => row.tenant || "(operator)" };

const period = keepField(byId("period"));
const panel = new Panel(byId("usage"), load, draw);

export function show() {
  panel.refresh();
}

async function load() {
  const days = lastDays(Number(period.value));
  const key = await call("v1/key");
  // An admin sees every tenant's usage, and so must see every tenant's cache beside it.
  const isAdmin = key.role === "admin";
  const [byDay, byKey, cache] = await Promise.all([
    call(`v1/usage?group_by=day&since=${days[0]}`),
    call(`v1/usage?group_by=tenant,key&since=${days[0]}`),
    call(`v1/cache?all_tenants=${isAdmin}`),
  ]);
  return { days, isAdmin, tenant: key.tenant, byDay, byKey, cache };
}

function lastDays(length) {
  const dayAt = (daysAgo) => new Date(Date.now() - daysAgo * DAY_MILLISECONDS).toISOString().slice(0, 10);
  return Array.from({ length }, (_, daysAgo) => dayAt(daysAgo)).reverse();
}

function draw({ days, isAdmin, tenant, byDay, byKey, cache }) {
  const scope = isAdmin ? "all tenants" : `the tenant ${tenant}`;
  const caption = element("p", { className: "quiet" }, `Usage and cache of ${scope}. Days are in UTC.`);
  const tiers = card(`Cache held by ${scope}`, element("div", {}, Object.entries(cache.tiers).map(gauge)));
  if (!byDay.data.length) {
    byId("usage").replaceChildren(caption, totals(byDay), empty("No requests in this period."), tiers);
    return;
  }
  const keyLabels = isAdmin ? { ...KEY_LABELS, ...TENANT_LABELS } : KEY_LABELS;
  const dearestFirst = byKey.data.toSorted((one, other) => other.cost - one.cost);
  byId("usage").replaceChildren(
    caption,
    totals(byDay),
    element("div", { className: "columns" }, charts(days, byDay.data)),
    tiers,
    card("By key", table("by-key", keyLabels, dearestFirst)),
    card("By day", table("by-day", { Day: (row) => row.day }, byDay.data.toReversed())),
  );
}

const card = (title, ...children) => element("div", { className: "card" }, element("h2", {}, title), children);

function tile(name, value) {
  return element("div", { className: "card" }, element("dt", {}, name), element("dd", {}, value));
}

function totals({ total, budget }) {
  const tiles = Object.entries(FIGURES).map(([name, format]) => tile(name, format(total)));
  if (budget) tiles.push(tile("This key's budget left", dollars(budget.left, "floor")));
  return element("dl", { id: "totals" }, tiles);
}

function table(id, labels, rows) {
  const formats = Object.entries({ ...labels, ...FIGURES });
  const className = (name) => (name in labels ? "label" : "figure");
  const headings = formats.map(([name]) => element("th", { className: className(name) }, name));
  const line = (row) => {
    const cell = ([name, format]) => element("td", { className: className(name), dataset: { name } }, format(row));
    return element("tr", {}, formats.map(cell));
  };
  const head = element("thead", {}, element("tr", {}, headings));
  return element("div", { id, className: "figures" }, element("table", {}, head, element("tbody", {}, rows.map(line))));
}

function charts(days, data) {
  const rows = days.map((day) => data.find((row) => row.day === day) ?? { day });
  const dearest = Math.max(...data.map((row) => row.cost + row.saved));
  const money = [
    { field: "cost", label: "Cost", className: "cost" },
    { field: "saved", label: "Saved", className: "saved" },
  ];
  const hits = [{ field: "hit_rate", label: "Cached share of prompt tokens", className: "saved" }];
  return [
    card("Cost and savings by day", chart(rows, money, dearest, dollars)),
    card("Hit rate by day", chart(rows, hits, 1, percent)),
  ];
}

/** Stacked columns, one for each day. The same figures are in the table of days. */
function chart(rows, series, top, format) {
  const column = (row) => {
    if (!row.requests) return element("div", { className: "day" });
    const values = series.map(({ field, label }) => `${label} ${format(row[field])}`);
    const label = `${row.day}: ${values.join(", ")}`;
    const height = (field) => `${(100 * row[field]) / (top || 1)}%`;
    const parts = series.map(({ field, className }) => element("div", { className, style: { height: height(field) } }));
    return element("div", { className: "day", title: label, role: "img", ariaLabel: label }, parts);
  };
  const plot = element("div", { className: "chart" }, rows.map(column));
  const axis = element("div", { className: "axis" }, quiet(rows[0].day), quiet(rows.at(-1).day));
  return [legend(series), element("div", {}, quiet(format(top)), plot, axis)];
}

function gauge([name, { tokens, capacity_tokens: capacity }]) {
  const share = capacity && Math.min(tokens / capacity, 1);
  const style = { width: `${100 * share}%`, minWidth: tokens ? "3px" : 0 };
  const bar = element("div", { className: "gauge" }, element("div", { className: "cost", style }));
  const text = capacity ? `${count(tokens)} of ${count(capacity)} tokens, ${percent(share)}` : "off";
  return element("div", { className: "tier" }, TIER_NAMES[name], bar, quiet(text));
}

period.onchange = show;
byId("refresh").onclick = show;
