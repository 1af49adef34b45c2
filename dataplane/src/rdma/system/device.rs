//! A device, its ports and its alarms, and the memory that is registered with it.

use std::ffi::CStr;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::{io, mem};

use shunt_netstack::Region;

use super::abi::{self, Opaque, functions};
use super::{Id, done, made, without_blocking};

/// Good for as long as an id that is on it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::rdma) struct Device(pub(super) NonNull<abi::Context>);

pub(in crate::rdma) struct Port {
    pub is_active: bool,
    pub link_layer: &'static str,
    /// In bytes.
    pub mtu: u32,
    pub max_mtu: u32,
}

/// What a device says out of turn.
pub(in crate::rdma) enum Alarm {
    /// The queue pair with this token has failed.
    Pair(u64),
    /// It has failed, and each receive that it took has its completion.
    Flushed(u64),
    Fatal,
    Other,
}

impl Device {
    pub(super) fn context(&self) -> &abi::Context {
        // SAFETY: an id keeps it, and it does not change.
        unsafe { self.0.as_ref() }
    }

    pub fn name(self) -> String {
        // SAFETY: the context keeps its device, whose name ends with a NUL.
        unsafe { CStr::from_ptr((*self.context().device).name.as_ptr()) }.to_string_lossy().into()
    }

    pub(super) fn is_iwarp(self) -> bool {
        // SAFETY: as above.
        unsafe { (*self.context().device).transport == abi::TRANSPORT_IWARP }
    }

    pub fn attributes(self) -> io::Result<abi::DeviceAttributes> {
        // SAFETY: the structure is all numbers, and has the size that the call fills.
        unsafe {
            let mut attributes = mem::zeroed();
            done((functions().ibv_query_device)(self.0.as_ptr(), &raw mut attributes)).map(|()| attributes)
        }
    }

    pub fn port(self, number: u8) -> io::Result<Port> {
        // SAFETY: as above.
        let found: abi::PortAttributes = unsafe {
            let mut found = mem::zeroed();
            done((functions().ibv_query_port)(self.0.as_ptr(), number, &raw mut found)).map(|()| found)?
        };
        let link_layer = match found.link_layer {
            _ if self.is_iwarp() => "iWARP",
            abi::LINK_LAYER_ETHERNET => "RoCE",
            _ => "InfiniBand",
        };
        let [mtu, max_mtu] = [found.active_mtu, found.max_mtu].map(|code| 128 << code.min(8));
        Ok(Port { is_active: found.state == abi::PORT_ACTIVE, link_layer, mtu, max_mtu })
    }
}

/// A protection domain, and the one region that is registered in it.
pub(in crate::rdma) struct Domain {
    pub device: Device,
    pub attributes: abi::DeviceAttributes,
    pub(super) pd: NonNull<Opaque>,
    mr: Option<NonNull<abi::MemoryRegion>>,
    _region: Arc<Region>,
    /// Keeps the device open.
    _anchor: Arc<Id>,
}

// SAFETY: the library may be called from any thread, and at once.
unsafe impl Send for Domain {}
// SAFETY: as above.
unsafe impl Sync for Domain {}

impl Domain {
    /// On the device that `anchor` is on. The peers reach into the region only if it is a host's.
    pub fn new(anchor: Arc<Id>, region: &Arc<Region>, is_host: bool) -> Result<Arc<Self>, String> {
        let device = anchor.device().ok_or("no RDMA device has the address")?;
        let failed = |action: &str, error: io::Error| format!("cannot {action} {}: {error}", device.name());
        let attributes = device.attributes().map_err(|error| failed("query", error))?;
        // SAFETY: the anchor keeps the device.
        let pd = made(unsafe { (functions().ibv_alloc_pd)(device.0.as_ptr()) })
            .map_err(|error| failed("use", error))?;
        let mut domain =
            Self { device, attributes, pd, mr: None, _region: Arc::clone(region), _anchor: anchor };
        let remote = match is_host {
            true => abi::REMOTE_READ | abi::REMOTE_WRITE,
            // There the answer to a READ arrives as a write.
            false if device.is_iwarp() => abi::REMOTE_WRITE,
            false => 0,
        };
        // SAFETY: the domain keeps the region for as long as that is registered.
        let mr = unsafe {
            (functions().ibv_reg_mr)(pd.as_ptr(), region.as_ptr(), region.size(), abi::LOCAL_WRITE | remote)
        };
        let mr = made(mr).map_err(|error| {
            let action = format!("register {} MiB with", region.size() >> 20);
            let advice = match domain.attributes.max_mr_size {
                most if most < region.size() as u64 => format!("it takes at most {} MiB", most >> 20),
                _ => "raise the limit on locked memory, as with `ulimit -l unlimited`".into(),
            };
            format!("{}; {advice}", failed(&action, error))
        })?;
        domain.mr = Some(mr);
        Ok(Arc::new(domain))
    }

    /// For this machine's requests, and for the peers'.
    pub fn keys(&self) -> (u32, u32) {
        // SAFETY: it is registered until the domain is dropped.
        let mr = unsafe { self.mr.expect("it was registered").as_ref() };
        (mr.lkey, mr.rkey)
    }

    /// Turns readable when there is an alarm.
    pub fn alarms(&self) -> io::Result<BorrowedFd<'_>> {
        without_blocking(self.device.context().async_fd)
    }

    /// Call [`Self::alarms`] first, or it waits.
    pub fn next_alarm(&self) -> Option<Alarm> {
        // SAFETY: a queue pair is not destroyed while an event of its has not been acknowledged.
        unsafe {
            let mut event: abi::AsyncEvent = mem::zeroed();
            done((functions().ibv_get_async_event)(self.device.0.as_ptr(), &raw mut event)).ok()?;
            let alarm = match event.kind {
                kind if abi::PAIR_EVENTS.contains(&kind) => Alarm::Pair((*event.element).own_context),
                abi::LAST_RECEIVE_EVENT => Alarm::Flushed((*event.element).own_context),
                kind if abi::DEVICE_EVENTS.contains(&kind) => Alarm::Fatal,
                _ => Alarm::Other,
            };
            (functions().ibv_ack_async_event)(&raw mut event);
            Some(alarm)
        }
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: all that was made in it has kept it until now.
        unsafe {
            self.mr.map(|mr| (functions().ibv_dereg_mr)(mr.as_ptr()));
            (functions().ibv_dealloc_pd)(self.pd.as_ptr());
        }
    }
}
