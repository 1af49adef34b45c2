//! The functions that shunt calls, and the parts of their structures that it uses. A test holds these to the headers.

use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;

use libc::sockaddr_storage;
use libloading::Library;

use crate::rdma::verbs::{Completion, ReceiveRequest, SendRequest};

/// Only ever pointed at.
pub type Opaque = c_void;

#[repr(C)]
pub struct Device {
    ops: [usize; 2],
    node_type: c_int,
    pub transport: c_int,
    pub name: [c_char; 64],
}

/// The calls of the data path are inline in the headers, and go through this table.
#[repr(C)]
pub struct Context {
    pub device: *const Device,
    before_poll: [usize; 11],
    pub poll_cq: unsafe extern "C" fn(*mut Opaque, c_int, *mut Completion) -> c_int,
    pub req_notify_cq: unsafe extern "C" fn(*mut Opaque, c_int) -> c_int,
    before_srq: [usize; 7],
    pub post_srq_recv: Option<Post<ReceiveRequest>>,
    before_send: [usize; 4],
    pub post_send: Post<SendRequest>,
    pub post_recv: Post<ReceiveRequest>,
    after_receive: [usize; 5],
    cmd_fd: c_int,
    pub async_fd: c_int,
}

pub type Post<T> = unsafe extern "C" fn(*mut Opaque, *const T, *mut *const T) -> c_int;

#[repr(C)]
pub struct DeviceAttributes {
    identity: [u64; 10],
    pub max_mr_size: u64,
    page_sizes: u64,
    pub vendor: u32,
    before_requests: [u32; 3],
    pub max_qp_wr: c_int,
    pub flags: u32,
    pub max_sge: c_int,
    pub max_sge_rd: c_int,
    max_cq: c_int,
    pub max_cqe: c_int,
    before_reads: [c_int; 2],
    pub max_qp_rd_atom: c_int,
    between_reads: [c_int; 2],
    pub max_qp_init_rd_atom: c_int,
    before_srq: [c_int; 13],
    pub max_srq: c_int,
    pub max_srq_wr: c_int,
    pub max_srq_sge: c_int,
    rest: u64,
}

#[repr(C)]
pub struct PortAttributes {
    pub state: u32,
    pub max_mtu: u32,
    pub active_mtu: u32,
    before_link_layer: [u8; 34],
    pub link_layer: u8,
    /// More than any version has.
    rest: [u8; 81],
}

#[repr(C)]
pub struct MemoryRegion {
    before_keys: [u32; 9],
    pub lkey: u32,
    pub rkey: u32,
}

#[repr(C)]
pub struct CompletionChannel {
    context: usize,
    pub fd: c_int,
}

#[repr(C)]
pub struct SrqAttributes {
    pub context: usize,
    pub max_wr: u32,
    pub max_sge: u32,
    pub limit: u32,
}

#[repr(C)]
pub struct PairAttributes {
    pub context: u64,
    pub send_cq: *mut Opaque,
    pub recv_cq: *mut Opaque,
    pub srq: *mut Opaque,
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub max_send_sge: u32,
    pub max_recv_sge: u32,
    pub max_inline_data: u32,
    pub kind: u32,
    pub signals_all: c_int,
}

#[repr(C)]
pub struct PairChange {
    pub state: u32,
    before_timer: [u32; 31],
    pub min_rnr_timer: u8,
    rest: [u8; 7],
    aligned: u64,
}

#[repr(C)]
pub struct Pair {
    context: usize,
    pub own_context: u64,
    before_number: [u32; 9],
    pub number: u32,
}

#[repr(C)]
pub struct AsyncEvent {
    pub element: *mut Pair,
    pub kind: u32,
}

#[repr(C)]
pub struct Id {
    pub verbs: *mut Context,
    channel: usize,
    pub context: u64,
    pub qp: *mut Pair,
    pub source: sockaddr_storage,
    pub destination: sockaddr_storage,
    pub source_gid: [u8; 16],
    before_port: [u32; 11],
    pub port: u8,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct ConnectionParameters {
    pub private_data: *const u8,
    pub private_data_len: u8,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub flow_control: u8,
    pub retry_count: u8,
    pub rnr_retry_count: u8,
    pub srq: u8,
    pub qp_num: u32,
}

#[repr(C)]
pub struct Event {
    pub id: *mut Id,
    pub listen_id: *mut Id,
    pub kind: u32,
    pub status: c_int,
    pub parameters: ConnectionParameters,
}

pub const TRANSPORT_IWARP: c_int = 1;
pub const MEM_MGT_EXTENSIONS: u32 = 1 << 21;
pub const PORT_ACTIVE: u32 = 4;
pub const LINK_LAYER_ETHERNET: u8 = 2;
pub const LOCAL_WRITE: c_int = 1;
pub const REMOTE_WRITE: c_int = 2;
pub const REMOTE_READ: c_int = 4;
pub const RELIABLE_CONNECTED: u32 = 2;
pub const CHANGE_STATE: c_int = 1;
pub const CHANGE_RNR_TIMER: c_int = 1 << 15;
pub const STATE_ERROR: u32 = 6;
pub const PORT_SPACE_TCP: c_int = 0x106;
/// Of a queue pair: fatal, a bad request, and a bad access.
pub const PAIR_EVENTS: [u32; 3] = [1, 2, 3];
/// A queue pair that has failed will take no more from its shared receive queue.
pub const LAST_RECEIVE_EVENT: u32 = 16;
/// A completion queue has failed, the device, or a shared receive queue.
pub const DEVICE_EVENTS: [u32; 3] = [0, 8, 14];

macro_rules! functions {
    ($($library:literal { $($name:ident($($argument:ty),*) $(-> $result:ty)?;)* })*) => {
        pub struct Functions {
            $($(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*)*
        }

        fn load() -> Result<Functions, libloading::Error> {
            // SAFETY: the types are those of the libraries' headers, and neither is ever unloaded.
            unsafe {
                $(
                    let library = &*Box::leak(Box::new(Library::new($library)?));
                    $(let $name = *library.get(stringify!($name).as_bytes())?;)*
                )*
                Ok(Functions { $($($name,)*)* })
            }
        }
    };
}

functions! {
    "libibverbs.so.1" {
        ibv_query_device(*mut Context, *mut DeviceAttributes) -> c_int;
        ibv_query_port(*mut Context, u8, *mut PortAttributes) -> c_int;
        ibv_get_async_event(*mut Context, *mut AsyncEvent) -> c_int;
        ibv_ack_async_event(*mut AsyncEvent);
        ibv_alloc_pd(*mut Context) -> *mut Opaque;
        ibv_dealloc_pd(*mut Opaque) -> c_int;
        ibv_reg_mr(*mut Opaque, *mut u8, usize, c_int) -> *mut MemoryRegion;
        ibv_dereg_mr(*mut MemoryRegion) -> c_int;
        ibv_create_comp_channel(*mut Context) -> *mut CompletionChannel;
        ibv_destroy_comp_channel(*mut CompletionChannel) -> c_int;
        ibv_create_cq(*mut Context, c_int, *mut Opaque, *mut CompletionChannel, c_int) -> *mut Opaque;
        ibv_destroy_cq(*mut Opaque) -> c_int;
        ibv_get_cq_event(*mut CompletionChannel, *mut *mut Opaque, *mut *mut Opaque) -> c_int;
        ibv_ack_cq_events(*mut Opaque, u32);
        ibv_create_srq(*mut Opaque, *mut SrqAttributes) -> *mut Opaque;
        ibv_destroy_srq(*mut Opaque) -> c_int;
        ibv_modify_qp(*mut Pair, *mut PairChange, c_int) -> c_int;
    }
    "librdmacm.so.1" {
        rdma_create_event_channel() -> *mut c_int;
        rdma_destroy_event_channel(*mut c_int);
        rdma_get_cm_event(*mut c_int, *mut *mut Event) -> c_int;
        rdma_ack_cm_event(*mut Event) -> c_int;
        rdma_get_devices(*mut c_int) -> *mut *mut Context;
        rdma_free_devices(*mut *mut Context);
        rdma_create_id(*mut c_int, *mut *mut Id, u64, c_int) -> c_int;
        rdma_destroy_id(*mut Id) -> c_int;
        rdma_set_option(*mut Id, c_int, c_int, *const u8, usize) -> c_int;
        rdma_bind_addr(*mut Id, *const libc::sockaddr) -> c_int;
        rdma_listen(*mut Id, c_int) -> c_int;
        rdma_resolve_addr(*mut Id, *const libc::sockaddr, *const libc::sockaddr, c_int) -> c_int;
        rdma_resolve_route(*mut Id, c_int) -> c_int;
        rdma_create_qp(*mut Id, *mut Opaque, *mut PairAttributes) -> c_int;
        rdma_destroy_qp(*mut Id);
        rdma_connect(*mut Id, *mut ConnectionParameters) -> c_int;
        rdma_accept(*mut Id, *mut ConnectionParameters) -> c_int;
        rdma_reject(*mut Id, *const u8, u8) -> c_int;
        rdma_disconnect(*mut Id) -> c_int;
    }
}

static LOADED: OnceLock<Functions> = OnceLock::new();

/// It is tried again each time, as the libraries may be installed meanwhile.
pub fn try_functions() -> Result<&'static Functions, String> {
    if LOADED.get().is_none() {
        let advice = "install libibverbs, librdmacm and the device's provider";
        let _ = LOADED.set(load().map_err(|error| format!("rdma-core is missing ({error}): {advice}"))?);
    }
    Ok(functions())
}

/// For those who hold something that the libraries have made.
pub fn functions() -> &'static Functions {
    LOADED.get().expect("the libraries have been loaded")
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::mem::offset_of;
    use std::process::{Command, Stdio};

    use super::*;
    use crate::rdma::system::EventKind;
    use crate::rdma::verbs::{Failure, Opcode, Piece};

    macro_rules! offsets {
        ($($ours:ty = $theirs:literal { $($field:ident: $name:literal),* })*) => {
            [$($((format!("offsetof(struct {}, {})", $theirs, $name), offset_of!($ours, $field)),)*)*]
        };
    }

    fn facts() -> Vec<(String, usize)> {
        let mut facts = Vec::from(offsets! {
            Device = "ibv_device" { transport: "transport_type", name: "name" }
            Context = "ibv_context" {
                poll_cq: "ops.poll_cq", req_notify_cq: "ops.req_notify_cq", post_srq_recv: "ops.post_srq_recv",
                post_send: "ops.post_send", post_recv: "ops.post_recv", async_fd: "async_fd"
            }
            DeviceAttributes = "ibv_device_attr" {
                max_mr_size: "max_mr_size", vendor: "vendor_id", max_qp_wr: "max_qp_wr",
                flags: "device_cap_flags", max_sge: "max_sge",
                max_sge_rd: "max_sge_rd", max_cqe: "max_cqe", max_qp_rd_atom: "max_qp_rd_atom",
                max_qp_init_rd_atom: "max_qp_init_rd_atom", max_srq: "max_srq", max_srq_wr: "max_srq_wr",
                max_srq_sge: "max_srq_sge"
            }
            PortAttributes = "ibv_port_attr" { max_mtu: "max_mtu", active_mtu: "active_mtu", link_layer: "link_layer" }
            MemoryRegion = "ibv_mr" { lkey: "lkey", rkey: "rkey" }
            CompletionChannel = "ibv_comp_channel" { fd: "fd" }
            SrqAttributes = "ibv_srq_init_attr" { max_wr: "attr.max_wr", max_sge: "attr.max_sge" }
            PairAttributes = "ibv_qp_init_attr" {
                send_cq: "send_cq", recv_cq: "recv_cq", srq: "srq", max_send_wr: "cap.max_send_wr",
                max_recv_wr: "cap.max_recv_wr", max_send_sge: "cap.max_send_sge", max_recv_sge: "cap.max_recv_sge",
                max_inline_data: "cap.max_inline_data", kind: "qp_type", signals_all: "sq_sig_all"
            }
            PairChange = "ibv_qp_attr" { state: "qp_state", min_rnr_timer: "min_rnr_timer" }
            Pair = "ibv_qp" { own_context: "qp_context", number: "qp_num" }
            AsyncEvent = "ibv_async_event" { kind: "event_type" }
            Id = "rdma_cm_id" {
                context: "context", qp: "qp", source: "route.addr.src_addr", destination: "route.addr.dst_addr",
                source_gid: "route.addr.addr.ibaddr.sgid", port: "port_num"
            }
            ConnectionParameters = "rdma_conn_param" {
                private_data_len: "private_data_len", responder_resources: "responder_resources",
                initiator_depth: "initiator_depth", retry_count: "retry_count", rnr_retry_count: "rnr_retry_count"
            }
            Event = "rdma_cm_event" { listen_id: "listen_id", kind: "event", status: "status", parameters: "param" }
            Piece = "ibv_sge" { len: "length", key: "lkey" }
            SendRequest = "ibv_send_wr" {
                next: "next", pieces: "sg_list", count: "num_sge", opcode: "opcode", flags: "send_flags",
                key_to_invalidate: "invalidate_rkey", remote_address: "wr.rdma.remote_addr", remote_key: "wr.rdma.rkey"
            }
            ReceiveRequest = "ibv_recv_wr" { next: "next", pieces: "sg_list", count: "num_sge" }
            Completion = "ibv_wc" { status: "status", len: "byte_len", pair: "qp_num" }
        });
        let sizes = [
            ("ibv_device_attr", size_of::<DeviceAttributes>()),
            ("ibv_qp_init_attr", size_of::<PairAttributes>()),
            ("ibv_qp_attr", size_of::<PairChange>()),
            ("ibv_async_event", size_of::<AsyncEvent>()),
            ("rdma_conn_param", size_of::<ConnectionParameters>()),
            ("ibv_send_wr", size_of::<SendRequest>()),
            ("ibv_wc", size_of::<Completion>()),
        ];
        facts.extend(sizes.map(|(name, size)| (format!("sizeof(struct {name})"), size)));
        let values = [
            ("IBV_TRANSPORT_IWARP", TRANSPORT_IWARP as u32),
            ("IBV_DEVICE_MEM_MGT_EXTENSIONS", MEM_MGT_EXTENSIONS),
            ("IBV_PORT_ACTIVE", PORT_ACTIVE),
            ("IBV_LINK_LAYER_ETHERNET", LINK_LAYER_ETHERNET.into()),
            ("IBV_ACCESS_LOCAL_WRITE", LOCAL_WRITE as u32),
            ("IBV_ACCESS_REMOTE_WRITE", REMOTE_WRITE as u32),
            ("IBV_ACCESS_REMOTE_READ", REMOTE_READ as u32),
            ("IBV_QPT_RC", RELIABLE_CONNECTED),
            ("IBV_QP_STATE", CHANGE_STATE as u32),
            ("IBV_QP_MIN_RNR_TIMER", CHANGE_RNR_TIMER as u32),
            ("IBV_QPS_ERR", STATE_ERROR),
            ("RDMA_PS_TCP", PORT_SPACE_TCP as u32),
            ("IBV_EVENT_QP_FATAL", PAIR_EVENTS[0]),
            ("IBV_EVENT_QP_REQ_ERR", PAIR_EVENTS[1]),
            ("IBV_EVENT_QP_ACCESS_ERR", PAIR_EVENTS[2]),
            ("IBV_EVENT_QP_LAST_WQE_REACHED", LAST_RECEIVE_EVENT),
            ("IBV_EVENT_CQ_ERR", DEVICE_EVENTS[0]),
            ("IBV_EVENT_DEVICE_FATAL", DEVICE_EVENTS[1]),
            ("IBV_EVENT_SRQ_ERR", DEVICE_EVENTS[2]),
            ("IBV_WR_RDMA_WRITE", Opcode::Write as u32),
            ("IBV_WR_SEND", Opcode::Send as u32),
            ("IBV_WR_RDMA_READ", Opcode::Read as u32),
            ("IBV_WR_SEND_WITH_INV", Opcode::SendAndInvalidate as u32),
            ("IBV_SEND_SIGNALED", SendRequest::SIGNALLED),
            ("IBV_SEND_INLINE", SendRequest::INLINE),
            ("IBV_WC_LOC_LEN_ERR", Failure::TOO_LONG.0),
            ("IBV_WC_WR_FLUSH_ERR", Failure::FLUSHED.0),
            ("IBV_WC_REM_ACCESS_ERR", Failure::REMOTE_ACCESS.0),
            ("IBV_WC_RETRY_EXC_ERR", Failure::NO_ANSWER.0),
            ("RDMA_CM_EVENT_ADDR_RESOLVED", EventKind::ADDRESS_RESOLVED.0),
            ("RDMA_CM_EVENT_ROUTE_RESOLVED", EventKind::ROUTE_RESOLVED.0),
            ("RDMA_CM_EVENT_CONNECT_REQUEST", EventKind::REQUEST.0),
            ("RDMA_CM_EVENT_REJECTED", EventKind::REJECTED.0),
            ("RDMA_CM_EVENT_ESTABLISHED", EventKind::ESTABLISHED.0),
            ("RDMA_CM_EVENT_DISCONNECTED", EventKind::DISCONNECTED.0),
            ("RDMA_CM_EVENT_DEVICE_REMOVAL", EventKind::DEVICE_REMOVAL.0),
        ];
        facts.extend(values.map(|(name, value)| (name.to_owned(), value as usize)));
        facts
    }

    #[test]
    fn the_layouts_and_values_are_those_of_the_headers() {
        if !std::path::Path::new("/usr/include/rdma/rdma_cma.h").exists() {
            assert_ne!(std::env::var("CI").as_deref(), Ok("true"), "this test needs librdmacm-dev");
            return writeln!(std::io::stderr(), "SKIPPED: a test needs librdmacm-dev").unwrap();
        }
        let mut compiler =
            Command::new("cc").args(["-fsyntax-only", "-xc", "-"]).stdin(Stdio::piped()).spawn().unwrap();
        let mut source = compiler.stdin.take().unwrap();
        writeln!(source, "#include <stddef.h>\n#include <rdma/rdma_cma.h>").unwrap();
        for (theirs, ours) in facts() {
            writeln!(source, "_Static_assert({theirs} == {ours}, \"{theirs}\");").unwrap();
        }
        drop(source);
        assert!(compiler.wait().unwrap().success());
    }
}
