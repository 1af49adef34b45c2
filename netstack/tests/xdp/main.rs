//! The AF_XDP link over veth, frame by frame, against the kernel's packet sockets.

#[allow(dead_code)]
#[path = "../support/access_port.rs"]
mod access_port;
mod filter;
mod rig;
mod setup;
#[path = "../support/mod.rs"]
mod support;
mod traffic;
