//! Performs one agent's commands at Relay, pacing and retrying each request.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use http::StatusCode;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

use super::pace::Pacer;
use super::patience::Patience;
use super::task::{Deadline, Task, Unsent};
use crate::admin::health::Condition;
use crate::admin::traces::{Kind, Parent, Span};
use crate::command::{Action, Failure, Request};
use crate::config::AllowedRoute;
use crate::relay::{Agent, Call, ErrorKind, Outcome, RelayError, Retries};
use crate::roster::{Member, condition};
use crate::term::Term;

/// With several agents, a blocked one's commands would in the end fill the window for all.
const BLOCKED_FOR_AT_MOST: Duration = Duration::from_secs(15 * 60);
const REQUESTS_AT_ONCE: usize = 1024;
/// Per round of the scheduler. The lease's renewal waits in the same queue, and with little CPU a
/// backlog that started all at once would outlast the lease, in one term after another.
const STARTS_AT_ONCE: usize = 8;
/// Failures among successes are routine. Nothing but failures for this long is an outage.
const OUTAGE_AFTER: Duration = Duration::from_secs(3);
const LOOK_AGAIN_EVERY: Duration = Duration::from_secs(1);

/// It lasts as long as the process, as Relay's count of its requests does.
pub struct Sender {
    pub member: Arc<Member>,
    pacer: Pacer,
    requests: Semaphore,
    starts: Semaphore,
    successes: AtomicU64,
    failing_since: Mutex<Option<Instant>>,
}

impl Sender {
    pub fn new(member: Arc<Member>) -> Self {
        Self {
            member,
            pacer: Pacer::default(),
            requests: Semaphore::new(REQUESTS_AT_ONCE),
            starts: Semaphore::new(STARTS_AT_ONCE),
            successes: AtomicU64::new(0),
            failing_since: Mutex::new(None),
        }
    }

    /// Adds to `outcome` as it goes, so that a failure half way still lists what was sent.
    pub async fn perform(&self, task: &Task<'_>, outcome: &mut Outcome) -> Result<(), Unsent> {
        let action = &task.command.action;
        check_allowed(action, &task.term.config.outbound.allow)?;
        let (mut done, mut retrying) = (0, None);
        loop {
            let deadline = task.deadline(done, retrying.is_some());
            let (agent, replaced) = deadline.limit(self.identified(task.term)).await??;
            let plan = agent.plan(action, task.key)?;
            let error = loop {
                let Some(call) = plan.get(done) else {
                    return Ok(());
                };
                let deadline = task.deadline(done, retrying.is_some());
                match self.attempt(task, &agent, call, deadline).await? {
                    Ok(answer) => outcome.add(answer),
                    Err(error) => break error,
                }
                (done, retrying) = (done + 1, None);
            };

            // The command's author chose the route, so its answer says nothing about the setup.
            if matches!(action, Action::Request(_)) && error.is_outside_the_api() {
                return Err(error.failure().into());
            }
            let (patience, retries): &mut (Patience, Retries) =
                retrying.get_or_insert_with(Box::default);
            patience.judge(&error, self.successes.load(Ordering::Relaxed))?;
            self.note_failure(&error);
            if error.kind() == ErrorKind::ThisSetup {
                self.check_blocked(task.term)?;
            }
            let wait = retries.after(&error);
            let pause = tokio::time::timeout(wait, replaced);
            task.deadline(done, true).limit(pause).await?.ok();
        }
    }

    async fn identified(
        &self,
        term: &Term,
    ) -> Result<(Arc<Agent>, impl Future<Output = ()> + use<>), Failure> {
        loop {
            tokio::select! {
                biased;
                identified = self.member.identified() => return Ok(identified),
                checked = async {
                    self.check_blocked(term)?;
                    sleep(LOOK_AGAIN_EVERY).await;
                    Ok::<(), Failure>(())
                } => checked?,
            }
        }
    }

    fn check_blocked(&self, term: &Term) -> Result<(), Failure> {
        if is_given_up(term, &self.member) {
            let message =
                "Relay has refused this agent for 15 minutes; `relay-bridge status` says why";
            return Err(Failure::new("agent_blocked", message));
        }
        Ok(())
    }

    async fn attempt(
        &self,
        task: &Task<'_>,
        agent: &Agent,
        call: &Call,
        deadline: Deadline<'_>,
    ) -> Result<Result<Outcome, RelayError>, Unsent> {
        let (term, action) = (task.term, &task.command.action);
        let admitted = async {
            let turn = match term.config.outbound.pace {
                true => Some(
                    self.pacer
                        .turn(agent.rates(action), task.conversation)
                        .await,
                ),
                false => None,
            };
            let request = self.requests.acquire().await;
            let _start = self.starts.acquire().await;
            tokio::task::yield_now().await;
            (turn, request)
        };
        let _admitted = deadline.limit(admitted).await?;
        term.session.check().map_err(|_| Unsent::Interrupted)?;

        let method = call.method().as_str();
        let parent = task.traceparent.map_or(Parent::None, Parent::Traceparent);
        let mut span = Span::start(Kind::Client, &[method], parent);
        span.set("http.request.method", method);
        span.set(
            "server.address",
            term.config.relay.url.host_str().unwrap_or_default(),
        );
        let started = Instant::now();
        // Not cut short by a stop: the answer is worth the wait.
        let answer = agent.perform(action, call).await;
        term.metrics
            .relay_request_seconds
            .observe(started.elapsed().as_secs_f64());
        match &answer {
            Ok(_) => self.note_success(action),
            Err(error) => span.fail(
                error
                    .status()
                    .as_ref()
                    .map_or("connection", StatusCode::as_str),
            ),
        }
        Ok(answer)
    }

    fn note_success(&self, action: &Action) {
        // Reads and typing may work while sending is down.
        if matches!(action, Action::Send(_)) {
            self.successes.fetch_add(1, Ordering::Relaxed);
        }
        if self.failing_since.lock().take().is_some() {
            self.member.unblock();
            self.member.health.set_sending(Condition::Working);
        }
    }

    fn note_failure(&self, error: &RelayError) {
        let Member {
            metrics, health, ..
        } = &*self.member;
        metrics.command_retries.inc();
        if error.status() == Some(StatusCode::TOO_MANY_REQUESTS) {
            metrics.rate_limited.inc();
            return;
        }
        let failing_for = self
            .failing_since
            .lock()
            .get_or_insert_with(Instant::now)
            .elapsed();
        if error.kind() == ErrorKind::ThisSetup {
            self.member.block();
            health.set_sending(condition(error));
        } else if failing_for >= OUTAGE_AFTER && !error.awaits_upload() {
            health.set_sending(condition(error));
        }
    }
}

/// Whether commands no longer wait for this agent's setup to be repaired.
pub fn is_given_up(term: &Term, member: &Member) -> bool {
    term.roster.members.len() > 1 && member.blocked_for() >= BLOCKED_FOR_AT_MOST
}

fn check_allowed(action: &Action, allowed: &[AllowedRoute]) -> Result<(), Failure> {
    let Action::Request(Request { method, path, .. }) = action else {
        return Ok(());
    };
    let fits = |route: &AllowedRoute| {
        let mut segments = route.segments.iter().zip(path);
        route.method == *method
            && route.segments.len() == path.len()
            && segments.all(|(pattern, segment)| pattern == "*" || pattern == segment.as_str())
    };
    let message = "this method and path match no entry of `outbound.allow`";
    (allowed.iter().any(fits).then_some(())).ok_or_else(|| Failure::new("not_allowed", message))
}
