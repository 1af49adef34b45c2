//! NVMe's data layouts and status codes.
//!
//! This crate is internal to shunt, and may change in any release.
//!
//! Every layout is little-endian by type and has no alignment, so it can be viewed in place in any buffer.

#![no_std]
#![forbid(unsafe_code)]

pub mod ana;
mod command;
pub mod fabrics;
pub mod features;
pub mod identify;
pub mod log;
pub mod nvm;
pub mod opcode;
pub mod registers;
pub mod reservation;
mod status;

pub use command::{Command, Completion, SglDescriptor};
pub use status::Status;
