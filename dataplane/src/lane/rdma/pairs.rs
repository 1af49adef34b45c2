//! A queue pair's life on its core: its arrival, its probes, its failure, and the wait before it is destroyed.

use std::mem;

use shunt_netstack::{MILLISECOND, Nanos, SECOND};

use super::Rdma;
use crate::engine::Engine;
use crate::lane::{Queues, Role};
use crate::messages::Offence;
use crate::rdma::verbs::Failure;
use crate::rdma::{Adapter, Arrival, News, Plea, Queue, Token};

/// How long a closing queue may take to send its last answers, and how long those that ask for no completion get.
const LINGER: Nanos = 2 * SECOND;
const LAST_WORDS: Nanos = 50 * MILLISECOND;
/// How long a device gets to say that it has flushed a queue pair. Those of iWARP need not.
const FLUSHING: Nanos = 2 * SECOND;
/// From that word to the queue pair's end, for the last completions to be polled.
const COOLING: Nanos = 50 * MILLISECOND;
/// How much longer that may take while the completion queues are never empty.
const BACKLOG: Nanos = SECOND;
/// How often those times are looked at.
const LOOK: Nanos = 10 * MILLISECOND;
/// How often a host that has turned its keep-alive timer off is probed, as nothing else would show its end.
const PROBING: Nanos = 15 * SECOND;

impl Rdma {
    #[cold]
    pub(super) fn start_probing(&mut self, now: Nanos, token: Token) {
        self.unwatched.push_back((now + PROBING, token));
        self.next_look = self.next_look.min(now + PROBING);
    }
}

impl Queues<Rdma> {
    #[cold]
    pub(super) fn on_news(&mut self, engine: &mut Engine, news: News) {
        let wire = &mut self.wire;
        match news {
            News::Supplied { device, receiver } => {
                wire.adapters.resize_with(wire.adapters.len().max(device + 1), || None);
                wire.adapters[device] = Some(Adapter::new(receiver, &wire.pool));
            }
            News::Withdrawn { device } => {
                let receiver = wire.adapters[device].take().expect("it was supplied").into_receiver();
                wire.acceptor.send(Plea::Discard(receiver));
            }
            News::Arrived(arrival) => self.on_arrival(engine, *arrival),
            News::Down(token) => {
                wire.cooling.insert(token, self.now + FLUSHING);
                wire.next_look = wire.next_look.min(self.now + COOLING);
                if let Some(&index) = wire.indices.get(&token) {
                    self.connections.get(index).protocol.stop_posting();
                    self.close(engine, index);
                }
            }
            News::Flushed(token) => {
                wire.cooling.entry(token).and_modify(|until| *until = (*until).min(self.now + COOLING));
            }
            News::Gone(token) => {
                let Some(index) = wire.indices.remove(&token) else { return };
                let queue = &mut self.connections.get(index).protocol;
                wire.adapter(queue.device).forget(queue.number);
                queue.let_go();
                self.disconnect(engine, index);
            }
        }
    }

    fn on_arrival(&mut self, engine: &mut Engine, arrival: Arrival) {
        let (token, endpoints) = (arrival.token, (arrival.local, arrival.peer));
        let Some(door) = self.door_for(engine, arrival.local, arrival.peer) else {
            drop(arrival);
            return self.wire.acceptor.send(Plea::Destroy(token));
        };
        let index = self.wire.free_indices.pop().unwrap_or(self.connections.0.len());
        self.wire.indices.insert(token, index);
        self.wire.adapter(arrival.device).learn(arrival.number, index);
        let queue = Queue::new(arrival, index, &self.wire.pool);
        self.add_connection(index, door, endpoints, queue);
        self.wire.acceptor.send(Plea::Accept(token));
    }

    #[cold]
    pub(super) fn on_failure(&mut self, engine: &mut Engine, index: usize, failure: Failure) {
        let connection = self.connections.get(index);
        self.wire.hang_up(&mut connection.protocol);
        match failure {
            _ if connection.role == Role::Closing || failure == Failure::FLUSHED => self.close(engine, index),
            _ if failure.is_silence() => self.expel(engine, index, Offence::Silence),
            _ => self.expel(engine, index, Offence::Rdma(failure)),
        }
    }

    /// A device drops the completions that a destroyed queue pair has left, and their receives would be lost.
    #[cold]
    pub(super) fn tend_queue_pairs(&mut self, has_backlog: bool) {
        let (now, wire, patience) = (self.now, &mut self.wire, if has_backlog { BACKLOG } else { 0 });
        for (token, _) in wire.cooling.extract_if(.., |_, until| *until + patience <= now) {
            wire.acceptor.send(Plea::Destroy(token));
        }
        while let Some((_, token)) = wire.unwatched.pop_front_if(|(due, _)| *due <= now) {
            let Some(&index) = wire.indices.get(&token) else { continue };
            let queue = &mut self.connections.get(index).protocol;
            queue.owes_probe = true;
            wire.list(queue);
            wire.unwatched.push_back((now + PROBING, token));
        }
        let mut finishing = mem::take(&mut wire.finishing);
        finishing.retain(|(since, token)| {
            let Some(&index) = wire.indices.get(token) else { return false };
            let queue = &mut self.connections.get(index).protocol;
            let patience = if queue.has_answers() { LINGER } else { LAST_WORDS };
            let goes_on = !queue.is_settled() && now < since + patience;
            if !goes_on {
                wire.hang_up(queue);
            }
            goes_on
        });
        let next_probe = wire.unwatched.front().map_or(Nanos::MAX, |(due, _)| *due);
        wire.next_look =
            if finishing.is_empty() && wire.cooling.is_empty() { next_probe } else { now + LOOK };
        wire.finishing = finishing;
    }
}
