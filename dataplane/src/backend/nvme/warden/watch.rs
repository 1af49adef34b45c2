//! The queue pairs that are on loan to the cores, and the aborts that their late commands get.

use shunt_netstack::Nanos;
use shunt_nvme_pcie::Controller;

use super::bulletin::Bulletin;
use crate::backend::nvme::lease::{Lateness, Loan};

#[derive(Default)]
pub(super) struct Watch {
    loans: Vec<Loan>,
    /// The queue pair and the command that the drive is being asked to abort.
    aborting: Option<(u16, u16)>,
}

impl Watch {
    pub fn over(loans: Vec<Loan>) -> Self {
        Self { loans, aborting: None }
    }

    /// Whether an abort has the admin queue.
    pub fn is_aborting(&self) -> bool {
        self.aborting.is_some()
    }

    pub fn has_every_pair_back(&mut self) -> bool {
        self.loans.iter_mut().all(Loan::is_returned)
    }

    /// Has late commands aborted, one at a time. Returns whether one is so late that only a reset helps.
    pub fn step(&mut self, controller: &mut Controller, now: Nanos, bulletin: &mut Bulletin) -> bool {
        for (pair, loan) in (0..).zip(&mut self.loans) {
            match loan.lateness() {
                Lateness::Stuck => return true,
                Lateness::Prompt => loan.known = Lateness::Prompt,
                late @ Lateness::Late(id) if late != loan.known && self.aborting.is_none() => {
                    (loan.known, self.aborting) = (late, Some((pair, id)));
                    bulletin.note_abort();
                }
                Lateness::Late(_) => {}
            }
        }
        // However an abort ends, a command that outlasts it gets its reset.
        self.aborting.take_if(|&mut (pair, id)| !matches!(controller.poll_abort(pair, id, now), Ok(false)));
        false
    }
}
