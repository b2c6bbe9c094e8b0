use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::timeout;

use super::*;

type Value = Option<(Revision, Vec<u8>)>;

#[derive(Clone, Default)]
struct Memory {
    value: Arc<Mutex<Value>>,
    /// What reads return instead of the value, like a replica that has fallen behind.
    stale: Option<Value>,
}

#[async_trait]
impl Register for Memory {
    async fn read(&mut self) -> Result<Value> {
        Ok(self.stale.clone().unwrap_or_else(|| self.value.lock().clone()))
    }

    async fn replace(&mut self, expected: Revision, new: Vec<u8>) -> Result<Option<Revision>> {
        let mut value = self.value.lock();
        if value.as_ref().map_or(0, |(revision, _)| *revision) != expected {
            return Ok(None);
        }
        *value = Some((expected + 1, new));
        Ok(Some(expected + 1))
    }
}

type MemoryLease = RegisterLease<Memory>;

async fn leader_and_standby() -> (MemoryLease, MemoryLease) {
    let register = Memory::default();
    let mut leader = RegisterLease::new(register.clone(), "leader");
    assert_eq!(timed(&mut leader).await, (Duration::ZERO, Duration::ZERO));
    (leader, RegisterLease::new(register, "standby"))
}

/// How long acquiring took, and the wait that it asked for.
async fn timed(lease: &mut MemoryLease) -> (Duration, Duration) {
    let start = Instant::now();
    let wait = lease.acquire().await.unwrap();
    (start.elapsed(), wait)
}

/// Renews as late as a leader may, for ten terms.
async fn renew_for_long(leader: &mut MemoryLease) -> Instant {
    for _ in 0..10 {
        sleep(LEASE_DURATION - Duration::from_millis(1)).await;
        leader.renew().await.unwrap();
    }
    Instant::now()
}

#[tokio::test(start_paused = true)]
async fn a_standby_takes_over_one_term_after_the_last_renewal() {
    let (mut leader, mut standby) = leader_and_standby().await;
    let (renewed, wait) = tokio::join!(renew_for_long(&mut leader), standby.acquire());
    assert_eq!(wait.unwrap(), LONGEST_WRITE);
    let latest = LEASE_DURATION + Duration::from_millis(500);
    assert!((LEASE_DURATION..latest).contains(&renewed.elapsed()));
    assert!(leader.renew().await.is_err());
    assert!(leader.release().await.is_err());
    standby.renew().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_release_is_noticed_within_half_a_second_and_needs_no_wait() {
    let (mut leader, mut standby) = leader_and_standby().await;
    let release = async {
        sleep(Duration::from_millis(1001)).await;
        leader.release().await.unwrap();
        Instant::now()
    };
    let (released, wait) = tokio::join!(release, standby.acquire());
    assert_eq!(wait.unwrap(), Duration::ZERO);
    assert!(released.elapsed() < Duration::from_millis(500));
}

#[tokio::test(start_paused = true)]
async fn a_process_waits_only_for_the_writes_of_its_own_earlier_session() {
    let (leader, _) = leader_and_standby().await;
    let mut again = RegisterLease::new(leader.register, "leader");
    assert_eq!(timed(&mut again).await, (Duration::ZERO, LONGEST_WRITE));
}

#[tokio::test(start_paused = true)]
async fn a_stale_read_wins_nothing() {
    let (mut leader, mut standby) = leader_and_standby().await;
    let first_claim = leader.register.read().await.unwrap();
    leader.renew().await.unwrap();
    for stale in [None, first_claim] {
        standby.register.stale = Some(stale);
        assert!(timeout(LEASE_DURATION * 3, standby.acquire()).await.is_err());
        leader.renew().await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_claim_that_cannot_be_read_counts_as_held() {
    let mut register = Memory::default();
    register.replace(0, b"?".to_vec()).await.unwrap();
    let mut lease = RegisterLease::new(register, "standby");
    assert_eq!(timed(&mut lease).await, (LEASE_DURATION, LONGEST_WRITE));
}

#[tokio::test(start_paused = true)]
async fn of_two_standbys_one_takes_over_and_the_other_waits_anew() {
    let (leader, mut first) = leader_and_standby().await;
    let mut second = RegisterLease::new(leader.register, "second");
    let ((a, _), (b, _)) = tokio::join!(timed(&mut first), timed(&mut second));
    assert!(a.abs_diff(b) >= LEASE_DURATION);
}
