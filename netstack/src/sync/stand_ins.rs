//! What is not ours and loom cannot see into, reduced to what it promises: rtrb's ring, and an eventfd.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, MutexGuard};

use loom::sync::atomic::AtomicUsize;
use nix::sys::eventfd::{self, EfdFlags};

/// A real one. Each call is also a place where loom may run another thread first.
pub struct EventFd(eventfd::EventFd, AtomicUsize);

impl EventFd {
    pub fn from_flags(flags: EfdFlags) -> nix::Result<Self> {
        Ok(Self(eventfd::EventFd::from_flags(flags)?, AtomicUsize::new(0)))
    }

    pub fn read(&self) -> nix::Result<u64> {
        self.1.fetch_add(1, Relaxed);
        self.0.read()
    }

    pub fn write(&self, value: u64) -> nix::Result<usize> {
        self.1.fetch_add(1, Relaxed);
        self.0.write(value)
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Each end learns of the other's progress only through a counter, which is released and acquired.
pub struct RingBuffer<T> {
    items: Mutex<VecDeque<T>>,
    capacity: usize,
    pushed: AtomicUsize,
    popped: AtomicUsize,
}

/// Each has the value of the counter that it writes.
pub struct Producer<T>(Arc<RingBuffer<T>>, usize);
pub struct Consumer<T>(Arc<RingBuffer<T>>, usize);

/// Places that have been found free, or full.
pub struct Chunk<'a, End>(&'a mut End, usize);

impl<T> RingBuffer<T> {
    #[allow(clippy::new_ret_no_self)]
    pub fn new(capacity: usize) -> (Producer<T>, Consumer<T>) {
        let ring = Arc::new(Self { items: Mutex::default(), capacity, pushed: 0.into(), popped: 0.into() });
        (Producer(Arc::clone(&ring), 0), Consumer(ring, 0))
    }

    fn items(&self) -> MutexGuard<'_, VecDeque<T>> {
        self.items.lock().expect("no holder panics")
    }
}

impl<T> Producer<T> {
    pub fn slots(&self) -> usize {
        self.0.capacity - (self.1 - self.0.popped.load(Acquire))
    }

    pub fn push(&mut self, item: T) -> io::Result<()> {
        self.write_chunk(1).map(|chunk| chunk.fill_from_iter([item]))
    }

    pub fn write_chunk(&mut self, count: usize) -> io::Result<Chunk<'_, Self>> {
        if count <= self.slots() { Ok(Chunk(self, count)) } else { Err(io::ErrorKind::WouldBlock.into()) }
    }

    pub fn write_chunk_uninit(&mut self, count: usize) -> io::Result<Chunk<'_, Self>> {
        self.write_chunk(count)
    }
}

impl<T> Chunk<'_, Producer<T>> {
    pub fn fill_from_iter(self, items: impl IntoIterator<Item = T>) {
        let Producer(ring, pushed) = self.0;
        for item in items.into_iter().take(self.1) {
            ring.items().push_back(item);
            *pushed += 1;
        }
        ring.pushed.store(*pushed, Release);
    }

    pub fn commit_all(self)
    where
        T: Default,
    {
        self.fill_from_iter(std::iter::repeat_with(T::default));
    }
}

impl<T> Consumer<T> {
    pub fn slots(&self) -> usize {
        self.0.pushed.load(Acquire) - self.1
    }

    pub fn is_empty(&self) -> bool {
        self.slots() == 0
    }

    pub fn pop(&mut self) -> io::Result<T> {
        Ok(self.read_chunk(1)?.commit_all().remove(0))
    }

    pub fn read_chunk(&mut self, count: usize) -> io::Result<Chunk<'_, Self>> {
        if count <= self.slots() { Ok(Chunk(self, count)) } else { Err(io::ErrorKind::WouldBlock.into()) }
    }
}

impl<T> Chunk<'_, Consumer<T>> {
    pub fn commit_all(self) -> Vec<T> {
        let Consumer(ring, popped) = self.0;
        let items = ring.items().drain(..self.1).collect();
        *popped += self.1;
        ring.popped.store(*popped, Release);
        items
    }
}

impl Write for Producer<u8> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_chunk(bytes.len())?.fill_from_iter(bytes.iter().copied());
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Read for Consumer<u8> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        bytes.copy_from_slice(&self.read_chunk(bytes.len())?.commit_all());
        Ok(bytes.len())
    }
}
