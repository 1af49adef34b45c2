//! The public host on real threads: over the loop, kernel sockets and AF_XDP, and against targets that misbehave.

mod api;
mod links;
mod rig;
mod strangers;
#[path = "../../../netstack/tests/support/mod.rs"]
mod support;
