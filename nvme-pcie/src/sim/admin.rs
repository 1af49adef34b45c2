//! The simulated drive's admin commands.

use shunt_nvme_spec::identify::{self, cns};
use shunt_nvme_spec::opcode::admin;
use shunt_nvme_spec::registers::{Cc, Vs};
use shunt_nvme_spec::{Command, Completion, Status, features, log};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::controller::State;
use super::queues::{CompletionQueue, SubmissionQueue};
use super::{Failure, NSID, SimConfig, pointer, require};
use crate::{Addressing, PAGE_SIZE};

impl State {
    pub fn execute_admin(&mut self, command: &Command) -> Result<u32, Failure> {
        require(command.flags == 0, Status::INVALID_FIELD, "an admin command is fused or has an SGL")?;
        match command.opcode {
            admin::ABORT => return Ok(self.abort(command)),
            admin::IDENTIFY => self.identify(command)?,
            admin::GET_LOG_PAGE => self.health_log(command)?,
            admin::SET_FEATURES if command.cdw10 == u32::from(features::NUMBER_OF_QUEUES) => {
                return self.grant_queues(command.cdw11.get());
            }
            admin::CREATE_CQ => self.create_completion_queue(command)?,
            admin::CREATE_SQ => self.create_submission_queue(command)?,
            admin::DELETE_SQ => {
                let id = self.queue_id(command)?;
                self.troubles.hanging.retain(|&(queue, ..)| usize::from(queue) != id);
                require(
                    self.submission_queues[id].take().is_some(),
                    Status::INVALID_QUEUE_ID,
                    "no such queue",
                )?;
            }
            admin::DELETE_CQ => {
                let id = self.queue_id(command)?;
                let used =
                    self.submission_queues.iter().flatten().any(|sq| usize::from(sq.completion_queue) == id);
                require(!used, Status::COMMAND_SEQUENCE_ERROR, "a completion queue is deleted while in use")?;
                require(
                    self.completion_queues[id].take().is_some(),
                    Status::INVALID_QUEUE_ID,
                    "no such queue",
                )?;
            }
            _ => {
                return Err(Failure::breach(
                    Status::INVALID_OPCODE,
                    "an admin command that is not supported",
                ));
            }
        }
        Ok(0)
    }

    fn identify(&self, command: &Command) -> Result<(), Failure> {
        let (config, nsid) = (&self.config, command.nsid.get());
        let mut page = [0; identify::SIZE];
        match (command.cdw10.get() as u8, nsid) {
            (cns::CONTROLLER, 0) => describe_controller(config, view(&mut page)),
            (cns::NAMESPACE, NSID) => describe_namespace(config, view(&mut page)),
            (cns::ACTIVE_NAMESPACES, 0) if config.version >= Vs::new(1, 1, 0) => {
                page[..4].copy_from_slice(&NSID.to_le_bytes());
            }
            (cns::COMMAND_SET_CONTROLLER, 0) if config.version >= Vs::new(2, 0, 0) => {
                let id: &mut identify::NvmController = view(&mut page);
                id.vsl = config.vsl;
                (id.wzsl, id.dmrl, id.dmrsl, id.dmsl) =
                    (config.wzsl, config.dmrl, config.dmrsl.into(), config.dmsl.into());
            }
            (cns::COMMAND_SET_CONTROLLER, 0) if config.version >= Vs::new(1, 2, 0) => {
                return Err(Failure { status: Status::INVALID_FIELD, rule: None });
            }
            _ => return Err(Failure::breach(Status::INVALID_FIELD, "an Identify that is not supported")),
        }
        pointer::walk(&self.iommu, Addressing::Prp, command, page.len(), |iova, offset, len| {
            self.iommu.write(iova, &page[offset..][..len])
        })
    }

    fn health_log(&self, command: &Command) -> Result<(), Failure> {
        let whole_log = command.cdw10 == 127 << 16 | u32::from(log::HEALTH) && command.nsid == u32::MAX;
        require(whole_log, Status::INVALID_LOG_PAGE, "a log page that is not supported")?;
        let health = log::Health {
            temperature: self.config.temperature.into(),
            available_spare: 100,
            available_spare_threshold: 10,
            percentage_used: self.config.percentage_used,
            ..log::Health::new_zeroed()
        };
        let page = health.as_bytes();
        pointer::walk(&self.iommu, Addressing::Prp, command, page.len(), |iova, offset, len| {
            self.iommu.write(iova, &page[offset..][..len])
        })
    }

    fn grant_queues(&mut self, wanted: u32) -> Result<u32, Failure> {
        require(
            !self.has_io_queues(),
            Status::COMMAND_SEQUENCE_ERROR,
            "Number of Queues after a queue exists",
        )?;
        require(wanted & 0xffff != 0xffff && wanted >> 16 != 0xffff, Status::INVALID_FIELD, "65536 queues")?;
        self.granted_pairs = self.config.queue_pairs.min((wanted as u16).min((wanted >> 16) as u16) + 1);
        let granted = u32::from(self.granted_pairs - 1);
        Ok(granted << 16 | granted)
    }

    fn queue_id(&self, command: &Command) -> Result<usize, Failure> {
        let id = command.cdw10.get() as u16;
        require(
            (1..=self.granted_pairs).contains(&id),
            Status::INVALID_QUEUE_ID,
            "a queue id that was not granted",
        )?;
        Ok(id.into())
    }

    /// The address and the length of a new queue.
    fn queue_memory(&self, command: &Command, entry_size: usize) -> Result<(u64, u32), Failure> {
        let (iova, size) = (command.data.address.get(), command.cdw10.get() >> 16);
        let entry_sizes = (self.cc.iosqes(), self.cc.iocqes());
        require(
            entry_sizes == (Cc::IOSQES, Cc::IOCQES),
            Status::INVALID_QUEUE_SIZE,
            "CC has wrong entry sizes",
        )?;
        require(
            (1..=self.config.mqes.into()).contains(&size),
            Status::INVALID_QUEUE_SIZE,
            "a queue exceeds MQES",
        )?;
        require(command.cdw11.get() & 1 != 0, Status::INVALID_FIELD, "a queue is not contiguous")?;
        require(
            iova.is_multiple_of(PAGE_SIZE as u64),
            Status::PRP_OFFSET_INVALID,
            "a queue is not page aligned",
        )?;
        self.iommu.check(iova, (size as usize + 1) * entry_size).map(|()| (iova, size + 1))
    }

    fn create_completion_queue(&mut self, command: &Command) -> Result<(), Failure> {
        let (id, (iova, entries)) =
            (self.queue_id(command)?, self.queue_memory(command, size_of::<Completion>())?);
        require(self.completion_queues[id].is_none(), Status::INVALID_QUEUE_ID, "a queue is created twice")?;
        require(command.cdw11.get() >> 1 == 0, Status::INVALID_FIELD, "a queue asks for interrupts")?;
        self.completion_queues[id] = Some(CompletionQueue::new(iova, entries));
        Ok(())
    }

    fn create_submission_queue(&mut self, command: &Command) -> Result<(), Failure> {
        let (id, (iova, entries)) =
            (self.queue_id(command)?, self.queue_memory(command, size_of::<Command>())?);
        let pair = (command.cdw11.get() >> 16) as u16;
        let paired = pair != 0 && self.completion_queues.get(usize::from(pair)).is_some_and(Option::is_some);
        require(paired, Status::COMPLETION_QUEUE_INVALID, "a submission queue has no completion queue")?;
        require(self.submission_queues[id].is_none(), Status::INVALID_QUEUE_ID, "a queue is created twice")?;
        self.submission_queues[id] = Some(SubmissionQueue::new(iova, entries, pair));
        Ok(())
    }
}

fn view<T: FromBytes + IntoBytes + zerocopy::KnownLayout>(page: &mut [u8]) -> &mut T {
    T::mut_from_bytes(page).expect("every Identify structure is one page")
}

fn pad(field: &mut [u8], text: &str) {
    field.iter_mut().zip(text.bytes().chain(std::iter::repeat(b' '))).for_each(|(to, from)| *to = from);
}

fn describe_controller(config: &SimConfig, id: &mut identify::Controller) {
    use identify::Controller as Id;
    pad(&mut id.sn, &config.serial);
    pad(&mut id.mn, "shunt in-memory drive");
    pad(&mut id.fr, "1");
    (id.mdts, id.sqes, id.cqes) = (config.mdts, 0x66, 0x44);
    id.ver.set(config.version.0);
    id.nn.set(NSID);
    id.vwc = if config.volatile_cache { Id::VWC_PRESENT } else { 0 };
    let optional = [
        (config.write_zeroes, Id::ONCS_WRITE_ZEROES),
        (config.deallocate, Id::ONCS_DATASET_MANAGEMENT),
        (config.compare, Id::ONCS_COMPARE),
        (config.verify, Id::ONCS_VERIFY),
        (config.copy, Id::ONCS_COPY),
    ];
    id.oncs.set(optional.iter().filter(|(has, _)| *has).map(|(_, bit)| bit).sum());
    id.ocfs.set(if config.copy { Id::OCFS_FORMAT_0 } else { 0 });
    id.sgls.set(match config.addressing {
        Addressing::Prp => 0,
        Addressing::DwordSgl => Id::SGLS_DWORD_ALIGNED,
        Addressing::ByteSgl => Id::SGLS_BYTE_ALIGNED,
    });
}

fn describe_namespace(config: &SimConfig, id: &mut identify::Namespace) {
    use identify::Namespace as Id;
    (id.nsze, id.ncap, id.nuse) = (config.blocks.into(), config.blocks.into(), config.blocks.into());
    id.nguid = config.nguid;
    if config.deallocate {
        id.dlfeat = Id::DLFEAT_READS_ZEROES | Id::DLFEAT_WRITE_ZEROES_DEALLOCATES;
    }
    if config.copy {
        (id.mssrl, id.mcl, id.msrc) = (config.mssrl.into(), config.mcl.into(), config.msrc);
    }
    // The format in use is not the first, to catch a driver that ignores FLBAS.
    (id.nlbaf, id.flbas) = (1, 1);
    id.lbaf[0] = identify::LbaFormat { ms: 8.into(), lbads: 9, rp: 0 };
    id.lbaf[1] = identify::LbaFormat {
        ms: config.metadata_bytes.into(),
        lbads: config.block_size.ilog2() as u8,
        rp: 0,
    };
}
