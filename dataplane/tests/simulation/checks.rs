//! What must hold once the faults stop.

use shunt_netstack::{Nanos, SECOND};

use crate::hosts::{Host, LARGEST};
use crate::model::{Action, CommandId};
use crate::plan::KEEP_ALIVE;
use crate::simulation::Simulation;
use crate::tally::Tally;

/// Longer than any chain of time-outs.
const PATIENCE: Nanos = 200 * SECOND;

impl Simulation {
    #[track_caller]
    fn expect(&mut self, complaint: &str, holds: impl Fn(&Self) -> bool) {
        if !self.run_for(PATIENCE, holds) {
            let hosts: Vec<_> = self.hosts.iter().map(|host| (host.is_live(), host.unfinished())).collect();
            let frames = self.world.frames_in_use();
            panic!(
                "{complaint}: {frames} frames are in use, and the hosts' (live, unfinished) are {hosts:?}"
            );
        }
    }

    fn hosts_are_served(&self) -> bool {
        self.hosts.iter().all(|host| host.is_live() && host.is_at_rest())
    }

    fn expect_success(&mut self, commands: Vec<CommandId>) {
        self.expect("stuck: commands do not end in the calm", Self::hosts_are_served);
        for id in commands {
            assert_eq!(self.model.outcome(id), Some(true), "stuck: command {id} failed in the calm");
        }
    }

    /// All work ends, every host is served again, every block is as promised, and every frame comes back.
    pub fn check_recovery(&mut self) {
        self.note(format_args!("calm"));
        self.hosts.iter_mut().for_each(|host| host.backlog = 0);
        self.faults.hurry();
        self.expect("stuck: a fault's work does not end", |it| it.faults.are_over());
        self.expect("stuck: the hosts' work does not end", |it| it.hosts.iter().all(Host::is_at_rest));
        // An idle host may not yet know that its controller has gone.
        self.run_for(2 * KEEP_ALIVE, |_| false);
        self.expect("stuck: a host is not served", Self::hosts_are_served);

        let (now, mut commands) = (self.world.now, Vec::new());
        for host in &mut self.hosts {
            let (block_size, size) = self.model.geometry(host.namespace);
            let stride = (LARGEST / block_size) as u64;
            let audited = if host.index == host.namespace { size } else { 0 };
            for lba in (0..audited).step_by(stride as usize) {
                commands.push(host.submit(now, &mut self.model, Action::Read, lba..lba + stride));
            }
            let lba = size - 1 - host.index as u64;
            commands.push(host.submit(now, &mut self.model, Action::Write { fua: true }, lba..lba + 1));
        }
        self.expect_success(commands);
        // In a storm no comparison is sure to match.
        let (now, mut commands) = (self.world.now, Vec::new());
        for host in &mut self.hosts {
            let lba = self.model.geometry(host.namespace).1 - 1 - host.index as u64;
            commands.push(host.submit(now, &mut self.model, Action::Compare, lba..lba + 1));
        }
        self.expect_success(commands);
        self.expect("leak: frames do not come back", |it| it.world.frames_in_use() == 0);
    }

    /// When the hosts have gone, the target holds nothing.
    pub fn check_departure(mut self) -> Tally {
        let now = self.world.now;
        for host in &mut self.hosts {
            host.vanish(now, Nanos::MAX);
        }
        self.run_for(PATIENCE, |_| false);
        let snapshot = self.world.snapshot();
        let connections: u64 = snapshot.cores.iter().map(|core| core.connections).sum();
        let held = (self.world.frames_in_use(), connections, snapshot.controllers.len());
        assert_eq!(held, (0, 0, 0), "leak: frames, connections and controllers outlive their hosts");
        (self.tally.blocks_checked, self.tally.time) = (self.model.blocks_checked, self.world.now);
        self.tally
    }
}
