//! A polled NVMe driver on VFIO.
//!
//! This crate is internal to shunt, and may change in any release.
//!
//! [`Vfio`] opens a drive and yields its [`Controller`], which hands a [`QueuePair`] to each core.
//! The driver reaches the drive only through [`Device`] and reads no clock, so the same code runs on the
//! strict in-memory drive of the `sim` feature. Time is in nanoseconds on a monotonic clock.

mod admin;
mod bring_up;
mod controller;
mod device;
mod dma;
mod error;
mod halt;
mod info;
mod inquiry;
mod queue;
mod quirks;
mod ring;
mod shutdown;
#[cfg(any(test, feature = "sim"))]
pub mod sim;
#[cfg(test)]
mod tests;
mod vfio;

pub use bring_up::BringUp;
pub use controller::{Controller, Queues};
pub use device::{CALLER_IOVAS, Device};
pub use dma::Dma;
pub use error::Error;
pub use halt::Halt;
pub use info::{Addressing, DriveInfo, Namespace};
pub use queue::{Op, QueuePair, Refusal};
pub use quirks::PciId;
pub use shutdown::Shutdown;
pub use vfio::{BadPciAddress, Mapping, OpenError, PciAddress, Sysfs, Vfio};

/// The memory page that the drive is set to, and so the unit of a PRP.
pub const PAGE_SIZE: usize = 4096;
/// The most pieces in one command's SGL. A request with more is split.
pub const MAX_PIECES: usize = 256;
/// The most data in one command. A request within both limits always fits an idle queue.
pub const MAX_TRANSFER: u32 = 128 << 10;

const MILLISECOND: u64 = 1_000_000;
const SECOND: u64 = 1000 * MILLISECOND;
