//! NVMe/RDMA: completions become commands, and answers become work requests.

mod pairs;

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::os::fd::BorrowedFd;

use shunt_fabric::{Fatal, Tag, Transfer, Transport};
use shunt_netstack::{Buf, Counters, FRAME_SIZE, Nanos, Pool, ReadLayout};
use shunt_nvme_spec::{Command, Status};

use super::wire::{Protocol, Wire};
use super::{Connection, Queues, Role, Stage, Task};
use crate::backend::Shape;
use crate::engine::Engine;
use crate::mail::{Inbox, Post};
use crate::messages::Offence;
use crate::rdma::verbs::{Batch, Completion, Failure};
use crate::rdma::{self, Adapter, Fetched, News, Plea, Queue, Seat, Token};

/// The most completions that a step takes from one device.
const POLL_BATCH: usize = 64;
const MAIL_BATCH: usize = 16;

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
    cooling: BTreeMap<Token, Nanos>,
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
            cooling: BTreeMap::new(),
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
            self.wire.start_probing(self.now, connection.protocol.token);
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
