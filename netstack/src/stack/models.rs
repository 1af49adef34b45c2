//! The owner table and the rings between cores, under loom.

use std::sync::Arc;

use super::directory::Directory;
use super::mesh::Mesh;
use crate::link::Part;
use crate::sync::model::{check, is_rung, spawn};
use crate::{Counters, Pool, Region, Share};

#[test]
fn connections_that_share_a_bucket_keep_their_owners() {
    let caught = check(|| {
        let (directory, [old, first, second]) = (Arc::new(Directory::new(2, 1)), [1 << 8, 2 << 8, 3 << 8]);
        directory.claim(old, 0);
        let other = Arc::clone(&directory);
        let other = spawn(move || (other.next_core_for(0), other.claim(second, 1)));
        directory.release(old, 0);
        let (ours, theirs) = ((directory.next_core_for(0), directory.claim(first, 0)), other.join().unwrap());
        let owners = [old, first, second].map(|flow| directory.owner(flow));
        ours.0 != theirs.0 && ours.1 && theirs.1 && owners == [None, Some(0), Some(1)]
    });
    // No ordering is among them: what a core may know of a claim, it has learnt through a ring.
    assert_eq!(caught, ["split compare_exchange", "split fetch_add"]);
}

struct Core {
    mesh: Mesh,
    pool: Pool,
    /// The first byte of each part.
    received: Vec<u8>,
    saw_half_a_packet: bool,
    is_asleep: bool,
}

impl Core {
    /// Lends the other core all that it may, takes a step, and tries to sleep.
    fn run(mesh: Mesh, share: Share) -> Self {
        let pool = Pool::new(share);
        let mut core = Self { mesh, pool, received: Vec::new(), saw_half_a_packet: false, is_asleep: false };
        let part = |byte| {
            let mut buf = core.pool.take().unwrap();
            buf.bytes_mut()[0] = byte;
            buf
        };
        let mut packet = [1, 2].map(part).into();
        core.mesh.lend(1 - core.mesh.core, &core.pool, &mut packet);
        core.step();
        core.is_asleep = core.mesh.doze();
        core
    }

    fn step(&mut self) -> bool {
        let mut parts: Vec<Part> = Vec::new();
        let worked = self.mesh.receive(&self.pool, &mut parts, &mut Counters::default());
        self.saw_half_a_packet |= parts.last().is_some_and(|part| part.more);
        self.received.extend(parts.into_iter().map(|part| part.buf[0]));
        self.mesh.flush(&self.pool);
        worked
    }
}

#[test]
fn lent_packets_arrive_whole_wake_their_core_and_come_back() {
    let caught = check(|| {
        let (region, mut meshes) = (Region::anonymous(8, 0).unwrap(), Mesh::between(2, 1).unwrap());
        let ([first, second], mesh) = ([(); 2].map(|()| region.share(4)), meshes.remove(1));
        let other = spawn(move || Core::run(mesh, second));
        let mut cores = [Core::run(meshes.remove(0), first), other.join().unwrap()];
        // Only a core that is awake, or has been woken, may finish the work.
        let mut is_due = true;
        while std::mem::take(&mut is_due) {
            for core in cores.iter_mut().filter(|core| !core.is_asleep || is_rung(core.mesh.waker())) {
                core.step();
                (core.is_asleep, is_due) = (core.mesh.doze(), true);
            }
        }
        cores
            .iter()
            .all(|core| core.received == [1, 2] && !core.saw_half_a_packet && core.pool.available() == 4)
    });
    assert_eq!(caught, ["relaxed fence", "relaxed fence"]);
}
