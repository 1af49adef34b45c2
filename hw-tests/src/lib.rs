//! Tests of the `shunt` binary against real kernels and devices.
//!
//! This crate is internal to shunt, and may change in any release.
//!
//! [`lab`] works on the machine that has the devices. Where there are none, [`rig`] boots an emulated
//! machine and runs the calling program again inside it.

pub mod binary;
pub mod lab;
pub mod process;
pub mod rig;
