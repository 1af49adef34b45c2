//! One core's io_uring, and the frames that the kernel holds through it.

#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsRawFd;
use std::{io, iter, mem, ptr};

use io_uring::types::{Fd, FsyncFlags};
use io_uring::{IoUring, opcode, squeue};
use shunt_netstack::{Buf, FRAME_SIZE};

/// Requests in flight. Each has one call at a time in the ring, and one more entry is for the sync.
pub(super) const DEPTH: usize = 255;
/// The slot that a sync completes in.
pub(super) const SYNC: usize = DEPTH;
/// The most frames in one call. A longer transfer goes on as a short one does.
const VECTORS: usize = 32;

#[repr(align(4096))]
struct Page([u8; FRAME_SIZE]);
static ZEROS: Page = Page([0; FRAME_SIZE]);

/// One system call. `skip` counts the bytes of the slot's data that have been moved already.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Call {
    Read { offset: u64, skip: usize },
    Write { offset: u64, skip: usize, dsync: bool },
    WriteZeros { offset: u64, len: u64 },
    Fallocate { offset: u64, len: u64, mode: i32 },
}

/// A ring that is not in use yet, and so can still go to another thread.
pub(super) struct Uring(IoUring);

impl Uring {
    pub fn new() -> Result<Self, String> {
        match IoUring::builder().dontfork().build(DEPTH as u32 + 1) {
            // It came with Linux 5.6, as did fallocate.
            Ok(uring) if uring.params().is_feature_rw_cur_pos() => Ok(Self(uring)),
            Ok(_) => Err("the file backend needs the io_uring of Linux 5.6 or later".into()),
            Err(error) => Err(explain(&error)),
        }
    }
}

fn explain(error: &io::Error) -> String {
    let advice = match error.raw_os_error() {
        Some(libc::EPERM | libc::EACCES) => {
            "it is turned off; set `sysctl kernel.io_uring_disabled=0`, or allow it in the seccomp profile"
        }
        Some(libc::ENOSYS) => "use a kernel that has it, or allow it in the seccomp profile",
        Some(libc::ENOMEM) => "raise the limit on locked memory (`ulimit -l`)",
        _ => "see `man io_uring_setup`",
    };
    format!("the file backend needs io_uring, and cannot have it ({error}): {advice}")
}

struct Slot {
    data: Vec<Buf>,
    vectors: [libc::iovec; VECTORS],
    /// The kernel may be using the other two.
    busy: bool,
}

pub(super) struct Ring {
    uring: IoUring,
    slots: Box<[Slot]>,
}

impl Ring {
    pub fn new(Uring(uring): Uring) -> Self {
        let vectors = [libc::iovec { iov_base: ptr::null_mut(), iov_len: 0 }; VECTORS];
        Self { uring, slots: (0..DEPTH).map(|_| Slot { data: Vec::new(), vectors, busy: false }).collect() }
    }

    /// The frames of a slot that has no call in the ring.
    pub fn data(&mut self, slot: usize) -> &mut Vec<Buf> {
        assert!(!self.slots[slot].busy);
        &mut self.slots[slot].data
    }

    pub fn push(&mut self, slot: usize, file: &File, call: Call) {
        let Slot { data, vectors, busy } = &mut self.slots[slot];
        assert!(!mem::replace(busy, true));
        let fd = Fd(file.as_raw_fd());
        let entry = match call {
            Call::Read { offset, skip } => {
                let pieces = data.iter_mut().map(|piece| ptr::from_mut(piece.bytes_mut()));
                let count = point(vectors, pieces, skip);
                opcode::Readv::new(fd, vectors.as_ptr(), count).offset(offset).build()
            }
            Call::Write { offset, skip, dsync } => {
                let count = point(vectors, data.iter().map(|piece| source(piece)), skip);
                let flags = if dsync { libc::RWF_DSYNC } else { 0 };
                opcode::Writev::new(fd, vectors.as_ptr(), count).offset(offset).rw_flags(flags).build()
            }
            Call::WriteZeros { offset, len } => {
                let (pages, rest) = (len as usize / FRAME_SIZE, len as usize % FRAME_SIZE);
                let pieces = iter::repeat_n(&ZEROS.0[..], pages).chain([&ZEROS.0[..rest]]);
                let count = point(vectors, pieces.map(source), 0);
                opcode::Writev::new(fd, vectors.as_ptr(), count).offset(offset).build()
            }
            Call::Fallocate { offset, len, mode } => {
                opcode::Fallocate::new(fd, len).offset(offset).mode(mode).build()
            }
        };
        // SAFETY: the entry points only at a static, and at the slot's vectors and frames. Those stay as they
        // are while it is busy. If the ring is dropped first the frames are never given back, and the kernel
        // has either copied the vectors in `submit` or will never see them.
        unsafe { self.enter(entry, slot) }
    }

    /// At most one may be in the ring.
    pub fn push_sync(&mut self, file: &File) {
        let entry = opcode::Fsync::new(Fd(file.as_raw_fd())).flags(FsyncFlags::DATASYNC).build();
        // SAFETY: the entry points at no memory.
        unsafe { self.enter(entry, SYNC) }
    }

    /// # Safety
    /// What the entry points at must stay valid until it completes.
    unsafe fn enter(&mut self, entry: squeue::Entry, slot: usize) {
        // SAFETY: the caller's promise is the same.
        let pushed = unsafe { self.uring.submission().push(&entry.user_data(slot as u64)) };
        pushed.expect("the ring has an entry for every slot");
    }

    /// Hands the kernel what has been pushed. What it does not take stays for the next time.
    pub fn submit(&mut self) -> io::Result<()> {
        if self.uring.submission().is_empty() { Ok(()) } else { self.uring.submit().map(drop) }
    }

    /// A finished call's slot, and its count of bytes or its errno. This makes no system call.
    pub fn pop(&mut self) -> Option<(usize, Result<u32, i32>)> {
        let completion = self.uring.completion().next()?;
        let slot = completion.user_data() as usize;
        if slot != SYNC {
            self.slots[slot].busy = false;
        }
        Some((slot, u32::try_from(completion.result()).map_err(|_| -completion.result())))
    }
}

impl Drop for Ring {
    /// Closing a ring does not wait for its calls, so their frames never go back to the pool.
    fn drop(&mut self) {
        let busy = self.slots.iter_mut().filter(|slot| slot.busy);
        busy.flat_map(|slot| slot.data.drain(..)).for_each(mem::forget);
    }
}

/// Bytes for the kernel to read. An iovec has no constant form.
fn source(bytes: &[u8]) -> *mut [u8] {
    ptr::from_ref(bytes).cast_mut()
}

/// Points as many vectors as it can at what follows the first `skip` bytes, and counts them.
fn point(vectors: &mut [libc::iovec], pieces: impl Iterator<Item = *mut [u8]>, mut skip: usize) -> u32 {
    let rest = pieces.filter_map(|piece| {
        let skipped = skip.min(piece.len());
        skip -= skipped;
        let iov_base = piece.cast::<u8>().wrapping_add(skipped).cast();
        (skipped < piece.len()).then_some(libc::iovec { iov_base, iov_len: piece.len() - skipped })
    });
    vectors.iter_mut().zip(rest).map(|(vector, piece)| *vector = piece).count() as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_transfer_goes_on_from_the_middle_of_a_piece() {
        let bytes = [0; 30];
        let mut vectors = [libc::iovec { iov_base: ptr::null_mut(), iov_len: 0 }; 2];
        assert_eq!(point(&mut vectors, bytes.chunks(6).map(source), 8), 2);
        let found = vectors.map(|vector| (vector.iov_base.addr() - bytes.as_ptr().addr(), vector.iov_len));
        assert_eq!(found, [(8, 4), (12, 6)]);
    }

    #[test]
    fn a_kernel_with_io_uring_turned_off_is_named() {
        assert!(explain(&io::Error::from_raw_os_error(libc::EPERM)).contains("kernel.io_uring_disabled=0"));
    }
}
