// Polls /status and shows it. Its values are only ever set as text, never as HTML.

/**
 * @typedef {"starting" | "working" | "retrying" | "blocked"} State
 * @typedef {{state: State, cause?: string, fix?: string}} Condition
 * @typedef {{count: number, sum: number}} Observed
 * @typedef {{name: string, api: string | null, transport: string | null}} Agent
 * @typedef {Condition & {events_published: number, commands_sent: number, commands_failed: number,
 *   commands_waiting: number, oldest_command_seconds: number}} Summary
 * @typedef {{events_published: number, events_duplicate: number, events_excluded: number, gaps: number,
 *   messages_backfilled: number, history_requests: number, commands_removed: number, inbox_events_removed: number,
 *   commands_sent: number, commands_failed: number, commands_cancelled: number,
 *   event_age_seconds: Observed, broker_ack_seconds: Observed}} Totals
 * @typedef {{ready: boolean, version: string, now: string, started_at: string, instance: string, leader: string | null,
 *   role: "connecting" | "standby" | "leader" | "stopping", relay_url: string, broker_kind: string, prefix: string,
 *   broker: Condition, warnings: {cause: string, fix: string}[], dead_letters: number | null, agents: Agent[],
 *   by_agent: Record<string, Summary>, commands_waiting: number, oldest_command_seconds: number,
 *   commands_parked: number, totals: Totals}} Status
 */

const WORST_FIRST = ["blocked", "retrying", "starting", "working"];
/** @type {Record<string, string>} */
const BROKERS = { kafka: "Kafka", nats: "NATS JetStream", rabbitmq: "RabbitMQ", sqlite: "SQLite" };
const MAX_ROWS = 50;
const MAX_NOTICES = 3;
const STALLED_AFTER_SAMPLES = 10;

/** @type {Status | undefined} */
let latest;
/** @type {{rate: Sample[], lag: Sample[]}} */
const samples = { rate: [], lag: [] };

/** @type {(id: string) => HTMLElement} */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));
/** @type {(value: number) => string} */
const count = (value) => value.toLocaleString("en");
/** @type {(value: number, noun: string) => string} */
const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
/** @type {(text: string) => string} */
const capitalize = (text) => text.charAt(0).toUpperCase() + text.slice(1);
/** @type {(value: number) => string} */
const rounded = (value) => count(Number(value.toFixed(value < 10 ? 1 : 0)));
/** @type {(value: number | null) => string} */
const perSecond = (value) => (value === null ? "–" : value < 1000 ? `${rounded(value)}/s` : `${rounded(value / 1000)}k/s`);
/** @type {(time: string) => number} */
const seconds = (time) => Date.parse(time) / 1000;

/** @type {(value: number | null) => string} */
function duration(value) {
  if (value === null) return "–";
  if (value < 1) return `${rounded(value * 1000)} ms`;
  if (value < 1000) return `${rounded(value)} s`;
  if (value < 7200) return `${rounded(value / 60)} min`;
  return value < 172800 ? `${rounded(value / 3600)} h` : `${rounded(value / 86400)} days`;
}

/** @type {(tag: string, className: string, ...children: (Node | string)[]) => HTMLElement} */
function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

/** @type {(node: HTMLElement, state: State) => HTMLElement} */
function withState(node, state) {
  node.dataset.state = state;
  return node;
}

/**
 * Leaves alone the children that are already right, so that a fix can be selected and copied.
 * @type {(parent: Element, ...children: (Node | string)[]) => void}
 */
function fill(parent, ...children) {
  children.forEach((child, index) => {
    const node = typeof child === "string" ? new Text(child) : child;
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (!old.isEqualNode(node)) old.replaceWith(node);
  });
  while (parent.childNodes.length > children.length) parent.lastChild?.remove();
}

/** @type {(id: string, state: State, value: string, detail: string) => void} */
function showBox(id, state, value, detail) {
  const [, strong, span] = withState(byId(id), state).children;
  fill(strong, value);
  fill(span, detail);
  byId(id).title = `${value}\n${detail}`;
}

/** @type {(title: string, condition: Condition) => HTMLElement} */
function notice(title, { state, cause = "", fix = "" }) {
  const what = element("p", "", element("strong", "", title), cause);
  return withState(element("div", "notice", what, element("p", "fix", fix)), state);
}

/** @type {(text: string, state: State) => void} */
function showVerdict(text, state) {
  fill(withState(byId("verdict"), state), text);
  document.title = `${text} · relay-bridge`;
}

/** @type {(status: Status) => (Agent & Summary)[]} */
function agentsOf(status) {
  const agents = status.agents.map((agent) => ({ ...agent, ...status.by_agent[agent.name] }));
  return agents.sort((a, b) => WORST_FIRST.indexOf(a.state) - WORST_FIRST.indexOf(b.state) || b.commands_waiting - a.commands_waiting);
}

/** @type {(status: Status, agents: (Agent & Summary)[]) => void} */
function showProblems(status, agents) {
  const troubled = agents.filter((agent) => agent.cause);
  const notices = status.broker.cause ? [notice("Broker", status.broker)] : [];
  notices.push(...troubled.slice(0, MAX_NOTICES).map((agent) => notice(`Agent ${agent.name}`, agent)));
  if (troubled.length > MAX_NOTICES) {
    const rest = troubled.slice(MAX_NOTICES);
    notices.push(notice(counted(rest.length, "more agent"), { state: rest[0].state, cause: "listed below" }));
  }
  notices.push(...status.warnings.map((warning) => notice("Broker setting", { state: "retrying", ...warning })));
  const { commands_removed: commands, inbox_events_removed: events } = status.totals;
  if (commands || events) {
    const cause = `the broker removed ${counted(commands, "command")} and ${counted(events, "inbox event")} while they waited`;
    notices.push(notice("Lost", { state: "blocked", cause, fix: "See RelayBridgeMessagesRemoved in the runbook." }));
  }
  fill(byId("notices"), ...notices);

  const problems = troubled.length + status.warnings.length + (commands || events ? 1 : 0);
  if (status.role === "stopping") showVerdict("Stopping", "starting");
  else if (status.ready && problems) showVerdict(`Ready, ${counted(problems, "problem")}`, "retrying");
  else if (status.ready) showVerdict("Ready", "working");
  else if (status.broker.cause || troubled.length) showVerdict("Not ready", "blocked");
  else showVerdict("Starting", "starting");
}

/** @type {(status: Status, agents: (Agent & Summary)[], ackTime: number | null) => void} */
function showFlow(status, agents, ackTime) {
  const working = agents.filter((agent) => agent.state === "working").length;
  const worst = agents[0].state;
  const relay = working && worst === "blocked" ? "retrying" : worst;
  showBox("relay", relay, new URL(status.relay_url).host, `${count(working)} of ${counted(agents.length, "agent")} working`);
  const inRole = status.role === "leader" || status.role === "standby";
  const leader = status.role === "standby" && status.leader ? `\nleader: ${status.leader}` : "";
  showBox("bridge", inRole ? "working" : "starting", capitalize(status.role), `${status.instance}${leader}`);
  showBox("broker", status.broker.state, BROKERS[status.broker_kind], `prefix ${status.prefix}`);

  const [events, commands] = samples.rate.at(-1)?.values ?? [null, null];
  const labels = [perSecond(events), perSecond(commands), duration(ackTime), perSecond(commands)];
  document.querySelectorAll(".arrow").forEach((arrow, index) => {
    arrow.classList.toggle("moving", Boolean(index % 2 ? commands : events));
    fill(/** @type {Element} */ (arrow.querySelector("b")), labels[index]);
  });
  byId("relay-link").classList.toggle("cut", !working);
  byId("broker-link").classList.toggle("cut", status.broker.state !== "working");
}

/** @type {(status: Status) => void} */
function showTotals({ totals, commands_waiting: waiting, oldest_command_seconds: oldest, commands_parked: parked, dead_letters: dead }) {
  const skipped = [counted(totals.events_duplicate, "duplicate"), `${count(totals.events_excluded)}\u00a0excluded`];
  if (totals.gaps) skipped.push(counted(totals.gaps, "gap"));
  if (totals.messages_backfilled) skipped.push(`${count(totals.messages_backfilled)}\u00a0backfilled`);
  if (totals.history_requests) skipped.push(counted(totals.history_requests, "history request"));
  showBox("events", "working", count(totals.events_published), skipped.join(", "));
  const unsent = [`${count(totals.commands_failed)} failed`];
  if (totals.commands_cancelled) unsent.push(`${count(totals.commands_cancelled)}\u00a0cancelled`);
  showBox("commands", "working", count(totals.commands_sent), unsent.join(", "));
  const backlog = [waiting ? `oldest ${duration(oldest)}` : "no backlog"];
  if (parked) backlog.push(`${count(parked)}\u00a0parked`);
  // An old backlog is ordinary while it is being sent.
  const recent = samples.rate.slice(-STALLED_AFTER_SAMPLES);
  const stalled = oldest > 60 && recent.every((sample) => sample.values[1] === 0);
  showBox("waiting", stalled ? "retrying" : "working", count(waiting), backlog.join(", "));
  const advice = dead ? "relay-bridge dead-letters list" : dead === 0 ? "nothing to look at" : "not counted yet";
  showBox("dead-letters", dead ? "retrying" : "working", dead === null ? "–" : count(dead), advice);
}

/** @type {(agents: (Agent & Summary)[]) => void} */
function showAgents(agents) {
  const filter = /** @type {HTMLInputElement} */ (byId("filter"));
  const matching = agents.filter((agent) => agent.name.includes(filter.value.trim().toLowerCase()));
  const rows = matching.slice(0, MAX_ROWS).flatMap((agent) => {
    const row = element("tr", "",
      element("td", "", element("b", "", agent.name)),
      element("td", "state", capitalize(agent.state)),
      element("td", "quiet extra", [agent.transport, agent.api && `${agent.api} API`].filter(Boolean).join(" · ") || "–"),
      element("td", "number extra", count(agent.events_published)),
      element("td", "number", count(agent.commands_sent)),
      element("td", "number extra", count(agent.commands_failed)),
      element("td", "number", count(agent.commands_waiting)),
      element("td", "number extra", duration(agent.commands_waiting ? agent.oldest_command_seconds : null)));
    const why = element("td", "", element("p", "", agent.cause ?? ""), element("p", "fix", agent.fix ?? ""));
    why.setAttribute("colspan", "8");
    return (agent.cause ? [row, element("tr", "why", why)] : [row]).map((line) => withState(line, agent.state));
  });
  fill(byId("agents"), ...rows);
  fill(byId("agent-count"), count(agents.length));
  filter.hidden = agents.length <= 10;
  byId("more").hidden = matching.length > 0 && matching.length <= MAX_ROWS;
  fill(byId("more"), matching.length ? `${count(matching.length - MAX_ROWS)} more; filter to find one.` : "No agent matches.");
}

function showCharts() {
  drawChart(byId("rate"), samples.rate, perSecond, 2);
  drawChart(byId("lag"), samples.lag, duration, 0.01);
}

/** @type {(before: Observed, after: Observed) => number | null} */
const mean = (before, after) => (after.count > before.count ? (after.sum - before.sum) / (after.count - before.count) : null);

/** @type {(at: number, rate: (number | null)[], lag: (number | null)[]) => void} */
function record(at, rate, lag) {
  /** @type {(sample: Sample) => boolean} */
  const recent = (sample) => sample.at <= at && at - sample.at <= LONGEST_WINDOW;
  samples.rate = [...samples.rate.filter(recent), { at, values: rate }];
  samples.lag = [...samples.lag.filter(recent), { at, values: lag }];
}

/** @type {(status: Status) => void} */
function show(status) {
  const [at, after] = [seconds(status.now), status.totals];
  // After a restart, or from another replica, the totals start anew.
  const elapsed = latest?.started_at === status.started_at ? at - seconds(latest.now) : 0;
  const before = latest && elapsed > 0 ? latest.totals : undefined;
  /** @type {(total: "events_published" | "commands_sent") => number | null} */
  const rate = (total) => (before ? (after[total] - before[total]) / elapsed : null);
  const age = before ? mean(before.event_age_seconds, after.event_age_seconds) : null;
  record(at, [rate("events_published"), rate("commands_sent")], [age, status.oldest_command_seconds]);
  latest = status;

  const agents = agentsOf(status);
  fill(byId("about"), `${status.version} · up ${duration(Math.max(1, Math.round(at - seconds(status.started_at))))}`);
  showProblems(status, agents);
  showFlow(status, agents, before ? mean(before.broker_ack_seconds, after.broker_ack_seconds) : null);
  showTotals(status);
  showCharts();
  showAgents(agents);
}

async function poll() {
  /** @type {Status | undefined} */
  const status = await fetch("status", { signal: AbortSignal.timeout(5000) })
    .then((response) => (response.ok ? response.json() : undefined))
    .catch(() => undefined);
  setTimeout(poll, status && status.agents.length > 200 ? 3000 : 1000);
  document.querySelector("main")?.classList.toggle("stale", !status);
  if (status) return show(status);
  showVerdict("No answer", "blocked");
  const fix = "This page shows what it last said, and keeps asking.";
  fill(byId("notices"), notice("Bridge", { state: "blocked", cause: "it does not answer", fix }));
}

byId("filter").addEventListener("input", () => latest && showAgents(agentsOf(latest)));
addEventListener("resize", showCharts);
poll();
