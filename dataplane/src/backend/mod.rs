//! Backends keep a namespace's blocks. They see block ranges and frames, and know no transport.
//!
//! A [`Device`] is opened once, on the control thread, and gives each core a [`Backend`] of its own.
//! [`Opener`] opens what the configuration names, and [`probe`] checks it without changing anything.

mod complaints;
mod file;
mod null;
mod nvme;
mod open;
mod paths;
pub(crate) mod pmem;
mod ram;
#[cfg(feature = "sim")]
pub(crate) mod sim;
#[cfg(test)]
mod tests;
mod upkeep;
pub(crate) mod volumes;

use std::sync::Arc;

use shunt_fabric::target::WriteUnits;
use shunt_netstack::{Buf, Nanos};
use shunt_nvme_spec::Status;

pub(crate) use self::nvme::KnownDrive;
pub(crate) use self::open::{DEFAULT_BLOCK_SIZE, Opener, ProbeError, identify, probe, stored_size};
pub(crate) use self::upkeep::{Finding, Label, Size, Turn, Upkeep};

/// The drive is away or being reset. It is no path error, as every path ends at the same drive.
pub(crate) const TRY_LATER: Status = Status::NAMESPACE_NOT_READY;

/// How a command's data must lie in its frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shape {
    /// Each piece starts its frame, and all but the last fill it.
    Pages,
    /// Any pieces whose addresses and lengths are multiples of this.
    Aligned(usize),
}

/// The most pieces that a command's data comes in.
pub(crate) const MAX_PIECES: usize = 256;

/// Work that has been checked against the namespace's size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Request {
    Read {
        lba: u64,
        blocks: u32,
        fua: bool,
    },
    Write {
        lba: u64,
        blocks: u32,
        fua: bool,
    },
    WriteZeroes {
        lba: u64,
        blocks: u32,
        deallocate: bool,
        fua: bool,
    },
    /// One range. A hint: the blocks may keep their data.
    Deallocate {
        lba: u64,
        blocks: u32,
    },
    Flush,
    /// This and the next two go only to a backend whose [`Abilities`] have them.
    Compare {
        lba: u64,
        blocks: u32,
        fua: bool,
    },
    Verify {
        lba: u64,
        blocks: u32,
        fua: bool,
    },
    /// Its data is the one `CopyRange` that it reads from, which keeps every request small.
    Copy {
        lba: u64,
        blocks: u32,
        fua: bool,
    },
}

/// What a backend leaves to its device. The engine makes the rest from short requests of other kinds.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Abilities {
    pub compare: bool,
    pub verify: bool,
    pub copy: bool,
    /// Zeroing takes none of the core's time, however long it is.
    pub long_zeroes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Started {
    /// Finished already.
    Done(Status),
    /// The backend has taken the data, and `poll` will give it back.
    InFlight,
    /// No room now, and nothing was done. The core tries again in its next step.
    Busy,
}

#[derive(Debug)]
pub(crate) struct Finished {
    pub token: u64,
    pub status: Status,
    /// The very vector that `start` took, so that its allocation is used again.
    pub data: Vec<Buf>,
}

/// One core's way to a device.
pub(crate) trait Backend {
    fn shape(&self) -> Shape;

    fn abilities(&self) -> Abilities {
        Abilities::default()
    }

    /// Starts a request. `data` has the backend's shape and the request's length. For a read, each piece is
    /// its frame's only reference.
    fn start(&mut self, now: Nanos, token: u64, request: Request, data: &mut Vec<Buf>) -> Started;

    /// The same in one of a drive's volumes, for whose blocks it then is.
    fn start_in(
        &mut self,
        _: volumes::VolumeId,
        _: Nanos,
        _token: u64,
        _: Request,
        _: &mut Vec<Buf>,
    ) -> Started {
        unreachable!("only a drive that was opened for them has volumes")
    }

    /// One of its volumes has come, or has grown.
    fn follow_volumes(&mut self) {}

    /// Hands the device all that was started since the last call.
    fn submit(&mut self);

    /// Appends a bounded batch of finished requests.
    fn poll(&mut self, now: Nanos, finished: &mut Vec<Finished>);

    /// Takes in what its device's [`Upkeep::resize`] returned.
    fn resize(&mut self, _: &Size) {}

    /// Takes in what its device's [`Upkeep::tend`] found, and appends the requests that this ends.
    fn take_turn(&mut self, _: Turn, _: &mut Vec<Finished>) {}

    /// Payload bytes that this backend has copied with the CPU.
    fn copied_bytes(&self) -> u64;
}

/// Makes a core's backend, on that core's thread.
pub(crate) type BackendSeed = Box<dyn FnOnce() -> Box<dyn Backend> + Send>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct DeviceInfo {
    pub block_size: u32,
    pub blocks: u64,
    /// A finished write can be lost to a power cut until a flush.
    pub volatile_cache: bool,
    pub write_units: Option<WriteUnits>,
    /// Names the data, and stays the same across restarts: a drive's model and serial, a file's canonical
    /// path, a pool's UUID, or just `ram` or `null`.
    pub identity: String,
    /// For the log, such as `file /srv/db.img, O_DIRECT`.
    pub description: String,
    /// Of a drive, or of a volume's.
    pub label: Option<Label>,
    /// A volume brings its identity along.
    pub volume: Option<uuid::Uuid>,
}

/// An open drive, file or piece of memory.
pub(crate) struct Device {
    pub info: DeviceInfo,
    /// One for each core. A volume has none.
    pub backends: Vec<BackendSeed>,
    /// Of a drive that was opened for them.
    pub volumes: Option<volumes::Volumes>,
    /// It keeps the device's file or memory, so drop it with the rest.
    pub upkeep: Arc<dyn Upkeep>,
    /// Run after every core has stopped: makes all finished writes durable, and shuts the device down.
    pub close: Box<dyn FnOnce() -> Result<(), String> + Send>,
}
