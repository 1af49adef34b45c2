//! Runs a model through loom's interleavings: as it is, and then once for each way to weaken an operation.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::os::fd::BorrowedFd;
use std::panic::{AssertUnwindSafe, Location, catch_unwind, resume_unwind};

pub use loom::sync::atomic::AtomicUsize as Plain;
pub use loom::thread::spawn;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// How often a thread may be interrupted although it could go on.
const PREEMPTIONS: usize = 2;

/// A place in the code, its operation, and what is done to that.
type Flaw = (&'static Location<'static>, &'static str, &'static str);

// loom runs all of a model's threads on the one that started it.
thread_local! {
    static POSSIBLE: RefCell<BTreeSet<Flaw>> = const { RefCell::new(BTreeSet::new()) };
    static PLANTED: Cell<Option<Flaw>> = const { Cell::new(None) };
}

/// Ends a run at its first counterexample.
struct Refuted;

/// Asserts that `model` always returns true. Returns the flaws with which it does not, in the code's order.
pub fn check(model: fn() -> bool) -> Vec<String> {
    POSSIBLE.take();
    assert!(always_holds(model, None), "the model fails on the code as it is");
    let caught = POSSIBLE.take().into_iter().filter(|&flaw| !always_holds(model, Some(flaw)));
    caught.map(|(_, operation, change)| format!("{change} {operation}")).collect()
}

fn always_holds(model: fn() -> bool, flaw: Option<Flaw>) -> bool {
    PLANTED.set(flaw);
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(PREEMPTIONS);
    let run = move || {
        if !model() {
            resume_unwind(Box::new(Refuted));
        }
    };
    match catch_unwind(AssertUnwindSafe(|| builder.check(run))) {
        Err(panic) if !panic.is::<Refuted>() => resume_unwind(panic),
        outcome => outcome.is_ok(),
    }
}

/// Whether the caller's operation is to be weakened in this way, in this run.
#[track_caller]
pub(super) fn is_planted(operation: &'static str, change: &'static str) -> bool {
    let flaw = (Location::caller(), operation, change);
    POSSIBLE.with_borrow_mut(|possible| possible.insert(flaw));
    PLANTED.get() == Some(flaw)
}

/// Whether a thread that sleeps on `waker` would be woken.
pub fn is_rung(waker: BorrowedFd<'_>) -> bool {
    poll(&mut [PollFd::new(waker, PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
}
