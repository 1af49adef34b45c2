//! What can go wrong with a drive once it is open.

use std::io;

use shunt_nvme_spec::Status;

use crate::MILLISECOND;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "the drive does not answer (its registers read as all ones): check that it is seated and powered"
    )]
    Removed,
    #[error("the drive reports a fatal status: cycle its power, and replace it if that does not help")]
    Fatal,
    #[error("the drive has disabled itself, as after a loss of power")]
    Disabled,
    #[error("the drive did not {action} within {} ms", limit / MILLISECOND)]
    Timeout { action: &'static str, limit: u64 },
    #[error("the drive refused to {action}: {status}")]
    Refused { action: &'static str, status: Status },
    #[error("the drive cannot be used: {0}")]
    Unsupported(String),
    #[error("the drive has {granted} I/O queues, and each of {wanted} cores needs one: use fewer cores")]
    TooFewQueues { wanted: u16, granted: u32 },
    #[error(
        "the drive has no active namespace {0}: `nvme list-ns` shows them while the kernel has the drive"
    )]
    NoSuchNamespace(u32),
    #[error(
        "namespace {nsid} is formatted with {bytes} bytes of metadata a block, which is not supported: \
         `nvme format --lbaf=N` with a format that has none erases it and makes it usable"
    )]
    Metadata { nsid: u32, bytes: u16 },
    #[error(
        "namespace {nsid} has blocks of 2^{shift} bytes, which is not supported: \
         `nvme format --block-size=4096` erases it and makes it usable"
    )]
    BlockSize { nsid: u32, shift: u8 },
    #[error(
        "cannot lock {} KiB more for DMA under a limit of {} KiB: run as root, or lift the limit with \
         `ulimit -l unlimited` (LimitMEMLOCK=infinity in a systemd unit)", bytes >> 10, limit >> 10
    )]
    LockedMemory { bytes: usize, limit: u64 },
    #[error("cannot {action}: {cause}")]
    Os { action: &'static str, cause: io::Error },
}

impl Error {
    pub(crate) fn os(action: &'static str) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Os { action, cause }
    }
}
