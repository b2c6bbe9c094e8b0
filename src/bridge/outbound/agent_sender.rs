//! Performs one agent's commands at Relay, pacing and retrying each request.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::future::OptionFuture;
use http::StatusCode;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

use super::backlog::Progress;
use super::rate_limiter::RateLimiter;
use super::retry_policy::RetryPolicy;
use super::send_health::SendHealth;
use super::send_task::{Deadline, SendTask, Unsent};
use crate::bridge::registry::RegisteredAgent;
use crate::bridge::term::Term;
use crate::config::AllowedRoute;
use crate::model::command::{Action, Failure, Request};
use crate::relay::{Agent, Call, CommandResponse, ErrorKind, RelayError, RetryDelays};
use crate::telemetry::traces::{Parent, Span, SpanKind};

/// After this long a blocked agent's commands fail, so that its bot hears of it.
const BLOCKED_FOR_AT_MOST: Duration = Duration::from_secs(15 * 60);
const REQUESTS_AT_ONCE: usize = 1024;
/// How many requests start per round of the scheduler. The lease's renewal shares that scheduler,
/// and with little CPU a backlog that started all at once would delay it until the lease ran out.
const STARTS_AT_ONCE: usize = 8;
const POLL_EVERY: Duration = Duration::from_secs(1);

pub struct AgentSender {
    pub registered: Arc<RegisteredAgent>,
    rate_limiter: RateLimiter,
    requests: Semaphore,
    starts: Semaphore,
    successes: AtomicU64,
    health: Arc<SendHealth>,
}

impl AgentSender {
    pub fn new(registered: Arc<RegisteredAgent>) -> Self {
        Self {
            health: SendHealth::new(registered.clone()),
            registered,
            rate_limiter: RateLimiter::default(),
            requests: Semaphore::new(REQUESTS_AT_ONCE),
            starts: Semaphore::new(STARTS_AT_ONCE),
            successes: AtomicU64::new(0),
        }
    }

    /// Adds to `outcome` as it goes, so that a failure half way still lists what was sent.
    pub async fn perform(
        &self,
        task: &SendTask<'_>,
        outcome: &mut CommandResponse,
    ) -> Result<(), Unsent> {
        let (term, action) = (task.term, &task.command.action);
        check_allowed(action, &term.config.outbound.allow)?;
        let is_request = matches!(action, Action::Request(_));
        let mut is_untouched = task.backlog.progress(task.job.number) == Progress::Waiting;
        let (mut done, mut retrying, mut reported) = (0, None, None);
        loop {
            let asked_at = Instant::now();
            let identified = task.deadline(done).limit(self.identified(term)).await;
            task.job.note_stall(asked_at);
            let (agent, replaced) = identified??;
            let plan = agent.plan(action, task.key)?;
            let error = loop {
                let Some(call) = plan.get(done) else {
                    return Ok(());
                };
                match self.attempt(task, &agent, call, task.deadline(done)).await? {
                    Ok(answer) => outcome.add(answer),
                    Err(error) => break error,
                }
                (done, retrying) = (done + 1, None);
            };

            // Or most of a broadcast could not be cancelled after an outage.
            is_untouched &= done == 0 && error.stops_every_command();
            if is_untouched {
                task.backlog.undo_start(task.job.number);
            }
            // The command's author chose the route, so its answer says nothing about the setup.
            if is_request && error.is_outside_the_api() {
                return Err(error.failure().into());
            }
            let (policy, retries): &mut (RetryPolicy, RetryDelays) =
                retrying.get_or_insert_with(Box::default);
            policy.check(&error, self.successes.load(Ordering::Relaxed))?;
            let wait = retries.after(&error);
            if is_request {
                policy.check_request(&error, wait)?;
            }
            self.count_retry(&error);
            // Best effort: an indicator that fails is no reason to take the agent out of service.
            if let Some(indicator) = &task.job.indicator {
                indicator.retry_after(wait)?;
            } else {
                reported.get_or_insert_with(|| self.health.retrying()).note_failure(&error);
            }
            if error.kind() == ErrorKind::Configuration {
                self.check_blocked(term)?;
            }
            let (paused_at, pause) = (Instant::now(), tokio::time::timeout(wait, replaced));
            let paused = task.deadline(done).limit(pause).await;
            if error.status() != Some(StatusCode::TOO_MANY_REQUESTS) {
                task.job.note_stall(paused_at);
            }
            paused?.ok();
        }
    }

    async fn identified(
        &self,
        term: &Term,
    ) -> Result<(Arc<Agent>, impl Future<Output = ()> + use<>), Failure> {
        loop {
            tokio::select! {
                biased;
                identified = self.registered.wait_identified() => return Ok(identified),
                checked = async {
                    self.check_blocked(term)?;
                    sleep(POLL_EVERY).await;
                    Ok::<(), Failure>(())
                } => checked?,
            }
        }
    }

    fn check_blocked(&self, term: &Term) -> Result<(), Failure> {
        if is_given_up(term, &self.registered) {
            let message =
                "Relay has refused this agent for 15 minutes; `relay-bridge status` says why";
            return Err(Failure::new("agent_blocked", message));
        }
        Ok(())
    }

    async fn attempt(
        &self,
        task: &SendTask<'_>,
        agent: &Agent,
        call: &Call,
        deadline: Deadline<'_>,
    ) -> Result<Result<CommandResponse, RelayError>, Unsent> {
        let (term, job, action) = (task.term, task.job, &task.command.action);
        if job.record.may_be_finished && !call.is_repeatable() {
            let cause = "the commands' log has gone back, and the results of that time are gone";
            return Err(Failure::in_doubt(cause).into());
        }
        let admitted = async {
            // First, so that requests that wait for room hold nothing that a send needs.
            let response_permit = matches!(action, Action::Request(_)).then(|| {
                let largest = term.session.publisher().size_limit(&term.destinations().results);
                task.responses.room(largest.unwrap_or_default())
            });
            let response_permit = OptionFuture::from(response_permit).await;
            let permits = match term.config.outbound.pace {
                true => {
                    let rates = agent.rates(action);
                    Some(self.rate_limiter.acquire(rates, task.conversation, task.turn).await)
                }
                false => None,
            };
            let request = self.requests.acquire().await;
            let _start = self.starts.acquire().await;
            tokio::task::yield_now().await;
            (response_permit, (permits, request))
        };
        let (response_permit, _admitted) = deadline.limit(admitted).await?;
        task.turn.leave_line();
        if !task.backlog.start(job.number) {
            return Err(Unsent::Interrupted);
        }
        if !call.is_repeatable() {
            Box::pin(task.in_flight.begin(job)).await;
        }
        term.session.check().map_err(|_| Unsent::Interrupted)?;

        let method = call.method().as_str();
        let parent = task.traceparent.map_or(Parent::None, Parent::Traceparent);
        let mut span = Span::start(SpanKind::Client, &[method], parent);
        span.set("http.request.method", method);
        span.set("server.address", term.config.relay.url.host_str().unwrap_or_default());
        let started = Instant::now();
        // Not cut short by a stop: the answer is worth the wait.
        let stale = job.indicator.as_ref().map(|indicator| Box::pin(indicator.stale()));
        let answer = tokio::select! {
            biased;
            answer = agent.perform(action, call, response_permit) => answer,
            Some(failure) = OptionFuture::from(stale) => {
                span.fail(&failure.code);
                return Err(failure.into());
            }
        };
        term.metrics.relay_request_seconds.observe(started.elapsed().as_secs_f64());
        match &answer {
            Ok(_) => self.note_success(action),
            Err(error) => {
                job.note_stall(started);
                span.fail(error.status().as_ref().map_or("connection", StatusCode::as_str));
            }
        }
        match answer {
            Err(error) if !call.is_repeatable() => {
                if !error.was_not_performed() {
                    return Err(Failure::in_doubt(error).into());
                }
                Box::pin(task.in_flight.retract(job)).await;
                Ok(Err(error))
            }
            answer => Ok(answer),
        }
    }

    fn note_success(&self, action: &Action) {
        // Reads and typing may work while sending is down.
        if matches!(action, Action::Send(_)) {
            self.successes.fetch_add(1, Ordering::Relaxed);
        }
        self.health.note_success();
    }

    fn count_retry(&self, error: &RelayError) {
        self.registered.metrics.command_retries.inc();
        if error.status() == Some(StatusCode::TOO_MANY_REQUESTS) {
            self.registered.metrics.rate_limited.inc();
        }
    }
}

/// Whether commands no longer wait for this agent's setup to be repaired.
pub fn is_given_up(term: &Term, registered: &RegisteredAgent) -> bool {
    term.registry.default_agent().is_none() && registered.blocked_for() >= BLOCKED_FOR_AT_MOST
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
    allowed.iter().any(fits).then_some(()).ok_or_else(|| Failure::new("not_allowed", message))
}
