//! Get Log Page. Each page is built whole, and the host gets the part that it asks for.

use std::collections::VecDeque;

use shunt_nvme_spec::log::{self, CommandEffects, ErrorEntry, FirmwareSlots};
use shunt_nvme_spec::opcode::{self, nvm};
use shunt_nvme_spec::{Command, Status, ana};
use zerocopy::little_endian::U32;
use zerocopy::{FromZeros, IntoBytes};

use super::admin::{self, Admin, Reply};
use super::events::Event;
use super::identify::FIRMWARE;
use super::padded;
use crate::capsule::require;
use crate::limits::{ERROR_LOG_ENTRIES, MAX_NSID, MAX_TRANSFER};

const IO_PAGES: &[u8] = &[
    log::SUPPORTED_PAGES,
    log::ERROR,
    log::HEALTH,
    log::FIRMWARE_SLOT,
    log::CHANGED_NAMESPACES,
    log::COMMAND_EFFECTS,
    log::ANA,
    log::FEATURE_EFFECTS,
    log::RESERVATION_NOTIFICATION,
];
const DISCOVERY_PAGES: &[u8] = &[log::SUPPORTED_PAGES, log::FEATURE_EFFECTS, log::DISCOVERY];

/// The changed namespace list holds every id, so it cannot overflow.
const CHANGED_LIST_LEN: usize = 4096;
const _: () = assert!(MAX_NSID as usize * size_of::<u32>() <= CHANGED_LIST_LEN);

#[derive(Default)]
pub struct ErrorLog {
    /// Newest first.
    entries: VecDeque<ErrorEntry>,
    count: u64,
}

impl ErrorLog {
    pub fn record(&mut self, qid: u16, command: &Command, status: Status) {
        const NO_LOCATION: u16 = 0xffff;
        const WITH_LBA: [u8; 6] =
            [nvm::READ, nvm::WRITE, nvm::COMPARE, nvm::WRITE_ZEROES, nvm::VERIFY, nvm::COPY];
        let has_lba = qid != 0 && WITH_LBA.contains(&command.opcode);
        self.count += 1;
        self.entries.truncate(ERROR_LOG_ENTRIES - 1);
        self.entries.push_front(ErrorEntry {
            count: self.count.into(),
            sq_id: qid.into(),
            command_id: command.id,
            status: status.to_wire().into(),
            location: NO_LOCATION.into(),
            lba: if has_lba { command.slba() } else { 0 }.into(),
            nsid: if command.opcode == opcode::FABRICS { U32::ZERO } else { command.nsid },
            ..ErrorEntry::default()
        });
    }

    /// The count goes on.
    pub fn clear(&mut self) {
        self.entries.clear();
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    fn page(&self) -> Vec<u8> {
        let bytes = self.entries.iter().flat_map(ErrorEntry::as_bytes).copied();
        zero_filled(bytes, ERROR_LOG_ENTRIES * size_of::<ErrorEntry>())
    }
}

impl Admin<'_> {
    pub fn get_log_page(&mut self) -> Result<Reply, Status> {
        let command = self.request.command;
        let id = command.cdw10.get() as u8;
        let dwords = u64::from(command.cdw11.get() << 16 | command.cdw10.get() >> 16) + 1;
        let offset = u64::from(command.cdw13.get()) << 32 | u64::from(command.cdw12.get());
        let page = self.page(id)?;
        let is_in_bytes = command.cdw14.get() & log::INDEX_OFFSET == 0;
        require(is_in_bytes && offset % 4 == 0 && offset <= page.len() as u64, Status::INVALID_FIELD)?;
        require(dwords * 4 <= MAX_TRANSFER.into(), Status::INVALID_FIELD)?;
        require(dwords * 4 == u64::from(self.request.reply_len), Status::DATA_SGL_LENGTH_INVALID)?;
        if command.cdw10.get() & log::RETAIN_EVENT == 0 {
            self.controller.events.clear(id);
        }
        if id == log::RESERVATION_NOTIFICATION && self.controller.notifications.remove_oldest() {
            self.controller.events.raise(Event::Reservation);
        }
        Ok(Reply::Data(zero_filled(page[offset as usize..].iter().copied(), dwords as usize * 4)))
    }

    fn page(&self, id: u8) -> Result<Vec<u8>, Status> {
        let (command, controller) = (self.request.command, &*self.controller);
        let pages = if self.subsystem.is_some() { IO_PAGES } else { DISCOVERY_PAGES };
        Ok(match id {
            _ if !pages.contains(&id) => return Err(Status::INVALID_LOG_PAGE.dnr()),
            log::SUPPORTED_PAGES => supported(pages).as_bytes().to_vec(),
            log::ERROR => controller.errors.page(),
            log::HEALTH => self.health()?.as_bytes().to_vec(),
            log::ANA => controller.ana.page(command.cdw10.get() & ana::GROUPS_ONLY != 0),
            log::RESERVATION_NOTIFICATION => controller.notifications.oldest().as_bytes().to_vec(),
            log::FIRMWARE_SLOT => firmware_slots().as_bytes().to_vec(),
            log::CHANGED_NAMESPACES => zero_filled(
                controller.events.changed_namespaces.iter().flat_map(|nsid| nsid.to_le_bytes()),
                CHANGED_LIST_LEN,
            ),
            log::COMMAND_EFFECTS => command_effects().as_bytes().to_vec(),
            log::FEATURE_EFFECTS => self.feature_effects().as_bytes().to_vec(),
            log::DISCOVERY => self.directory.page(self.config, &controller.host.nqn, controller.origin),
            _ => unreachable!("each page in the lists is built"),
        })
    }
}

fn firmware_slots() -> FirmwareSlots {
    let mut slots = FirmwareSlots::new_zeroed();
    slots.active = 1;
    slots.revisions[0] = padded(FIRMWARE);
    slots
}

fn command_effects() -> CommandEffects {
    let mut effects = CommandEffects::new_zeroed();
    effects.admin = supported(&admin::OPCODES);
    effects.io = supported(&[[nvm::FLUSH, nvm::READ, nvm::COMPARE, nvm::VERIFY], nvm::RESERVATIONS].concat());
    for opcode in [nvm::WRITE, nvm::WRITE_ZEROES, nvm::DATASET_MANAGEMENT, nvm::COPY] {
        effects.io[usize::from(opcode)].set(log::SUPPORTED | log::CHANGES_BLOCKS);
    }
    effects
}

/// A table by identifier, in which `ids` are marked as supported.
fn supported(ids: &[u8]) -> [U32; 256] {
    std::array::from_fn(|id| if ids.contains(&(id as u8)) { log::SUPPORTED } else { 0 }.into())
}

fn zero_filled(bytes: impl Iterator<Item = u8>, len: usize) -> Vec<u8> {
    bytes.chain(std::iter::repeat(0)).take(len).collect()
}
