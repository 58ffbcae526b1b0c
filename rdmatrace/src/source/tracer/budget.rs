//! Decides when the probes on a process's data path cost it too much.

use std::collections::HashMap;
use std::time::{Duration, Instant};

/// How far a process may run over its budget, so that a short burst is still counted.
const OVERDRAFT: Duration = Duration::from_millis(10);
/// The time between two looks at the traps: while any process is over its budget or has new probes, and otherwise.
const LOOKS: [Duration; 2] = [Duration::from_millis(5), Duration::from_millis(50)];
/// How long probes count as new.
const NEW: Duration = Duration::from_millis(100);

/// What the probes have cost one process.
#[derive(Debug, Default)]
struct Account {
    /// The time that each thread's traps had taken at the look before, by its id.
    threads: HashMap<u32, Duration>,
    /// What its control calls have taken since. Their probes stay in any case.
    excused: Duration,
    /// How far it is over its budget.
    debt: Duration,
}

/// The share of its time that the probes may take from each process.
#[derive(Debug)]
pub struct Budget {
    pub share: f64,
    accounts: HashMap<u32, Account>,
    looked: Instant,
    watchful_until: Instant,
}

impl Budget {
    /// With nothing spent.
    pub fn new(share: f64, now: Instant) -> Self {
        Self { share, accounts: HashMap::new(), looked: now, watchful_until: now }
    }

    /// When the traps are next to be looked at.
    pub fn due(&self) -> Instant {
        self.looked + LOOKS[usize::from(self.looked >= self.watchful_until)]
    }

    /// Some process has new probes, or has made a queue, and may be about to turn hot.
    pub fn alert(&mut self, now: Instant) {
        self.watchful_until = now + NEW;
    }

    /// Process `pid` has spent `time` in the probes of a control call.
    pub fn excuse(&mut self, pid: u32, time: Duration) {
        self.accounts.entry(pid).or_default().excused += time;
    }

    /// Takes in what the traps of each thread have taken so far, by pid and thread id, and gives the processes that have
    /// overdrawn.
    pub fn look(&mut self, now: Instant, spent: HashMap<u32, HashMap<u32, Duration>>) -> Vec<u32> {
        let allowed = now.saturating_duration_since(self.looked).mul_f64(self.share);
        let mut before = std::mem::take(&mut self.accounts);
        for (pid, threads) in spent {
            let Account { threads: earlier, excused, debt } = before.remove(&pid).unwrap_or_default();
            let gain = |(tid, time): (&u32, &Duration)| {
                time.saturating_sub(earlier.get(tid).copied().unwrap_or_default())
            };
            let debt = (debt + threads.iter().map(gain).sum()).saturating_sub(allowed + excused);
            self.accounts.insert(pid, Account { threads, excused: Duration::ZERO, debt });
        }
        self.looked = now;
        if self.accounts.values().any(|account| !account.debt.is_zero()) {
            self.alert(now);
        }
        self.accounts.iter().filter(|(_, account)| account.debt > OVERDRAFT).map(|(pid, _)| *pid).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After how many milliseconds a process overdraws whose probes take `share_at` each moment; none within a minute.
    fn overdraws_ms(share_at: impl Fn(u128) -> f64, is_control: bool) -> Option<u128> {
        let began = Instant::now();
        let (mut budget, mut spent) = (Budget::new(0.02, began), Duration::ZERO);
        loop {
            let (now, before) = (budget.due(), budget.looked);
            let elapsed_ms = (now - began).as_millis();
            let more = (now - before).mul_f64(share_at(elapsed_ms));
            spent += more;
            budget.excuse(7, if is_control { more } else { Duration::ZERO });
            let overdrawn = budget.look(now, HashMap::from([(7, HashMap::from([(7, spent)]))]));
            if overdrawn == [7] || elapsed_ms > 60_000 {
                return (overdrawn == [7]).then_some(elapsed_ms);
            }
        }
    }

    #[test]
    fn a_process_within_its_budget_keeps_its_probes_through_short_bursts() {
        assert_eq!(overdraws_ms(|_| 0.019, false), None);
        assert_eq!(overdraws_ms(|ms| if ms % 1000 == 0 { 0.15 } else { 0.0 }, false), None);
        assert_eq!(overdraws_ms(|_| 0.9, true), None);
    }

    #[test]
    fn a_quiet_past_buys_nothing() {
        let turns_hot = overdraws_ms(|ms| if ms > 30_000 { 0.9 } else { 0.0 }, false);
        assert!(turns_hot.is_some_and(|ms| (30_000..30_100).contains(&ms)), "{turns_hot:?}");
        assert!(overdraws_ms(|_| 0.03, false).is_some_and(|ms| ms < 1100));
    }
}
