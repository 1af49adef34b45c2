//! What cores share, in one place so that the `loom` feature can put a model checker under it.

#[cfg(feature = "loom")]
mod atomics;
#[cfg(feature = "loom")]
pub mod model;
#[cfg(feature = "loom")]
mod stand_ins;

#[cfg(feature = "loom")]
pub use {atomics::*, stand_ins::*};
#[cfg(not(feature = "loom"))]
pub use {
    nix::sys::eventfd::EventFd,
    rtrb::{Consumer, Producer, RingBuffer},
    std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, fence},
};

/// The size of a table, which a model can only explore if it is tiny.
pub const fn sized(real: usize, in_a_model: usize) -> usize {
    if cfg!(feature = "loom") { in_a_model } else { real }
}
