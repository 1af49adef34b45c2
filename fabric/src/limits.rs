//! The limits that the target advertises and enforces.

// Queues

/// The most entries in an admin or I/O queue.
pub const MAX_QUEUE_SIZE: u16 = 128;
pub(crate) const MIN_IO_QUEUE_SIZE: u16 = 2;
/// The size of admin queue that every controller must offer.
pub(crate) const MIN_ADMIN_QUEUE_SIZE: u16 = 32;
/// Commands tolerated beyond a queue's size: hosts count Connect and event requests apart.
pub const QUEUE_SLACK: u16 = 8;
/// Every [`Tag`](crate::Tag) is below this.
pub const MAX_TAGS: usize = (MAX_QUEUE_SIZE + QUEUE_SLACK) as usize;
/// The most I/O queues of one controller.
pub const MAX_IO_QUEUES: u16 = 128;
/// The most I/O queues of all of one host's controllers.
pub const MAX_IO_QUEUES_PER_HOST: usize = 8192;

// Commands

/// The most data that one command moves (MDTS, and MAXH2CDATA).
pub const MAX_TRANSFER: u32 = 128 * 1024;
/// The most data in a command capsule, on every queue.
pub const MAX_IN_CAPSULE: u32 = 8 * 1024;
/// The most bytes that one Write Zeroes covers (WZSL).
pub const MAX_WRITE_ZEROES: u32 = 1024 * 1024;
/// The most bytes that one Verify covers (VSL).
pub const MAX_VERIFY: u32 = 1024 * 1024;
/// The most bytes that a fused Compare and Write covers (NACWU). Other I/O never sees a part of one.
pub const MAX_COMPARE_AND_WRITE: u32 = MAX_TRANSFER;
/// The most bytes that one Copy moves, in one source range (MSSRL) and in all (MCL).
pub const MAX_COPY: u32 = 4 * 1024 * 1024;
/// The most source ranges of one Copy (MSRC).
pub const MAX_COPY_RANGES: usize = 128;
/// The most ranges that one Dataset Management deallocates: all that it can carry.
pub const MAX_DEALLOCATE_RANGES: usize = 256;
/// The most blocks deallocated in each range (DMRSL).
pub const MAX_DEALLOCATE_BLOCKS: u32 = 1 << 21;

// Controllers

/// The most controllers, discovery and draining ones included.
pub const MAX_CONTROLLERS: usize = 2048;
/// Anyone may use discovery under any name, so it must leave room for the hosts that are allowed in.
pub const MAX_DISCOVERY_CONTROLLERS: usize = 512;
pub const MAX_CONTROLLERS_PER_HOST: usize = 256;
/// A machine may state any number of names, as a hypervisor does for its guests, but leaves half to the others.
pub const MAX_CONTROLLERS_PER_ADDRESS: usize = MAX_CONTROLLERS / 2;
pub const MAX_DISCOVERY_CONTROLLERS_PER_ADDRESS: usize = MAX_DISCOVERY_CONTROLLERS / 2;
/// The most queues that have connected and have yet to authenticate. Past either, the oldest goes.
pub const MAX_UNAUTHENTICATED: usize = 4096;
pub const MAX_UNAUTHENTICATED_PER_ADDRESS: usize = 1024;
/// The most Connects that wait at once for older queues to drain.
pub const MAX_HELD_CONNECTS: usize = 1024;
/// The most outstanding Asynchronous Event Requests of one controller.
pub const MAX_EVENT_REQUESTS: usize = 4;
/// The entries that a controller's error log keeps.
pub const ERROR_LOG_ENTRIES: usize = 64;

// The configuration

/// The highest namespace id (NN).
pub const MAX_NSID: u32 = 1024;
/// The highest ANA group id (ANAGRPMAX).
pub const MAX_ANA_GROUP: u32 = 128;
/// The most referrals to other discovery services.
pub(crate) const MAX_REFERRALS: usize = 64;
/// The most changes of configuration that wait at once for commands to finish.
pub const MAX_UNFINISHED_CHANGES: usize = 64;

// Reservations

/// The most hosts registered with one namespace.
pub const MAX_REGISTRANTS: usize = 256;
/// The most reservation commands that wait for their turn on one namespace, and the most from one host.
pub(crate) const MAX_WAITING_RESERVATIONS: usize = 1024;
pub const MAX_WAITING_RESERVATIONS_PER_HOST: usize = 64;
/// The most unread reservation notifications of one controller.
pub(crate) const MAX_RESERVATION_NOTIFICATIONS: usize = 256;

// Times

/// How long such a Connect waits before it fails as busy, in nanoseconds.
pub const CONNECT_HOLD: u64 = 2_000_000_000;
/// How long a controller lasts without a command if it is not enabled, or is a discovery controller without
/// a keep-alive timeout, in nanoseconds.
pub const IDLE_TIMEOUT: u64 = 120_000_000_000;
/// A core reports a queue's traffic to [`heard_from`](crate::target::Target::heard_from) within this many
/// nanoseconds, and the keep-alive timer runs that much longer.
pub const TRAFFIC_REPORT_LAG: u64 = 1_000_000_000;
/// The longest that an ANA group is in the Change state (ANATT).
pub(crate) const ANA_TRANSITION_SECONDS: u8 = 10;
