//! What a NIC could do, found without touching it or needing a privilege.

use std::path::Path;

use super::driver::Driver;
use super::setup::link_frames;
use super::{Nic, ONE_FRAME_MTU, virtio};

pub struct Prospects {
    /// None where the kernel does not say, as before 6.3 or for a driver without XDP.
    pub zero_copy: Option<bool>,
    /// The largest MTU for zero-copy, if there is a limit. Without CAP_NET_RAW, the kernel is taken to have one.
    pub zero_copy_mtu: Option<usize>,
    /// Why zero-copy is not used although the driver has it.
    pub zero_copy_hazard: Option<String>,
    pub max_queues: usize,
    /// The fault, and its remedy.
    pub too_few_queues: Option<String>,
    /// Those that its rings hold.
    pub frames: usize,
}

impl Nic {
    pub fn prospects(&self, cores: usize) -> Prospects {
        let driver = Driver::query(self).ok();
        let served = cores.min(self.max_cores());
        Prospects {
            zero_copy: driver.as_ref().and_then(|it| it.zero_copy),
            zero_copy_mtu: driver.map_or(Some(ONE_FRAME_MTU), |it| it.zero_copy_mtu()),
            zero_copy_hazard: virtio::hazard(Path::new("/"), &self.name),
            max_queues: self.max_queues(),
            too_few_queues: self.check_cores(cores).err().map(|error| error.to_string()),
            frames: (0..served).map(|core| link_frames(core, served, [self].into_iter())).sum(),
        }
    }
}
