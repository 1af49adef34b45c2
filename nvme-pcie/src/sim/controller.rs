//! The simulated drive's state, and its registers.

use shunt_nvme_spec::Status;
use shunt_nvme_spec::registers::{Cap, Cc, Csts, offset};

use super::audit::{Audit, Errors};
use super::faults::Troubles;
use super::iommu::Iommu;
use super::media::Media;
use super::queues::{CompletionQueue, SubmissionQueue};
use super::{Counters, Fault, Pace, SimConfig};
use crate::PAGE_SIZE;

/// A driver that loops on one mistake must not eat the memory.
const MAX_VIOLATIONS: usize = 64;

pub(super) struct State {
    pub config: SimConfig,
    pub iommu: Iommu,
    pub media: Media,
    pub audit: Option<Audit>,
    pub errors: Option<Errors>,
    pub bus_master: bool,
    pub cc: Cc,
    /// By queue id. The admin queues are 0.
    pub submission_queues: Vec<Option<SubmissionQueue>>,
    pub completion_queues: Vec<Option<CompletionQueue>>,
    /// Granted by Number of Queues.
    pub granted_pairs: u16,
    pub fault: Option<Fault>,
    /// By the command's number in `counters`.
    pub planned_failures: Vec<(u64, Status)>,
    pub troubles: Troubles,
    pub counters: Counters,
    pub violations: Vec<&'static str>,
    pub rng: fastrand::Rng,
    csts: Csts,
    /// Reads of CSTS before it follows CC.
    transition: u32,
    /// AQA, and the halves of ASQ and ACQ.
    admin_attributes: [u32; 5],
}

impl State {
    pub fn new(config: SimConfig) -> Self {
        let queue_ids = || 0..=config.queue_pairs;
        Self {
            iommu: Iommu::default(),
            media: Media::new(&config),
            audit: None,
            errors: None,
            bus_master: false,
            cc: Cc(0),
            submission_queues: queue_ids().map(|_| None).collect(),
            completion_queues: queue_ids().map(|_| None).collect(),
            granted_pairs: 0,
            fault: None,
            planned_failures: Vec::new(),
            troubles: Troubles::default(),
            counters: Counters::default(),
            violations: Vec::new(),
            rng: fastrand::Rng::with_seed(if let Pace::Shuffled { seed } = config.pace { seed } else { 0 }),
            csts: Csts(0),
            transition: 0,
            admin_attributes: [0; 5],
            config,
        }
    }

    /// Records a violation unless the rule holds.
    pub fn expect(&mut self, holds: bool, rule: &'static str) -> bool {
        if !holds && self.violations.len() < MAX_VIOLATIONS {
            self.violations.push(rule);
        }
        holds
    }

    pub fn is_running(&self) -> bool {
        self.cc.enabled() && self.csts.ready() && !matches!(self.fault, Some(Fault::Removed | Fault::Fatal))
    }

    fn cap(&self) -> Cap {
        let SimConfig { mqes, dstrd, mpsmin, .. } = self.config;
        let cap = Cap(0).with_mqes(mqes).with_dstrd(dstrd).with_mpsmin(mpsmin).with_mpsmax(mpsmin);
        cap.with_timeout(3).with_contiguous_queues(true).with_nvm_command_set(true)
    }

    pub fn read_register(&mut self, register: u32) -> u32 {
        const CAP_HIGH: u32 = offset::CAP + 4;
        match register {
            _ if self.fault == Some(Fault::Removed) => u32::MAX,
            offset::CAP => self.cap().0 as u32,
            CAP_HIGH => (self.cap().0 >> 32) as u32,
            offset::VS => self.config.version.0,
            offset::CC => self.cc.0,
            offset::CSTS => {
                self.follow_configuration();
                self.csts.with_fatal(self.fault == Some(Fault::Fatal)).0
            }
            _ => {
                self.expect(false, "a read of a doorbell or a reserved register");
                0
            }
        }
    }

    pub fn write_register(&mut self, register: u32, value: u32) {
        const ACQ_HIGH: u32 = offset::ACQ + 4;
        match register {
            _ if self.fault == Some(Fault::Removed) => {}
            offset::DOORBELLS.. => {
                let (distance, stride) = (register - offset::DOORBELLS, 4 << self.config.dstrd);
                if self.expect(distance.is_multiple_of(stride), "a write between doorbells") {
                    self.ring_doorbell(distance / stride, value);
                }
            }
            offset::CC => self.configure(Cc(value)),
            offset::INTMS => {}
            offset::AQA..=ACQ_HIGH => {
                self.expect(!self.cc.enabled(), "the admin queue is changed while enabled");
                self.admin_attributes[(register - offset::AQA) as usize / 4] = value;
            }
            _ => drop(self.expect(false, "a write to a read-only or reserved register")),
        }
    }

    fn configure(&mut self, cc: Cc) {
        let was = std::mem::replace(&mut self.cc, cc);
        self.transition = self.config.transition_reads;
        match (was.enabled(), cc.enabled()) {
            (false, true) => self.enable(),
            (true, false) => {
                let settled = self.csts.ready() || self.fault.is_some();
                self.expect(settled, "CC.EN is cleared before CSTS.RDY is set");
                self.audit_last_moment();
                self.fault.take_if(|fault| *fault == Fault::Fatal);
                self.forget_queues();
            }
            (true, true) => {
                self.expect(cc.with_shn(0) == was.with_shn(0), "CC is changed while enabled");
                if cc.shn() != 0 {
                    self.csts = self.csts.with_shst(Csts::SHST_OCCURRING);
                }
            }
            (false, false) => {}
        }
    }

    fn enable(&mut self) {
        let [aqa, asq_low, asq_high, acq_low, acq_high] = self.admin_attributes.map(u64::from);
        let (asq, acq) = (asq_high << 32 | asq_low, acq_high << 32 | acq_low);
        let (sq_entries, cq_entries) = ((aqa & 0xfff) as u32 + 1, (aqa >> 16 & 0xfff) as u32 + 1);
        self.expect(!self.csts.ready(), "CC.EN is set before CSTS.RDY is clear");
        self.expect(self.cc.mps() == self.config.mpsmin, "CC.MPS is out of range");
        self.expect(
            (self.cc.css(), self.cc.ams(), self.cc.shn()) == (Cc::CSS_NVM, 0, 0),
            "CC has a bad field",
        );
        self.expect(sq_entries > 1 && cq_entries > 1, "an admin queue has one entry");
        self.expect(sq_entries.is_multiple_of(64), "the admin submission queue is not whole pages");
        self.expect((asq | acq).is_multiple_of(PAGE_SIZE as u64), "an admin queue is not page aligned");
        self.submission_queues[0] = Some(SubmissionQueue::new(asq, sq_entries, 0));
        self.completion_queues[0] = Some(CompletionQueue::new(acq, cq_entries));
    }

    fn follow_configuration(&mut self) {
        if self.transition > 0 || self.fault == Some(Fault::FrozenStatus) {
            self.transition = self.transition.saturating_sub(1);
        } else if !self.cc.enabled() {
            self.csts = Csts(0);
        } else if self.csts.shst() == Csts::SHST_OCCURRING {
            self.media.commit_all();
            self.counters.clean_shutdowns += u64::from(!self.has_io_queues());
            self.csts = self.csts.with_shst(Csts::SHST_COMPLETE);
        } else {
            self.csts = self.csts.with_ready(true);
        }
    }

    pub fn has_io_queues(&self) -> bool {
        self.completion_queues[1..].iter().any(Option::is_some)
    }

    fn forget_queues(&mut self) {
        self.submission_queues.fill_with(|| None);
        self.completion_queues.fill_with(|| None);
        self.granted_pairs = 0;
        self.troubles.hanging.clear();
    }

    pub fn cut_power(&mut self) {
        self.media.lose_cache();
        self.reset_function();
    }

    pub fn reset_function(&mut self) {
        self.forget_queues();
        (self.cc, self.csts, self.bus_master, self.fault) = (Cc(0), Csts(0), false, None);
    }
}
