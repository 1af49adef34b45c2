//! Messages between threads. Posting never blocks, and wakes the reader.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};

use shunt_netstack::Bell;
use shunt_netstack::sync::AtomicUsize;

/// With this many letters unread, posters drop all that may be lost, so those never crowd out the rest.
const BEHIND: usize = 1024;
/// With this many, no new connection is taken. It is more than one address's connections can have unanswered.
const OVERWHELMED: usize = 65_536;

struct Shared {
    unread: AtomicUsize,
    bell: Bell,
}

pub(crate) struct Post<T> {
    sender: mpsc::Sender<T>,
    shared: Arc<Shared>,
}

pub(crate) struct Inbox<T> {
    receiver: mpsc::Receiver<T>,
    shared: Arc<Shared>,
}

pub(crate) fn mailbox<T>() -> io::Result<(Post<T>, Inbox<T>)> {
    let (sender, receiver) = mpsc::channel();
    let shared = Arc::new(Shared { unread: AtomicUsize::new(0), bell: Bell::new()? });
    Ok((Post { sender, shared: Arc::clone(&shared) }, Inbox { receiver, shared }))
}

impl<T> Post<T> {
    /// A letter to a thread that has ended is dropped.
    pub fn send(&self, letter: T) {
        self.shared.unread.fetch_add(1, Ordering::Relaxed);
        let _ = self.sender.send(letter);
        self.shared.bell.ring();
    }

    /// Sends a letter that may be lost.
    pub fn offer(&self, letter: T) {
        if self.shared.unread.load(Ordering::Relaxed) < BEHIND {
            self.send(letter);
        }
    }

    pub fn is_overwhelmed(&self) -> bool {
        self.shared.unread.load(Ordering::Relaxed) >= OVERWHELMED
    }
}

impl<T> Clone for Post<T> {
    fn clone(&self) -> Self {
        Self { sender: self.sender.clone(), shared: Arc::clone(&self.shared) }
    }
}

impl<T> Inbox<T> {
    #[inline]
    pub fn next(&self) -> Option<T> {
        self.shared.bell.wake();
        if self.shared.unread.load(Ordering::Relaxed) == 0 {
            return None;
        }
        let letter = self.receiver.try_recv().ok()?;
        self.shared.unread.fetch_sub(1, Ordering::Relaxed);
        Some(letter)
    }

    /// Asks to be woken, and returns whether nothing has come in the meantime.
    pub fn doze(&self) -> bool {
        self.shared.bell.doze();
        self.shared.unread.load(Ordering::Relaxed) == 0
    }

    pub fn waker(&self) -> BorrowedFd<'_> {
        self.shared.bell.as_fd()
    }
}

#[cfg(all(test, feature = "loom"))]
mod models {
    use std::iter;

    use shunt_netstack::sync::model::{check, is_rung, spawn};

    use super::*;

    /// The reader looks and tries to sleep once for each of a poster's letters, and reads on only if it is woken.
    fn gets_every_letter(posters: usize, letters: usize) -> bool {
        let (post, inbox) = mailbox().unwrap();
        let poster = |post: Post<()>| spawn(move || (0..letters).for_each(|_| post.send(())));
        let threads = Vec::from_iter(iter::repeat_n(post, posters).map(poster));
        let (mut read, mut is_asleep) = (0, false);
        for _ in 0..letters {
            read += usize::from(inbox.next().is_some());
            is_asleep = inbox.doze();
        }
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        if !is_asleep || is_rung(inbox.waker()) {
            read += iter::from_fn(|| inbox.next()).count();
        }
        read == posters * letters
    }

    #[test]
    fn no_letter_is_slept_through() {
        let flaws = ["split fetch_add", "split fetch_sub", "relaxed fence", "relaxed fence"];
        assert_eq!(check(|| gets_every_letter(2, 1)), flaws);
    }

    #[test]
    fn a_late_ring_for_one_sleep_does_not_spoil_the_next() {
        let flaws = ["split fetch_sub", "relaxed fence", "split swap", "relaxed fence"];
        assert_eq!(check(|| gets_every_letter(1, 2)), flaws);
    }
}
