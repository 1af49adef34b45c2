//! The UMEM, and a socket on each queue. libxdp cannot register a UMEM with room for metadata, so we do it.

#![allow(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use socket2::{Domain, Socket, Type};

use super::offload::Checksums;
use super::ring::Ring;
use super::{Nic, XdpError, sys};
use crate::link::{RECEIVE_BATCH, REQUEST_LEN};
use crate::{FRAME_SIZE, Region};

/// Entries in a fill ring and in a receive ring.
pub(super) const RECEIVE_RING: usize = 2048;
/// Entries in a send ring and in a completion ring.
pub(super) const SEND_RING: usize = 1024;
/// The kernel frees a queue a little after its last socket has closed, which a restart has to wait for.
const QUEUE_PATIENCE: Duration = Duration::from_secs(2);
/// It frees a NIC's queues one at a time, and i40e takes over 50 ms for each.
const PATIENCE_PER_QUEUE: Duration = Duration::from_millis(100);
const QUEUE_RETRY: Duration = Duration::from_millis(10);
const HUGEPAGE_FRAMES: usize = (2 << 20) / FRAME_SIZE;
/// What the kernel leaves before a received packet, beyond the headroom that we ask for.
pub(super) const XDP_HEADROOM: usize = 256;

pub(super) type FillRing = Ring<u64, RECEIVE_RING>;
pub(super) type ReceiveRing = Ring<libc::xdp_desc, RECEIVE_RING>;

pub(super) struct SendRings {
    pub(super) send: Ring<libc::xdp_desc, SEND_RING>,
    pub(super) completion: Ring<u64, SEND_RING>,
}

/// The frames of one interface, registered with the kernel.
pub(super) struct Memory {
    pub(super) region: Arc<Region>,
    /// Every part that is sent needs room for a request before it.
    pub(super) takes_requests: bool,
    /// It has the registration. It is bound first, and the others share with it.
    owner: Arc<OwnedFd>,
    is_bound: bool,
}

/// The rings of the socket on one queue.
pub(super) struct Rings {
    pub(super) fill: FillRing,
    pub(super) receive: ReceiveRing,
    pub(super) sending: SendRings,
}

impl Memory {
    /// The size of the mapping that holds `frames`. One on hugepages can be unmapped only in whole pages.
    pub(super) fn size(frames: usize) -> usize {
        frames.div_ceil(HUGEPAGE_FRAMES).saturating_mul(HUGEPAGE_FRAMES * FRAME_SIZE)
    }

    /// Received packets will start `offset` bytes into their frames.
    pub(super) fn new(
        frames: usize,
        iova: u64,
        offset: usize,
        checksums: Checksums,
    ) -> Result<Self, XdpError> {
        let size = Self::size(frames);
        let failed = |cause: io::Error| match cause.raw_os_error() {
            Some(libc::ENOBUFS) => XdpError::Privilege(
                "CAP_IPC_LOCK, as this user's frames together are past `ulimit -l`".into(),
            ),
            _ => XdpError::Memory { mebibytes: size >> 20, cause },
        };
        let region = Region::anonymous(size / FRAME_SIZE, iova).map_err(failed)?;
        let owner = open().map_err(XdpError::during("open an AF_XDP socket"))?;
        let register = |flags, tx_metadata_len| {
            let umem = libc::xdp_umem_reg {
                addr: region.as_ptr().expose_provenance() as u64,
                len: size as u64,
                chunk_size: FRAME_SIZE as u32,
                headroom: (offset - XDP_HEADROOM) as u32,
                flags,
                tx_metadata_len,
            };
            sys::set_option(owner.as_fd(), libc::SOL_XDP, libc::XDP_UMEM_REG, &umem)
        };
        let takes_requests = match checksums {
            Checksums::Software => register(0, 0).map(|()| false),
            Checksums::Nic => register_for_requests(register),
            #[cfg(feature = "sim")]
            Checksums::Emulated => {
                register_for_requests(|flags, len| register(flags | libc::XDP_UMEM_TX_SW_CSUM, len))
            }
        };
        Ok(Self { takes_requests: takes_requests.map_err(failed)?, region, owner, is_bound: false })
    }

    /// Opens a socket on every receive queue.
    pub(super) fn bind(&mut self, nic: &Nic, zero_copy: bool, spans_frames: bool) -> io::Result<Vec<Rings>> {
        let mode = if zero_copy { libc::XDP_ZEROCOPY } else { libc::XDP_COPY };
        let flags = mode | libc::XDP_USE_NEED_WAKEUP | if spans_frames { libc::XDP_USE_SG } else { 0 };
        let bind = |queue| {
            let give_up = Instant::now() + QUEUE_PATIENCE + PATIENCE_PER_QUEUE * nic.queues as u32;
            let socket = if self.is_bound { open()? } else { Arc::clone(&self.owner) };
            let rings = Rings::new(&socket)?;
            let owner = self.is_bound.then(|| self.owner.as_fd());
            while let Err(error) = sys::bind_queue(socket.as_fd(), (nic.index, queue), flags, owner) {
                if error.kind() != io::ErrorKind::ResourceBusy || Instant::now() >= give_up {
                    return Err(error);
                }
                thread::sleep(QUEUE_RETRY);
            }
            self.is_bound = true;
            tune(socket.as_fd(), zero_copy);
            Ok(rings)
        };
        (0..nic.queues as u32).map(bind).collect()
    }
}

/// Whether the kernel keeps a NIC from the end of each frame, or false if it cannot be asked. A patch of the same
/// series made it refuse a headroom that leaves no such room. An older one finds that no memory was given.
pub(super) fn kernel_reserves_tailroom() -> bool {
    let refuses = |headroom: usize| {
        let umem = libc::xdp_umem_reg {
            addr: 0,
            len: FRAME_SIZE as u64,
            chunk_size: FRAME_SIZE as u32,
            headroom: headroom as u32,
            flags: 0,
            tx_metadata_len: 0,
        };
        let answer =
            open().and_then(|it| sys::set_option(it.as_fd(), libc::SOL_XDP, libc::XDP_UMEM_REG, &umem));
        answer.is_err_and(|error| error.raw_os_error() == Some(libc::EINVAL))
    };
    refuses(FRAME_SIZE - XDP_HEADROOM - 1) && !refuses(0)
}

/// Returns whether the kernel took the metadata's length. `register` takes flags and that length.
fn register_for_requests(mut register: impl FnMut(u32, u32) -> io::Result<()>) -> io::Result<bool> {
    let is_refusal = |error: &io::Error| error.raw_os_error() == Some(libc::EINVAL);
    match register(libc::XDP_UMEM_TX_METADATA_LEN, REQUEST_LEN as u32) {
        Err(error) if is_refusal(&error) => {}
        result => return result.map(|()| true),
    }
    // Linux 6.8 to 6.10 may refuse the flag, and read the length without it. Other kernels would ignore the
    // length, and every request with it: those accept one that is no multiple of 8.
    match register(0, 1) {
        Err(error) if is_refusal(&error) => register(0, REQUEST_LEN as u32).map(|()| true),
        result => result.map(|()| false),
    }
}

pub(super) fn open() -> io::Result<Arc<OwnedFd>> {
    Ok(Arc::new(Socket::new(Domain::from(libc::AF_XDP), Type::from(libc::SOCK_RAW), None)?.into()))
}

impl Rings {
    fn new(socket: &Arc<OwnedFd>) -> io::Result<Self> {
        for (ring, entries) in [
            (libc::XDP_UMEM_FILL_RING, RECEIVE_RING),
            (libc::XDP_RX_RING, RECEIVE_RING),
            (libc::XDP_TX_RING, SEND_RING),
            (libc::XDP_UMEM_COMPLETION_RING, SEND_RING),
        ] {
            sys::set_option(socket.as_fd(), libc::SOL_XDP, ring, &(entries as u32))?;
        }
        let layouts = sys::ring_offsets(socket.as_fd())?;
        // SAFETY: the rings were just made with these sizes. Those of the UMEM hold addresses.
        unsafe {
            Ok(Self {
                fill: Ring::map(socket, libc::XDP_UMEM_PGOFF_FILL_RING, layouts.fr)?,
                receive: Ring::map(socket, libc::XDP_PGOFF_RX_RING as u64, layouts.rx)?,
                sending: SendRings {
                    send: Ring::map(socket, libc::XDP_PGOFF_TX_RING as u64, layouts.tx)?,
                    completion: Ring::map(socket, libc::XDP_UMEM_PGOFF_COMPLETION_RING, layouts.cr)?,
                },
            })
        }
    }
}

fn tune(socket: BorrowedFd<'_>, zero_copy: bool) {
    let options: &[(_, usize)] = if zero_copy {
        // A system call then runs the driver on our own core. Any time above 0 makes it one pass.
        &[(libc::SO_PREFER_BUSY_POLL, 1), (libc::SO_BUSY_POLL, 1), (libc::SO_BUSY_POLL_BUDGET, RECEIVE_BATCH)]
    } else {
        // The copies count against this until the NIC has sent them.
        &[(libc::SO_SNDBUFFORCE, SEND_RING * FRAME_SIZE)]
    };
    for &(name, value) in options {
        // Without one of these, only the speed changes.
        let _ = sys::set_option(socket, libc::SOL_SOCKET, name, &(value as libc::c_int));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_that_reserves_tailroom_is_known() {
        let is_old = sys::kernel_version() < [7, 1];
        assert!(kernel_reserves_tailroom() || is_old || open().is_err());
    }

    #[test]
    fn requests_are_made_only_of_a_kernel_that_took_their_length() {
        // Whether a kernel knows the flag, and whether it reads the length without it.
        for (knows_flag, always_reads) in [(true, false), (false, true), (false, false)] {
            let mut registered = None;
            let takes_requests = register_for_requests(|flags, len| {
                let len = if flags != 0 || always_reads { len } else { 0 };
                if (flags != 0 && !knows_flag) || len % 8 != 0 {
                    return Err(io::Error::from_raw_os_error(libc::EINVAL));
                }
                assert_eq!(registered.replace(len), None);
                Ok(())
            });
            let expected = if knows_flag || always_reads { (true, Some(16)) } else { (false, Some(0)) };
            assert_eq!((takes_requests.unwrap(), registered), expected);
        }
    }
}
