//! What `shunt serve` tells systemd: that it is ready, reloading or stopping, and that it is still alive.
//! Where no watchdog listens, a target that hangs ends itself.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{process, thread};

use anyhow::{Context, Result};
use sd_notify::NotifyState;
use shunt_dataplane::Monitor;
use tracing::{error, warn};

/// So that one slow answer does not end the target.
const FEEDS_PER_LIMIT: u32 = 6;

const PULSE_INTERVAL: Duration = Duration::from_secs(5);
/// In a row, of five seconds each. They are counted, not timed, as a process that is suspended misses only one.
const MAX_MISSED_PULSES: u32 = 4;
/// For the last line of the log, which may be what hangs.
const LAST_WORDS: Duration = Duration::from_millis(200);

/// Dropping it says that the target is stopping.
pub struct Supervisor {
    /// The watchdog is fed until this is dropped.
    _serving: mpsc::Sender<()>,
}

impl Supervisor {
    pub fn ready(monitor: Monitor) -> Result<Self> {
        let (serving, stopped) = mpsc::channel();
        tell(&[NotifyState::Ready]);
        let watch = move || {
            let serves_after = |pause| stopped.recv_timeout(pause) == Err(RecvTimeoutError::Timeout);
            match sd_notify::watchdog_enabled() {
                Some(limit) => feed(&monitor, limit, serves_after),
                None if hangs(|| monitor.has_pulse(), serves_after) => end_the_process(),
                None => {}
            }
        };
        // On a thread of its own, as a reload may take longer than the limit while hosts are served.
        thread::Builder::new().name("watchdog".into()).spawn(watch).context("cannot start the watchdog")?;
        Ok(Self { _serving: serving })
    }

    pub fn reloading<T>(&self, reload: impl FnOnce() -> T) -> T {
        let now = NotifyState::monotonic_usec_now().ok();
        tell(&Vec::from_iter([NotifyState::Reloading].into_iter().chain(now)));
        let outcome = reload();
        tell(&[NotifyState::Ready]);
        outcome
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        tell(&[NotifyState::Stopping]);
    }
}

fn feed(monitor: &Monitor, limit: Duration, serves_after: impl Fn(Duration) -> bool) {
    while serves_after(limit / FEEDS_PER_LIMIT) {
        if monitor.has_pulse() {
            tell(&[NotifyState::Watchdog]);
        } else if serves_after(Duration::ZERO) {
            warn!("the data plane does not answer, so the watchdog is not fed");
        }
    }
}

/// Returns when the target hangs, or else when it is being stopped.
fn hangs(mut has_pulse: impl FnMut() -> bool, serves_after: impl Fn(Duration) -> bool) -> bool {
    let mut missed = 0;
    while serves_after(if missed == 0 { PULSE_INTERVAL } else { Duration::ZERO }) {
        if missed == MAX_MISSED_PULSES {
            return true;
        }
        missed = if has_pulse() { 0 } else { missed + 1 };
    }
    false
}

/// Hosts then fail over or reconnect, which they may not while some of their queues are answered.
fn end_the_process() {
    let _ = thread::Builder::new().spawn(|| error!("a core or the control thread hangs, so shunt ends"));
    thread::sleep(LAST_WORDS);
    process::abort();
}

fn tell(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(states) {
        warn!("cannot notify the service manager: {error}");
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn only_four_missed_pulses_in_a_row_of_a_serving_target_are_a_hang() {
        for (pulses, is_hang) in [("+----+", true), ("---+---+-+", false), ("+----", false)] {
            let taken = Cell::new(0);
            let has_pulse = || pulses.as_bytes()[taken.replace(taken.get() + 1)] == b'+';
            assert_eq!(hangs(has_pulse, |_| taken.get() < pulses.len()), is_hang, "{pulses}");
        }
    }
}
