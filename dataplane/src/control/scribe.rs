//! Whoever owns the state. A disk may take seconds over a write, and hosts must not wait for that.

use std::io;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use shunt_netstack::Nanos;

use super::Control;
use crate::mail::Post;
use crate::messages::Report;
use crate::state::State;
use crate::step;

/// What the control step does once another thread has done its part.
pub(crate) type Sequel = Box<dyn FnOnce(&mut Control, Nanos) + Send>;
type Chore = Box<dyn FnOnce(&mut State) -> Sequel + Send>;

pub(super) struct Scribe {
    /// None once a thread has it.
    state: Option<State>,
    thread: Option<(mpsc::Sender<Chore>, JoinHandle<()>)>,
    unfinished: usize,
}

impl Scribe {
    pub fn new(state: State) -> Self {
        Self { state: Some(state), thread: None, unfinished: 0 }
    }

    pub fn is_idle(&self) -> bool {
        self.unfinished == 0
    }
}

impl Drop for Scribe {
    /// The state folder is free once the control step has gone.
    fn drop(&mut self) {
        if let Some((chores, thread)) = self.thread.take() {
            drop(chores);
            let _ = thread.join();
        }
    }
}

impl Control {
    /// Hands the state to a thread on `cpus`. Without one, as in a simulation, each chore is done on the spot.
    pub fn start_scribe(&mut self, reports: Post<Report>, cpus: Vec<usize>) -> io::Result<()> {
        let mut state = self.scribe.state.take().expect("it is started once");
        let (chores, waiting) = mpsc::channel::<Chore>();
        let thread = thread::Builder::new().name("shunt-state".into()).spawn(move || {
            step::settle_on(&cpus);
            waiting.iter().for_each(|chore| reports.send(Report::Written(chore(&mut state))));
        })?;
        self.scribe.thread = Some((chores, thread));
        Ok(())
    }

    /// Chores are done in order, and so are their sequels.
    pub(super) fn with_state<T: Send + 'static>(
        &mut self,
        now: Nanos,
        chore: impl FnOnce(&mut State) -> T + Send + 'static,
        sequel: impl FnOnce(&mut Self, Nanos, T) + Send + 'static,
    ) {
        let Some((chores, _)) = &self.scribe.thread else {
            let outcome = chore(self.scribe.state.as_mut().expect("no thread has it"));
            return sequel(self, now, outcome);
        };
        let chore: Chore = Box::new(move |state| {
            let outcome = chore(state);
            Box::new(move |control, now| {
                control.scribe.unfinished -= 1;
                sequel(control, now, outcome)
            })
        });
        chores.send(chore).expect("the thread outlives its sender");
        self.scribe.unfinished += 1;
    }
}
