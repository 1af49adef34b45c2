//! Notes the commands that a core answers, in a ring. When that is full a command is counted, and the core goes on.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rtrb::{Consumer, Producer, RingBuffer};
use serde::{Deserialize, Serialize};
use shunt_fabric::Nqn;
use shunt_netstack::Nanos;
use shunt_nvme_spec::opcode::{self, admin, nvm};
use shunt_nvme_spec::{Command, Status};

const RING_ENTRIES: usize = 16_384;

/// Which commands to show: those that meet every condition.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TraceFilter {
    pub host: Option<String>,
    pub subsystem: Option<String>,
    pub nsid: Option<u32>,
    pub slower_than_ns: u64,
    pub failed: bool,
}

/// The field names are those of `shunt trace --json`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TracedCommand {
    /// When it came, since 1970.
    pub time_ns: u64,
    /// From the poll that brought it until its response was queued.
    pub duration_ns: u64,
    pub cpu: usize,
    pub peer: SocketAddr,
    /// None until a Connect has succeeded, as are the next two.
    pub host: Option<String>,
    pub subsystem: Option<String>,
    pub qid: Option<u16>,
    pub command: String,
    pub nsid: Option<u32>,
    pub lba: Option<u64>,
    /// Of its data.
    pub bytes: u32,
    /// None if it succeeded.
    pub error: Option<String>,
}

/// Whose a queue is.
pub(crate) struct Caller {
    pub host: Nqn,
    pub subsystem: Nqn,
    pub qid: u16,
}

/// A command as a core notes it.
#[derive(Clone)]
pub(crate) struct Entry {
    pub caller: Option<Arc<Caller>>,
    pub peer: SocketAddr,
    pub command: Command,
    pub bytes: u32,
    pub status: Status,
    pub arrived: Nanos,
}

/// The core's end.
pub(crate) struct Tracer {
    /// Each with its duration. None only while the ring's pages are touched.
    ring: Producer<Option<(Entry, Nanos)>>,
    lost: Arc<AtomicU64>,
    filter: TraceFilter,
    clock: fn() -> Nanos,
    /// A command that came before was not timed.
    pub since: Nanos,
}

pub(crate) struct TraceReader {
    ring: Consumer<Option<(Entry, Nanos)>>,
    lost: Arc<AtomicU64>,
    cpu: usize,
}

impl Tracer {
    pub fn new(cpu: usize, filter: TraceFilter, clock: fn() -> Nanos) -> (Self, TraceReader) {
        let ((mut producer, mut consumer), lost) =
            (RingBuffer::new(RING_ENTRIES), Arc::<AtomicU64>::default());
        // One lap here, so that the core takes no page faults.
        producer.write_chunk(RING_ENTRIES).expect("it is empty").commit_all();
        consumer.read_chunk(RING_ENTRIES).expect("it is full").commit_all();
        let reader = TraceReader { ring: consumer, lost: Arc::clone(&lost), cpu };
        (Self { ring: producer, lost, filter, clock, since: 0 }, reader)
    }

    pub fn note(&mut self, entry: Entry) {
        let (filter, caller) = (&self.filter, entry.caller.as_deref());
        let is = |wanted: &Option<String>, name: Option<&Nqn>| {
            wanted.is_none() || wanted.as_deref() == name.map(Nqn::as_str)
        };
        let duration = (self.clock)().saturating_sub(entry.arrived);
        let is_wanted = entry.arrived >= self.since
            && duration >= filter.slower_than_ns
            && !(filter.failed && entry.status.is_success())
            && (filter.nsid.is_none() || filter.nsid == nsid(&entry.command))
            && is(&filter.host, caller.map(|caller| &caller.host))
            && is(&filter.subsystem, caller.map(|caller| &caller.subsystem));
        if is_wanted && self.ring.push(Some((entry, duration))).is_err() {
            self.lost.fetch_add(1, Ordering::Relaxed);
        }
    }
}

impl TraceReader {
    /// Appends the commands that have been answered. `epoch` is when the core's clock read 0.
    pub fn take(&mut self, epoch: Nanos, commands: &mut Vec<TracedCommand>) {
        for _ in 0..self.ring.slots() {
            let Ok(Some((entry, duration_ns))) = self.ring.pop() else { break };
            let (command, caller) = (&entry.command, entry.caller.as_deref());
            let is_io = caller.is_some_and(|caller| caller.qid > 0);
            let has_lba = [nvm::READ, nvm::WRITE, nvm::COMPARE, nvm::WRITE_ZEROES, nvm::VERIFY, nvm::COPY];
            commands.push(TracedCommand {
                time_ns: epoch + entry.arrived,
                duration_ns,
                cpu: self.cpu,
                peer: entry.peer,
                host: caller.map(|caller| caller.host.to_string()),
                subsystem: caller.map(|caller| caller.subsystem.to_string()),
                qid: caller.map(|caller| caller.qid),
                command: name(command, is_io)
                    .map_or_else(|| format!("opcode-{:02x}", command.opcode), Into::into),
                nsid: nsid(command),
                lba: (is_io && has_lba.contains(&command.opcode))
                    .then(|| u64::from(command.cdw11.get()) << 32 | u64::from(command.cdw10.get())),
                bytes: entry.bytes,
                error: (!entry.status.is_success()).then(|| entry.status.to_string()),
            });
        }
    }

    pub fn lost(&self) -> u64 {
        self.lost.load(Ordering::Relaxed)
    }
}

/// A Fabrics command has its type there.
fn nsid(command: &Command) -> Option<u32> {
    Some(command.nsid.get()).filter(|&nsid| nsid != 0 && command.opcode != opcode::FABRICS)
}

fn name(command: &Command, is_io: bool) -> Option<&'static str> {
    Some(match (is_io, command.opcode) {
        (_, opcode::FABRICS) => match command.fabrics_type() {
            0 => "property-set",
            1 => "connect",
            4 => "property-get",
            5 => "auth-send",
            6 => "auth-receive",
            8 => "disconnect",
            _ => return None,
        },
        (true, nvm::FLUSH) => "flush",
        (true, nvm::WRITE) => "write",
        (true, nvm::READ) => "read",
        (true, nvm::COMPARE) => "compare",
        (true, nvm::WRITE_ZEROES) => "write-zeroes",
        (true, nvm::DATASET_MANAGEMENT) => "dsm",
        (true, nvm::VERIFY) => "verify",
        (true, nvm::RESERVATION_REGISTER) => "resv-register",
        (true, nvm::RESERVATION_REPORT) => "resv-report",
        (true, nvm::RESERVATION_ACQUIRE) => "resv-acquire",
        (true, nvm::RESERVATION_RELEASE) => "resv-release",
        (true, nvm::COPY) => "copy",
        (false, admin::GET_LOG_PAGE) => "get-log",
        (false, admin::IDENTIFY) => "identify",
        (false, admin::ABORT) => "abort",
        (false, admin::SET_FEATURES) => "set-features",
        (false, admin::GET_FEATURES) => "get-features",
        (false, admin::ASYNC_EVENT_REQUEST) => "async-event",
        (false, admin::KEEP_ALIVE) => "keep-alive",
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    const NOW: Nanos = 1000;

    fn read(host: &str, nsid: u32, status: Status, arrived: Nanos) -> Entry {
        let nqn = |name| format!("nqn.2026-12.org.example:{name}").parse().unwrap();
        let caller = Some(Arc::new(Caller { host: nqn(host), subsystem: nqn("db"), qid: 3 }));
        let (cdw10, cdw11) = (5.into(), 1.into());
        let command = Command { opcode: nvm::READ, nsid: nsid.into(), cdw10, cdw11, ..Command::new_zeroed() };
        Entry { caller, peer: "192.0.2.2:9".parse().unwrap(), command, bytes: 512, status, arrived }
    }

    fn traced(filter: TraceFilter, entries: impl IntoIterator<Item = Entry>) -> (Vec<TracedCommand>, u64) {
        let ((mut tracer, mut reader), mut commands) = (Tracer::new(2, filter, || NOW), Vec::new());
        tracer.since = 100;
        entries.into_iter().for_each(|entry| tracer.note(entry));
        reader.take(5000, &mut commands);
        (commands, reader.lost())
    }

    #[test]
    fn each_condition_picks_its_commands() {
        let entries = [
            read("a", 1, Status::SUCCESS, 99),
            read("a", 1, Status::SUCCESS, 100),
            read("b", 1, Status::INTERNAL_ERROR, 200),
            read("b", 2, Status::SUCCESS, 300),
        ];
        let durations = |filter| -> Vec<_> {
            traced(filter, entries.clone()).0.iter().map(|command| command.duration_ns).collect()
        };
        let (all, name) = (TraceFilter::default, |name| Some(format!("nqn.2026-12.org.example:{name}")));
        assert_eq!(durations(all()), [900, 800, 700]);
        assert_eq!(durations(TraceFilter { host: name("b"), ..all() }), [800, 700]);
        assert_eq!(durations(TraceFilter { subsystem: name("db"), nsid: Some(2), ..all() }), [700]);
        assert!(durations(TraceFilter { subsystem: name("b"), ..all() }).is_empty());
        assert_eq!(durations(TraceFilter { slower_than_ns: 800, ..all() }), [900, 800]);
        assert_eq!(durations(TraceFilter { failed: true, ..all() }), [800]);
    }

    #[test]
    fn a_full_ring_counts_what_it_loses() {
        let entries = std::iter::repeat_n(read("a", 1, Status::SUCCESS, 400), RING_ENTRIES + 5);
        let (commands, lost) = traced(TraceFilter::default(), entries);
        assert_eq!((commands.len(), lost), (RING_ENTRIES, 5));
        let TracedCommand { time_ns, cpu, qid, command, lba, error, .. } = &commands[0];
        assert_eq!((*time_ns, *cpu, *qid, &command[..]), (5400, 2, Some(3), "read"));
        assert_eq!((*lba, error), (Some((1 << 32) + 5), &None));
    }
}
