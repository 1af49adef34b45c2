//! Identify.

use shunt_nvme_spec::identify::{self, Controller, IndependentNamespace, NvmController, cns, descriptor};
use shunt_nvme_spec::{Command, Completion, Status, reservation};
use zerocopy::FromZeros;

use super::admin::{Admin, Reply};
use super::events::{DISCOVERY_NOTICES, IO_NOTICES};
use super::features::KEEP_ALIVE_STEP_MS;
use super::properties::VERSION;
use super::{Namespace, Subsystem, padded};
use crate::Nqn;
use crate::capsule::require;
use crate::io::ALL_NAMESPACES;
use crate::limits::{
    ANA_TRANSITION_SECONDS, ERROR_LOG_ENTRIES, MAX_ANA_GROUP, MAX_COMPARE_AND_WRITE, MAX_COPY,
    MAX_COPY_RANGES, MAX_DEALLOCATE_BLOCKS, MAX_DEALLOCATE_RANGES, MAX_EVENT_REQUESTS, MAX_NSID,
    MAX_QUEUE_SIZE, MAX_TRANSFER, MAX_VERIFY, MAX_WRITE_ZEROES,
};

const MODEL: &str = "shunt";
pub const FIRMWARE: &str = env!("CARGO_PKG_VERSION");
/// The unit of MDTS, VSL and WZSL.
const PAGE: u32 = 4096;
/// The unit of IOCCSZ and IORCSZ.
const CAPSULE_UNIT: u32 = 16;

impl Admin<'_> {
    pub fn identify(&self) -> Result<Reply, Status> {
        let command = self.request.command;
        let (structure, nsid) = (command.cdw10.get() as u8, command.nsid.get());
        if structure == cns::CONTROLLER {
            return Ok(Reply::of(&self.identify_controller()));
        }
        let subsystem = self.subsystem.ok_or(Status::INVALID_FIELD.dnr())?;
        let is_nvm = (command.cdw11.get() >> 24) as u8 == identify::CSI_NVM;
        let host = &self.controller.host.nqn;
        // A namespace that could exist but does not is all zeros.
        let describe = |describe: &dyn Fn(&Namespace) -> Reply| {
            Ok(self.namespace(nsid)?.map_or_else(|| page(Vec::new()), describe))
        };
        match structure {
            cns::NAMESPACE => {
                describe(&|it| namespace(it, subsystem.reachable(nsid, self.controller).is_ok()))
            }
            cns::INDEPENDENT_NAMESPACE => describe(&independent_namespace),
            // All of it is about protection information.
            cns::COMMAND_SET_NAMESPACE if is_nvm => describe(&|_| page(Vec::new())),
            cns::NAMESPACE_DESCRIPTORS => self.active_namespace(nsid).map(descriptors),
            cns::ACTIVE_NAMESPACES => active_namespaces(subsystem, host, nsid),
            cns::COMMAND_SET_ACTIVE_NAMESPACES if is_nvm => active_namespaces(subsystem, host, nsid),
            cns::COMMAND_SET_CONTROLLER if is_nvm => Ok(nvm_controller()),
            _ => Err(Status::INVALID_FIELD.dnr()),
        }
    }

    fn identify_controller(&self) -> Controller {
        let mut id = Controller::new_zeroed();
        id.sn = padded(self.subsystem.map_or("discovery", |subsystem| &subsystem.serial));
        id.mn = padded(MODEL);
        id.fr = padded(FIRMWARE);
        id.subnqn = self.controller.subsystem_nqn.to_wire();
        id.cntlid.set(self.controller.id);
        id.cntrltype = Controller::TYPE_DISCOVERY;
        id.ver.set(VERSION.0);
        id.ctratt.set(Controller::CTRATT_128_BIT_HOST_ID | Controller::CTRATT_TBKAS);
        id.oaes.set(DISCOVERY_NOTICES);
        id.mdts = (MAX_TRANSFER / PAGE).ilog2() as u8;
        id.maxcmd.set(MAX_QUEUE_SIZE);
        id.aerl = MAX_EVENT_REQUESTS as u8 - 1;
        id.lpa = Controller::LPA_EXTENDED_DATA;
        id.kas.set((KEEP_ALIVE_STEP_MS / 100) as u16);
        let transport = self.controller.origin.transport;
        id.sgls.set(Controller::SGLS_BYTE_ALIGNED | transport.descriptors);
        id.msdbd = 1;
        if self.subsystem.is_some() {
            add_io_capabilities(&mut id, transport.max_in_capsule);
        }
        id
    }
}

fn add_io_capabilities(id: &mut Controller, in_capsule: u32) {
    const ONE_READ_ONLY_SLOT: u8 = 0b11;
    id.cntrltype = Controller::TYPE_IO;
    id.cmic = Controller::CMIC_MULTI_PORT | Controller::CMIC_MULTI_CONTROLLER | Controller::CMIC_ANA;
    id.oaes.set(IO_NOTICES);
    id.anatt = ANA_TRANSITION_SECONDS;
    id.anacap = Controller::ANACAP_ALL_STATES;
    id.anagrpmax.set(MAX_ANA_GROUP);
    id.nanagrpid.set(MAX_ANA_GROUP);
    id.mnan.set(MAX_NSID);
    // Aborts complete at once, so any number would do.
    id.acl = 3;
    id.frmw = ONE_READ_ONLY_SLOT;
    id.lpa |= Controller::LPA_COMMAND_EFFECTS | Controller::LPA_HEALTH_PER_NAMESPACE;
    id.elpe = (ERROR_LOG_ENTRIES - 1) as u8;
    id.sqes = 0x66;
    id.cqes = 0x44;
    id.nn.set(MAX_NSID);
    id.oncs.set(
        Controller::ONCS_DATASET_MANAGEMENT
            | Controller::ONCS_WRITE_ZEROES
            | Controller::ONCS_SAVE_AND_SELECT
            | Controller::ONCS_COMPARE
            | Controller::ONCS_RESERVATIONS
            | Controller::ONCS_VERIFY
            | Controller::ONCS_COPY,
    );
    id.fuses.set(Controller::FUSES_COMPARE_AND_WRITE);
    id.ocfs.set(Controller::OCFS_FORMAT_0);
    // Set whatever the namespaces are: without it a host never flushes one that comes later.
    id.vwc = Controller::VWC_PRESENT | Controller::VWC_FLUSH_ALL;
    id.ioccsz.set((size_of::<Command>() as u32 + in_capsule) / CAPSULE_UNIT);
    id.iorcsz.set(size_of::<Completion>() as u32 / CAPSULE_UNIT);
}

fn nvm_controller() -> Reply {
    let mut id = NvmController::new_zeroed();
    id.vsl = (MAX_VERIFY / PAGE).ilog2() as u8;
    id.wzsl = (MAX_WRITE_ZEROES / PAGE).ilog2() as u8;
    id.dmrl = MAX_DEALLOCATE_RANGES.try_into().unwrap_or(u8::MAX);
    id.dmrsl.set(MAX_DEALLOCATE_BLOCKS);
    id.dmsl.set(u64::from(id.dmrl) * u64::from(MAX_DEALLOCATE_BLOCKS));
    Reply::of(&id)
}

fn attributes(namespace: &Namespace) -> u8 {
    if namespace.read_only { identify::Namespace::NSATTR_WRITE_PROTECTED } else { 0 }
}

fn namespace(namespace: &Namespace, is_reachable: bool) -> Reply {
    let blocks_in = |bytes: u32| bytes / namespace.block_size;
    let mut id = identify::Namespace::new_zeroed();
    id.nsze.set(namespace.blocks);
    id.ncap.set(namespace.blocks);
    if is_reachable {
        id.nuse.set(namespace.blocks);
        id.nvmcap.set(u128::from(namespace.blocks) * u128::from(namespace.block_size));
    }
    // NACWU needs it, even where a plain write is atomic for only one block.
    id.nsfeat = identify::Namespace::NSFEAT_ATOMICS;
    if let Some(units) = namespace.write_units {
        let [atomic, preferred] = [units.atomic, units.preferred].map(|bytes| (blocks_in(bytes) - 1) as u16);
        id.nsfeat |= identify::Namespace::NSFEAT_OPTIMAL_IO;
        [id.nawun, id.nawupf] = [atomic.into(); 2];
        [id.npwg, id.npwa, id.npdg, id.npda, id.nows] = [preferred.into(); 5];
    }
    id.nacwu.set((blocks_in(MAX_COMPARE_AND_WRITE) - 1) as u16);
    id.mssrl.set(blocks_in(MAX_COPY).try_into().unwrap_or(u16::MAX));
    id.mcl.set(blocks_in(MAX_COPY));
    id.msrc = (MAX_COPY_RANGES - 1) as u8;
    id.rescap = reservation::ALL_CAPABILITIES;
    id.anagrpid.set(namespace.ana_group);
    id.nsattr = attributes(namespace);
    id.nmic = identify::Namespace::NMIC_SHARED;
    id.nguid = namespace.nguid;
    id.lbaf[0].lbads = namespace.geometry().block_shift;
    Reply::of(&id)
}

fn independent_namespace(namespace: &Namespace) -> Reply {
    let mut id = IndependentNamespace::new_zeroed();
    id.nsfeat = if namespace.volatile_cache { 0 } else { IndependentNamespace::NSFEAT_NO_VOLATILE_CACHE };
    id.nmic = identify::Namespace::NMIC_SHARED;
    id.rescap = reservation::ALL_CAPABILITIES;
    id.anagrpid.set(namespace.ana_group);
    id.nsattr = attributes(namespace);
    id.nstat = IndependentNamespace::NSTAT_READY;
    Reply::of(&id)
}

fn descriptors(namespace: &Namespace) -> Reply {
    let entries: [(u8, &[u8]); 3] = [
        (descriptor::NGUID, &namespace.nguid),
        (descriptor::UUID, &namespace.uuid),
        (descriptor::CSI, &[identify::CSI_NVM]),
    ];
    page(
        entries
            .iter()
            .flat_map(|&(kind, value)| [&[kind, value.len() as u8, 0, 0], value].concat())
            .collect(),
    )
}

fn active_namespaces(subsystem: &Subsystem, host: &Nqn, after: u32) -> Result<Reply, Status> {
    require(after < ALL_NAMESPACES - 1, Status::INVALID_NAMESPACE)?;
    let nsids = subsystem.visible_to(host).map(|namespace| namespace.nsid).filter(|&nsid| nsid > after);
    Ok(page(nsids.flat_map(u32::to_le_bytes).collect()))
}

fn page(mut data: Vec<u8>) -> Reply {
    data.resize(identify::SIZE, 0);
    Reply::Data(data)
}
