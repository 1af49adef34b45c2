//! NVMe/RDMA: completions become commands, and answers become work requests.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::os::fd::BorrowedFd;

use shunt_fabric::tcp::Fatal;
use shunt_fabric::{Tag, Transfer, Transport};
use shunt_netstack::{Buf, Counters, FRAME_SIZE, MILLISECOND, Nanos, Pool, ReadLayout, SECOND};
use shunt_nvme_spec::{Command, Status};

use super::wire::{Protocol, Wire};
use super::{Connection, Queues, Role, Stage, Task};
use crate::backend::Shape;
use crate::engine::Engine;
use crate::mail::{Inbox, Post};
use crate::messages::Offence;
use crate::rdma::verbs::{Batch, Completion, Failure};
use crate::rdma::{self, Adapter, Arrival, Fetched, News, Plea, Queue, Seat, Token};

/// The most completions that a step takes from one device.
const POLL_BATCH: usize = 64;
const MAIL_BATCH: usize = 16;
/// How long a closing queue may take to send its last answers, and how long those that ask for no completion get.
const LINGER: Nanos = 2 * SECOND;
const LAST_WORDS: Nanos = 50 * MILLISECOND;
/// Between a queue pair's failure and its end, for the device to give back the receives that it had taken.
const COOLING: Nanos = 50 * MILLISECOND;
/// How much longer that may take while the completion queues are never empty.
const BACKLOG: Nanos = SECOND;
/// How often those times are looked at.
const LOOK: Nanos = 10 * MILLISECOND;
/// How often a host that has turned its keep-alive timer off is probed, as nothing else would show its end.
const PROBING: Nanos = 15 * SECOND;

pub(super) struct Rdma {
    pool: Pool,
    news: Inbox<News>,
    acceptor: Post<Plea>,
    /// By device.
    adapters: Vec<Option<Adapter>>,
    completions: Box<[Completion; POLL_BATCH]>,
    batch: Batch,
    /// The connections that have something to post.
    ready: Vec<usize>,
    /// Each queue pair of this core that has a connection, until it has been destroyed.
    indices: BTreeMap<Token, usize>,
    free_indices: Vec<usize>,
    /// Those that are sending their last answers, and since when.
    finishing: Vec<(Nanos, Token)>,
    next_look: Nanos,
    /// Those that have failed, and when each may be destroyed.
    cooling: VecDeque<(Nanos, Token)>,
    /// The admin queues of such hosts, and when each is next probed.
    unwatched: VecDeque<(Nanos, Token)>,
}

impl Rdma {
    pub fn new(Seat { share, news, acceptor }: Seat) -> Self {
        Self {
            pool: Pool::new(share()),
            news,
            acceptor,
            adapters: Vec::new(),
            completions: Box::new([Completion::default(); POLL_BATCH]),
            batch: Batch::default(),
            ready: Vec::new(),
            indices: BTreeMap::new(),
            free_indices: Vec::new(),
            finishing: Vec::new(),
            next_look: Nanos::MAX,
            cooling: VecDeque::new(),
            unwatched: VecDeque::new(),
        }
    }

    #[inline]
    fn list(&mut self, queue: &mut Queue) {
        if !mem::replace(&mut queue.is_listed, true) {
            self.ready.push(queue.index);
        }
    }

    fn hang_up(&mut self, queue: &mut Queue) {
        if queue.stop_posting() {
            self.acceptor.send(Plea::HangUp(queue.token));
        }
    }

    #[inline]
    fn adapter(&mut self, device: usize) -> &mut Adapter {
        self.adapters[device].as_mut().expect("a device is withdrawn after its queue pairs")
    }
}

impl Queues<Rdma> {
    #[cold]
    fn on_news(&mut self, engine: &mut Engine, news: News) {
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
                wire.cooling.push_back((self.now + COOLING, token));
                wire.next_look = wire.next_look.min(self.now + COOLING);
                if let Some(&index) = wire.indices.get(&token) {
                    self.connections.get(index).protocol.stop_posting();
                    self.close(engine, index);
                }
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

    #[inline]
    fn on_received(&mut self, engine: &mut Engine, device: usize, slot: usize, completion: Completion) {
        let found = self.wire.adapter(device).connection_of(completion.pair);
        if let Some(index) = found.filter(|&index| self.connections.get(index).role != Role::Closing) {
            match (completion.failure(), completion.len.checked_sub(size_of::<Command>() as u32)) {
                (None, Some(in_capsule)) => self.on_capsule(engine, index, (device, slot), in_capsule),
                (None, None) => self.expel(engine, index, violation("a capsule is shorter than a command")),
                (Some(failure), _) => self.on_failure(engine, index, failure),
            }
        }
        self.wire.adapter(device).give_back(slot);
    }

    #[inline]
    fn on_capsule(
        &mut self,
        engine: &mut Engine,
        index: usize,
        (device, slot): (usize, usize),
        in_capsule: u32,
    ) {
        let connection = self.connections.get(index);
        let Some(tag) = connection.protocol.receive(self.wire.adapter(device).command(slot), in_capsule)
        else {
            return self.expel(engine, index, violation("it has sent more commands than its queue holds"));
        };
        if engine.tracer.is_some() {
            connection.traced.arrivals[usize::from(tag)] = self.now;
        }
        if matches!(connection.role, Role::Unbound { .. })
            && connection.protocol.is_first_without_keep_alive(tag)
        {
            self.wire.unwatched.push_back((self.now + PROBING, connection.protocol.token));
            self.wire.next_look = self.wire.next_look.min(self.now + PROBING);
        }
        if matches!(connection.role, Role::Io) || self.screen(engine, index, tag) {
            self.on_io_command(engine, index, tag);
        }
        let connection = self.connections.get(index);
        if in_capsule == 0 || connection.role == Role::Closing || connection.protocol.is_completed(tag) {
            return;
        }
        let id = connection.task_of_tag[usize::from(tag)];
        let (task, adapter) =
            (&mut self.tasks[id], self.wire.adapters[device].as_mut().expect("it has just received"));
        if task.stage == Stage::Gathering {
            task.data.push(adapter.take_data(slot, in_capsule as usize, &self.wire.pool));
        } else {
            self.copied_bytes += task.take_on_heap(&adapter.data(slot)[..in_capsule as usize]) as u64;
        }
        self.on_data_complete(engine, id, true);
    }

    /// A queue's work requests have completed, up to this one.
    #[inline]
    fn on_progress(&mut self, engine: &mut Engine, completion: Completion) {
        let index = Queue::index_in(completion);
        let Some(connection) = self.connections.find(index) else { return };
        let queue = &mut connection.protocol;
        if !queue.awaits(completion) {
            return;
        }
        if let Some(failure) = completion.failure() {
            return self.on_failure(engine, index, failure);
        }
        let (frames, fetched) = queue.on_completion();
        if queue.has_work() {
            self.wire.list(queue);
        }
        let is_open = connection.role != Role::Closing;
        let arrived = fetched.filter(|_| is_open).map(|fetched| {
            let (Fetched::Frames(tag) | Fetched::Heap(tag)) = fetched;
            let id = connection.task_of_tag[usize::from(tag)];
            let task = &mut self.tasks[id];
            if let Fetched::Heap(_) = fetched {
                task.take_on_heap(&connection.protocol.take_heap(tag));
            } else {
                connection.protocol.take_frames(tag, &mut task.data);
                connection.frames_queued -= task.data.len();
                connection.frames_to_read = connection.frames_to_read.saturating_sub(task.data.len());
                task.frames += task.data.len();
            }
            id
        });
        if frames > 0 {
            self.on_sent(index, frames);
        }
        if let Some(id) = arrived {
            self.on_data_complete(engine, id, true);
        }
    }

    #[cold]
    fn on_failure(&mut self, engine: &mut Engine, index: usize, failure: Failure) {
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
    fn tend_queue_pairs(&mut self, has_backlog: bool) {
        let (now, wire, patience) = (self.now, &mut self.wire, if has_backlog { BACKLOG } else { 0 });
        while let Some((_, token)) = wire.cooling.pop_front_if(|(until, _)| *until + patience <= now) {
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

fn violation(what: &'static str) -> Offence {
    Offence::Protocol(Fatal::Capsule(what))
}

impl Protocol for Queue {
    #[inline]
    fn command(&self, tag: Tag) -> &Command {
        self.capsules.command(tag)
    }

    #[inline]
    fn transfer(&self, tag: Tag) -> Transfer {
        self.capsules.transfer(tag)
    }

    fn outstanding(&self) -> usize {
        self.capsules.outstanding()
    }

    fn set_queue(&mut self, qid: u16, size: u16, sq_flow_control: bool) {
        self.capsules.set_queue(qid, size, sq_flow_control);
    }
}

impl Wire for Rdma {
    type Protocol = Queue;
    const TRANSPORT: Transport = Transport::Rdma;
    const MAX_UNBOUND: usize = rdma::MAX_QUEUES / 2;

    #[inline]
    fn pool(&self) -> &Pool {
        &self.pool
    }

    fn reserve(&self) -> usize {
        rdma::RESERVE
    }

    fn receive(lane: &mut Queues<Self>, engine: &mut Engine) -> bool {
        let (mut worked, mut has_backlog) = (false, false);
        for device in 0..lane.wire.adapters.len() {
            let Some(adapter) = &mut lane.wire.adapters[device] else { continue };
            let count = adapter.poll(&mut lane.wire.completions[..]);
            worked |= count > 0;
            has_backlog |= count == POLL_BATCH;
            for position in 0..count {
                let completion = lane.wire.completions[position];
                match Adapter::slot_in(completion) {
                    Some(slot) => lane.on_received(engine, device, slot, completion),
                    None => lane.on_progress(engine, completion),
                }
            }
        }
        // After the completions, which have the cause of a failure that the acceptor only hears of.
        for _ in 0..MAIL_BATCH {
            let Some(news) = lane.wire.news.next() else { break };
            lane.on_news(engine, news);
            worked = true;
        }
        if lane.now >= lane.wire.next_look {
            lane.tend_queue_pairs(has_backlog);
        }
        worked
    }

    fn transmit(lane: &mut Queues<Self>, engine: &mut Engine) -> bool {
        let worked = !lane.wire.ready.is_empty();
        while let Some(index) = lane.wire.ready.pop() {
            let Some(connection) = lane.connections.find(index) else { continue };
            connection.protocol.is_listed = false;
            if connection.protocol.post(&mut lane.wire.batch).is_err() {
                lane.on_failure(engine, index, Failure::NOT_POSTED);
            }
        }
        lane.wire.adapters.iter_mut().flatten().for_each(|adapter| adapter.post_receives());
        worked
    }

    #[inline]
    fn read_layout(&self, _: &Queue) -> ReadLayout {
        ReadLayout::PAGES
    }

    #[inline]
    fn write_shape(_: Shape) -> Shape {
        Shape::Pages
    }

    /// The frames count as the transport's until they are full, as it keeps them even if the task ends.
    #[inline]
    fn request_data(&mut self, connection: &mut Connection<Self>, task: &mut Task) {
        if task.stage == Stage::Gathering {
            let frames = (task.len as usize).div_ceil(FRAME_SIZE);
            task.frames -= frames;
            connection.frames_queued += frames;
            connection.protocol.fetch_frames(task.tag, &self.pool);
        } else {
            connection.protocol.move_on_heap(task.tag, Vec::new());
        }
        self.list(&mut connection.protocol);
    }

    #[inline]
    fn send_data(&mut self, queue: &mut Queue, tag: Tag, _: u32, data: &mut Vec<Buf>) {
        queue.send_frames(tag, data);
    }

    fn send_reply(&mut self, queue: &mut Queue, tag: Tag, data: Vec<u8>) {
        queue.move_on_heap(tag, data);
    }

    /// A command keeps its tag until its response is posted, which bounds what a host can leave unread.
    #[inline]
    fn complete(&mut self, connection: &mut Connection<Self>, tag: Tag, status: Status, result: u64) -> bool {
        connection.protocol.complete(tag, status, result);
        self.list(&mut connection.protocol);
        true
    }

    fn unread_replies(&mut self, connection: &Connection<Self>) -> usize {
        connection.protocol.heap_bytes()
    }

    fn shutdown(&mut self, now: Nanos, queue: &mut Queue) {
        self.finishing.push((now, queue.token));
        self.next_look = now;
    }

    fn abort(&mut self, queue: &mut Queue) -> bool {
        self.hang_up(queue);
        !self.indices.contains_key(&queue.token)
    }

    fn release(&mut self, queue: Queue) {
        self.free_indices.push(queue.index);
    }

    fn stop_listening(&mut self) {
        self.acceptor.send(Plea::StopListening);
    }

    fn counters(&self) -> Counters {
        Counters::default()
    }

    fn deadline(&self) -> Option<Nanos> {
        Some(self.next_look).filter(|&at| at != Nanos::MAX)
    }

    fn wakers(&self) -> Vec<BorrowedFd<'_>> {
        self.adapters.iter().flatten().filter_map(Adapter::waker).chain([self.news.waker()]).collect()
    }

    fn doze(&mut self) -> bool {
        self.adapters.iter_mut().flatten().all(Adapter::doze) && self.news.doze()
    }
}
