//! The lanes that a change adds: that of the first kernel port, and that of the first RDMA port.

use std::sync::Arc;

use shunt_netstack::kernel::{self, KernelTransport};
use shunt_netstack::{Pool, Region};

use super::{Carrier, Draft, Roster};
use crate::backend::Opener;
use crate::lane::{LANE_FRAMES, LaneSeed};
use crate::rdma::{self, AcceptorSeed};
use crate::runtime::Monitor;
use crate::runtime::ports::iova_after;
use crate::stats::{PortMode, PortStats};

const KERNEL_FRAMES: usize = LANE_FRAMES + KernelTransport::RESERVE;

impl Roster {
    /// A lane without doors, as a seed for each core.
    pub(super) fn add_lane(
        &mut self,
        mode: PortMode,
        draft: &mut Draft,
        opener: &mut Opener,
        monitor: &Monitor,
    ) -> Result<Vec<LaneSeed>, String> {
        let frames = if mode == PortMode::Rdma { rdma::FRAMES } else { KERNEL_FRAMES };
        let region = self.late_region(mode, frames, opener)?;
        let stats = PortStats { mode, hugepages: region.on_hugepages(), ..PortStats::default() };
        draft.carriers.push(Carrier { nics: Vec::new(), stats });
        if mode == PortMode::Rdma {
            let (acceptor, seats) = AcceptorSeed::new(&region, self.cores)?;
            // It keeps to the CPUs of the thread that makes the change.
            draft.acceptor = Some(acceptor.start(monitor.0.clone(), Vec::new())?);
            let lane = |seat| -> LaneSeed { Box::new(move |berth| berth.rdma_lane(seat, Vec::new())) };
            return Ok(seats.into_iter().map(lane).collect());
        }
        let lane = |seed| -> LaneSeed {
            let region = Arc::clone(&region);
            // The share is taken late, so that a refused change leaves the region whole.
            Box::new(move |berth| {
                berth.lane(KernelTransport::new(seed, Pool::new(region.share(frames))), Vec::new())
            })
        };
        Ok(kernel::listen(&[], self.cores)
            .map_err(|error| error.to_string())?
            .into_iter()
            .map(lane)
            .collect())
    }

    /// The drives keep it mapped, so one that a refused change has left is used by the next.
    fn late_region(
        &mut self,
        mode: PortMode,
        frames: usize,
        opener: &mut Opener,
    ) -> Result<Arc<Region>, String> {
        if let Some((_, region)) = self.late_regions.iter().find(|(own, _)| *own == mode) {
            return Ok(Arc::clone(region));
        }
        let region = Region::anonymous(self.cores * frames, iova_after(&self.regions))
            .map_err(|error| format!("cannot set memory aside for frames: {error}"))?;
        opener.map_region(&region)?;
        self.regions.push(Arc::clone(&region));
        self.late_regions.push((mode, Arc::clone(&region)));
        Ok(region)
    }
}
