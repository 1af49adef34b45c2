//! A shunt that was killed lets go of its locks, sockets, NICs and drives one at a time, and of a file only
//! once its last write there has ended. The next one waits for that.

use std::thread;
use std::time::{Duration, Instant};

const PATIENCE: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(10);

/// Tries once, or for a while if another shunt may still be ending.
pub fn patiently<T, E>(may_be_ending: bool, mut attempt: impl FnMut() -> Result<T, E>) -> Result<T, E> {
    let give_up = Instant::now() + PATIENCE;
    loop {
        let is_last = !may_be_ending || Instant::now() >= give_up;
        match attempt() {
            Err(_) if !is_last => thread::sleep(PAUSE),
            outcome => return outcome,
        }
    }
}
