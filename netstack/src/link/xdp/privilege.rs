//! Whether this thread may use AF_XDP.

use std::fs;

use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit};

use super::{XdpError, socket};

const CAP_NET_ADMIN: u32 = 12;
const CAP_NET_RAW: u32 = 13;
const CAP_IPC_LOCK: u32 = 14;
const CAP_SYS_ADMIN: u32 = 21;
const CAP_BPF: u32 = 39;

/// Names all that is missing at once, so that one change is enough. `locked` is the size of the frames.
pub(super) fn check(locked: usize) -> Result<(), XdpError> {
    // Where they cannot be read, the first call that needs one will say so.
    let held = effective_capabilities().unwrap_or(u64::MAX);
    let has = |capability: u32| held & (1 << capability) != 0;
    let may_lock = getrlimit(Resource::RLIMIT_MEMLOCK).is_ok_and(|(soft, _)| soft >= locked as u64);
    let needs = [
        ("CAP_NET_ADMIN", has(CAP_NET_ADMIN)),
        ("CAP_NET_RAW", has(CAP_NET_RAW)),
        ("CAP_BPF", has(CAP_BPF) || has(CAP_SYS_ADMIN)),
        ("CAP_IPC_LOCK", has(CAP_IPC_LOCK) || may_lock),
    ];
    let missing: Vec<_> = needs.iter().filter(|(_, met)| !met).map(|(name, _)| *name).collect();
    if !missing.is_empty() {
        return Err(XdpError::Privilege(missing.join(", ")));
    }
    match socket::open() {
        Ok(_) => Ok(()),
        Err(error) if error.raw_os_error() == Some(Errno::EAFNOSUPPORT as i32) => Err(XdpError::Unsupported),
        Err(error) => Err(XdpError::during("open an AF_XDP socket")(error)),
    }
}

fn effective_capabilities() -> Option<u64> {
    let status = fs::read_to_string("/proc/thread-self/status").ok()?;
    u64::from_str_radix(status.lines().find_map(|line| line.strip_prefix("CapEff:"))?.trim(), 16).ok()
}
