//! All that is unsafe: the functions of `shunt_fio.h`, and the memory that fio, a host and a drive take turns at.
//!
//! Nothing unwinds into C: a panic in an `extern "C"` function prints its message and ends the process.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};
use std::sync::Arc;
use std::time::Duration;
use std::{io, ptr, slice};

use memmap2::{Advice, MmapMut, MmapRaw};
use shunt_dataplane::host::arguments::KeyFiles;
use shunt_dataplane::host::{Buffer, Host};
use shunt_nvme_pcie::{Mapping, PAGE_SIZE, Vfio};

use crate::device::Kind;
use crate::job::Job;
use crate::settings::Settings;
use crate::share::Shape;

/// fio's buffers. They are ours, so that they outlive every command.
pub struct Memory(MmapRaw);

impl Memory {
    pub fn new(len: usize) -> io::Result<Self> {
        let memory = MmapMut::map_anon(len.next_multiple_of(PAGE_SIZE))?;
        // After a fork, copy-on-write could leave a drive and this process with different pages.
        memory.advise(Advice::DontFork)?;
        // Only a wish.
        let _ = memory.advise(Advice::HugePage);
        Ok(Self(memory.into()))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Where `len` bytes at `address` start, if they are all inside.
    pub fn offset_of(&self, address: usize, len: u64) -> Option<usize> {
        let start = address.checked_sub(self.0.as_ptr().addr())?;
        (len <= self.len().checked_sub(start)? as u64).then_some(start)
    }
}

/// The bytes of one command, which fio leaves alone until that has finished.
pub struct Window {
    memory: Option<Arc<Memory>>,
    start: usize,
    len: usize,
}

impl Window {
    pub fn new(memory: Option<Arc<Memory>>, start: usize, len: usize) -> Self {
        assert!(start.saturating_add(len) <= memory.as_deref().map_or(0, Memory::len));
        Self { memory, start, len }
    }

    fn first(&self) -> *mut u8 {
        self.memory.as_ref().map_or(ptr::dangling_mut(), |it| it.0.as_mut_ptr().wrapping_add(self.start))
    }
}

impl Buffer for Window {
    fn bytes(&self) -> &[u8] {
        // SAFETY: the bytes are inside the memory, which this keeps. That no other window overlaps them is
        // not checked here: fio gives each of its commands a buffer of its own.
        unsafe { slice::from_raw_parts(self.first(), self.len) }
    }

    fn store(&mut self, offset: usize, piece: &[u8]) {
        // SAFETY: as above.
        let bytes = unsafe { slice::from_raw_parts_mut(self.first(), self.len) };
        bytes[offset..][..piece.len()].copy_from_slice(piece);
    }
}

/// Memory that a drive can reach. The mapping comes first, and so goes first.
pub struct Mapped {
    _mapping: Mapping,
    _memory: Arc<Memory>,
    pub iova: u64,
}

impl Mapped {
    pub fn new(vfio: &Vfio, iova: u64, memory: Arc<Memory>) -> Result<Self, shunt_nvme_pcie::Error> {
        // SAFETY: the memory is kept for as long as the mapping, and fio leaves a command's bytes alone.
        let mapping = unsafe { vfio.map(iova, memory.0.as_mut_ptr(), memory.len()) }?;
        Ok(Self { _mapping: mapping, _memory: memory, iova })
    }
}

pub struct MovableHost(pub Host<Window>);

// SAFETY: what keeps a host on its thread is the plain counts of its frames and their pool. All that hold those
// are inside the host, and no call hands one out, so they move as one. It has no thread-local state.
unsafe impl Send for MovableHost {}

/// Null, or a C string that lasts for the call.
#[repr(transparent)]
struct Text(*const c_char);

impl Text {
    fn get(&self) -> Option<String> {
        // SAFETY: only the shim makes these, from fio's options.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }.to_string_lossy().into_owned())
    }
}

#[repr(C)]
struct Options {
    target: Text,
    subnqn: Text,
    hostnqn: Text,
    hostid: Text,
    interface: Text,
    address: Text,
    gateway: Text,
    pci: Text,
    dhchap_key_file: Text,
    dhchap_ctrl_key_file: Text,
    tls_key_file: Text,
    tls_identity: Text,
    transport: Text,
    vlan: u32,
    nsid: u32,
    header_digest: u32,
    data_digest: u32,
    tls_key_compat: u32,
}

/// The shim's function that prints why a job has failed.
#[repr(C)]
struct Reporter {
    report: extern "C" fn(context: *mut u8, errno: c_int, text: *const u8, len: usize),
    context: *mut u8,
}

impl Reporter {
    fn tell(&self, errno: c_int, text: &str) {
        (self.report)(self.context, errno, text.as_ptr(), text.len());
    }

    fn check<T>(&self, errno: c_int, result: anyhow::Result<T>) -> Option<T> {
        result.inspect_err(|error| self.tell(errno, &format!("{error:#}"))).ok()
    }
}

#[unsafe(no_mangle)]
extern "C" fn shunt_fio_plan(options: &Options, shape: &Shape, reporter: Reporter) -> Option<Box<Job>> {
    let settings = Settings {
        target: options.target.get(),
        transport: options.transport.get(),
        subnqn: options.subnqn.get(),
        hostnqn: options.hostnqn.get(),
        hostid: options.hostid.get(),
        interface: options.interface.get(),
        address: options.address.get(),
        gateway: options.gateway.get(),
        pci: options.pci.get(),
        vlan: Some(options.vlan as u16).filter(|&vlan| vlan != 0),
        nsid: Some(options.nsid).filter(|&nsid| nsid != 0),
        header_digest: options.header_digest != 0,
        data_digest: options.data_digest != 0,
        key_files: KeyFiles {
            dhchap: options.dhchap_key_file.get().map(Into::into),
            dhchap_ctrl: options.dhchap_ctrl_key_file.get().map(Into::into),
            tls: options.tls_key_file.get().map(Into::into),
        },
        tls_identity: options.tls_identity.get(),
        tls_key_compat: options.tls_key_compat != 0,
    };
    let job = reporter.check(libc::EINVAL, Job::plan(&settings, *shape))?;
    settings.key_files.warnings().iter().for_each(|warning| reporter.tell(0, warning));
    Some(Box::new(job))
}

#[unsafe(no_mangle)]
extern "C" fn shunt_fio_size(job: &Job) -> u64 {
    job.bytes()
}

#[unsafe(no_mangle)]
extern "C" fn shunt_fio_start(job: &mut Job, reporter: Reporter) -> bool {
    reporter.check(libc::EIO, job.start()).is_some()
}

#[unsafe(no_mangle)]
extern "C" fn shunt_fio_allocate(job: &mut Job, len: usize, reporter: Reporter) -> *mut u8 {
    reporter.check(libc::ENOMEM, job.allocate(len)).map_or(ptr::null_mut(), |memory| memory.0.as_mut_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn shunt_fio_stage(job: &mut Job, tag: u32, kind: u32, offset: u64, len: u64, buffer: *mut u8) {
    let kinds = [Kind::Read, Kind::Write { fua: job.fua }, Kind::Trim, Kind::Flush];
    job.stage(tag, kinds[kind as usize], offset, len, buffer.addr());
}

#[unsafe(no_mangle)]
extern "C" fn shunt_fio_commit(job: &mut Job) {
    job.commit();
}

#[unsafe(no_mangle)]
extern "C" fn shunt_fio_reap(job: &mut Job, least: u32, nanoseconds: u64) -> u32 {
    job.reap(least as usize, Duration::from_nanos(nanoseconds)) as u32
}

#[unsafe(no_mangle)]
extern "C" fn shunt_fio_next(job: &mut Job, errno: &mut c_int, reporter: Reporter) -> u32 {
    let (tag, failure) = job.next_finished();
    *errno = failure.inspect(|failure| reporter.tell(0, &failure.cause)).map_or(0, |failure| failure.errno);
    tag
}

#[unsafe(no_mangle)]
extern "C" fn shunt_fio_end(job: Box<Job>, reporter: Reporter) {
    reporter.check(libc::EIO, job.end());
}
