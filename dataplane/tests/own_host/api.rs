//! The public API, as `docs/stability.md` promises it. This file uses nothing else of ours, and names each item
//! with its type. Add to it, and change nothing in it: users' programs are written like it.

use std::error::Error as StdError;
use std::fmt::Debug;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use shunt_dataplane::host::{
    self, Buffer, Completion, Controller, DhchapKey, Digests, Discovery, Error, Failure, Host, Link,
    Namespace, Nqn, NqnError, Op, Options, ProtocolError, RawCommand, Record, Refusal, Refused, Status,
    Subsystem, TlsIdentity, TlsKey, XdpOptions,
};

const DHCHAP_KEY: &str = "DHHC-1:00:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:";
const TLS_KEY: &str = "NVMeTLSkey-1:01:q+X+V4cdlwHyRTUy2Qm9O9ITYsZohmcWiGpfnRd8plEQYYsC:";

/// A buffer needs these two methods, and no more.
struct Own;

impl Buffer for Own {
    fn bytes(&self) -> &[u8] {
        &[]
    }

    fn store(&mut self, _: usize, _: &[u8]) {}
}

type Dial<T> = fn(Link, SocketAddr, &Options) -> Result<T, Error>;
type Submit<What, B, Tag> = fn(&mut Host<Own>, usize, What, B, Tag) -> Result<(), Refused<B>>;

// The calls.
const _: () = {
    let _: Dial<Discovery> = host::discover;
    let _: Dial<Subsystem> = host::identify;
    let _: Dial<Host> = Host::<Vec<u8>>::connect;
    let _: Dial<Host<Box<[u8]>>> = Host::connect;
    let _: Dial<Host<&mut [u8]>> = Host::connect;
    let _: fn(&Host) -> &Controller = Host::controller;
    let _: fn(&Host) -> &Namespace = Host::namespace;
    let _: fn(&Host) -> u64 = Host::reconnections;
    let _: Submit<Op, Own, u64> = Host::submit;
    let _: Submit<u64, [Own; 2], [u64; 2]> = Host::submit_compare_and_write;
    let _: fn(&mut Host) = Host::send;
    let _: fn(&mut Host) -> Result<usize, Error> = Host::poll;
    let _: fn(&mut Host, Duration) -> Result<usize, Error> = Host::wait;
    let _: fn(&mut Host<Own>) -> Option<Completion<Own>> = Host::completion;
    let _: fn(&mut Host) -> Result<(), Error> = Host::shut_down;
    let _: [fn() -> Link; 2] = [Link::kernel, Link::rdma];
    let _: fn(&XdpOptions, usize) -> Result<Vec<Link>, Error> = Link::xdp;
    let _: fn(&str, IpAddr, u8) -> XdpOptions = XdpOptions::new;
    let _: fn(Nqn, [u8; 16], Nqn) -> Options = Options::new;
    let _: fn(u8) -> RawCommand = RawCommand::new;
    let _: fn() -> Nqn = Nqn::discovery;
    let _: fn([u8; 16]) -> Nqn = Nqn::of_host_id;
    let _: fn(&Nqn) -> bool = Nqn::is_discovery;
    let _: fn(&Nqn) -> &str = Nqn::as_str;
    let _: fn(u16) -> Status = Status::from_wire;
    let _: fn(Status) -> u16 = Status::to_wire;
    let _: [fn(Status) -> Status; 2] = [Status::code, Status::dnr];
    let _: [fn(Status) -> bool; 3] = [Status::is_success, Status::is_media_error, Status::has_dnr];
};

macro_rules! fields {
    ($($owner:ty { $($($field:ident)+: $kind:ty),+ })*) => {
        $($($(const _: fn($owner) -> $kind = |it| it.$field;)+)+)*
    };
}

fields! {
    Options {
        host subsystem: Nqn, host_id: [u8; 16], nsid: Option<u32>, io_queues depth: u16, digests: Digests,
        sq_flow_control tls_key_compat: bool, keep_alive_ms timeout_ms reconnect_ms: u32, retries: u8,
        dhchap_key dhchap_ctrl_key: Option<DhchapKey>, tls_key: Option<TlsKey>, tls_identity: TlsIdentity
    }
    XdpOptions { interface: String, address: IpAddr, prefix_len: u8, gateway: Option<IpAddr>, vlan: Option<u16> }
    RawCommand { opcode: u8, nsid cdw2 cdw3 cdw10 cdw11 cdw12 cdw13 cdw14 cdw15: u32 }
    Completion<Own> { tag: u64, queue: usize, buffer: Own, result: Result<u64, Failure> }
    Refused<Own> { reason: Refusal, buffer: Own }
    Subsystem { controller: Controller, namespaces: Vec<Namespace> }
    Controller {
        id io_queues max_depth: u16, model serial firmware version: String, max_transfer max_in_capsule: u32,
        volatile_cache: bool, commands: Vec<&'static str>
    }
    Namespace {
        nsid block_size: u32, blocks: u64, metadata_size: u16, read_only: bool, uuid nguid: Option<[u8; 16]>,
        eui64: Option<[u8; 8]>
    }
    Discovery { generation: u64, records: Vec<Record> }
    Record { kind transport: &'static str, nqn address service: String, port_id: u16, needs_secure_channel: bool }
}

// The variants.
const _: () = {
    let (lba, blocks) = (0u64, 0u32);
    let _ = [Op::Read { lba }, Op::Write { lba, fua: true }, Op::Compare { lba }, Op::Flush];
    let _ = [Op::Trim { lba, blocks }, Op::WriteZeroes { lba, blocks }];
    let _: fn(RawCommand) -> Op = Op::Raw;
    let _ = [Failure::Status(Status::SUCCESS), Failure::Interrupted];
    let _ = [Refusal::Full, Refusal::Invalid(""), Refusal::Ended];
    let _ = [TlsIdentity::V0, TlsIdentity::V1];
    let _ = [NqnError::TooLong(0usize), NqnError::Character(' '), NqnError::Form];
    let _: [fn(String) -> Error; 4] = [Error::Setup, Error::Connection, Error::Tls, Error::Authentication];
    let _: [fn(&'static str) -> Error; 2] = [Error::TimedOut, Error::Unsupported];
    let _: fn(ProtocolError) -> Error = Error::Protocol;
    let _: fn(&'static str, Status) -> Error = |step, status| Error::Failed { step, status };
    let _: fn() -> [Error; 5] = || {
        [Error::Closed, Error::ControllerFatal, Error::NoNamespace, Error::NamespaceChanged, Error::ShutDown]
    };
};

// The traits.
const _: () = {
    const fn is_debug<T: Debug>() {}
    const fn is_sent<T: Debug + Send>() {}
    const fn is_shared<T: Clone + Debug + Send + Sync>() {}
    const fn is_value<T: Clone + Debug + Eq + Send + Sync>() {}
    const fn is_copied<T: Copy + Debug + Eq + Send + Sync>() {}
    const fn is_error<T: StdError + Send + Sync + 'static>() {}
    const fn is_key<T: Ord + std::hash::Hash + std::fmt::Display>() {}
    is_debug::<(Host<Own>, Completion<Vec<u8>>)>();
    is_sent::<Link>();
    is_shared::<(Options, DhchapKey, TlsKey)>();
    is_value::<(Nqn, XdpOptions, Subsystem, Controller, Namespace, Discovery, Record, Error, ProtocolError)>(
    );
    is_copied::<(Op, RawCommand, Digests, TlsIdentity, Status, Failure, Refusal, NqnError)>();
    is_error::<Error>();
    is_error::<ProtocolError>();
    is_error::<Failure>();
    is_error::<Refusal>();
    is_error::<Refused<Own>>();
    is_error::<NqnError>();
    is_key::<Nqn>();
};

#[test]
fn the_defaults_stay() {
    let name: Result<Nqn, NqnError> = "nqn.2026-12.org.example:me".parse();
    let it = Options::new(name.unwrap(), [1; 16], Nqn::discovery());
    assert_eq!((it.nsid, it.io_queues, it.depth, it.retries), (None, 1, 32, 4));
    assert_eq!([it.digests, Digests::default()], [Digests { header: false, data: false }; 2]);
    assert_eq!((it.keep_alive_ms, it.timeout_ms, it.reconnect_ms), (10_000, 30_000, 600_000));
    assert_eq!((it.sq_flow_control, it.tls_identity, it.tls_key_compat), (true, TlsIdentity::V1, false));
    assert!(it.dhchap_key.is_none() && it.dhchap_ctrl_key.is_none() && it.tls_key.is_none());
}

#[test]
fn a_key_is_parsed_from_its_files_text_and_never_shown() {
    let keys: (DhchapKey, TlsKey) =
        (format!("{DHCHAP_KEY}\n").parse().unwrap(), format!("{TLS_KEY}\n").parse().unwrap());
    assert_eq!(format!("{keys:?}").matches("Secret(..)").count(), 2);
    let mistakes = [TLS_KEY.parse::<DhchapKey>().unwrap_err(), DHCHAP_KEY.parse::<TlsKey>().unwrap_err()];
    assert!(mistakes.iter().all(|error| matches!(error, Error::Setup(why) if why.contains("begins with"))));
}

#[test]
fn each_status_keeps_its_name() {
    macro_rules! check {
        ($($name:ident $code:literal)*) => { $(assert_eq!(Status::$name.to_wire() >> 1, $code);)* };
    }
    check! {
        SUCCESS 0x000 INVALID_OPCODE 0x001 INVALID_FIELD 0x002 COMMAND_ID_CONFLICT 0x003
        DATA_TRANSFER_ERROR 0x004 INTERNAL_ERROR 0x006 ABORT_REQUESTED 0x007 ABORTED_SQ_DELETION 0x008
        ABORTED_FAILED_FUSED 0x009 ABORTED_MISSING_FUSED 0x00a INVALID_NAMESPACE 0x00b
        COMMAND_SEQUENCE_ERROR 0x00c INVALID_SGL_SEGMENT 0x00d INVALID_SGL_COUNT 0x00e
        DATA_SGL_LENGTH_INVALID 0x00f SGL_TYPE_INVALID 0x011 PRP_OFFSET_INVALID 0x013
        ATOMIC_WRITE_UNIT_EXCEEDED 0x014 SGL_OFFSET_INVALID 0x016 HOST_ID_INCONSISTENT_FORMAT 0x018
        KEEP_ALIVE_EXPIRED 0x019 KEEP_ALIVE_TIMEOUT_INVALID 0x01a ABORTED_PREEMPT 0x01b
        SGL_GRANULARITY_INVALID 0x01e NAMESPACE_WRITE_PROTECTED 0x020 COMMAND_INTERRUPTED 0x021
        TRANSIENT_TRANSPORT_ERROR 0x022 HOST_ID_NOT_INITIALIZED 0x027 LBA_OUT_OF_RANGE 0x080
        CAPACITY_EXCEEDED 0x081 NAMESPACE_NOT_READY 0x082 RESERVATION_CONFLICT 0x083
        COMPLETION_QUEUE_INVALID 0x100 INVALID_QUEUE_ID 0x101 INVALID_QUEUE_SIZE 0x102
        ASYNC_EVENT_LIMIT_EXCEEDED 0x105 INVALID_LOG_PAGE 0x109 FEATURE_NOT_SAVEABLE 0x10d
        FEATURE_NOT_CHANGEABLE 0x10e FEATURE_NOT_NAMESPACE_SPECIFIC 0x10f CONNECT_INCOMPATIBLE_FORMAT 0x180
        CONNECT_CONTROLLER_BUSY 0x181 CONNECT_INVALID_PARAMETERS 0x182 SIZE_LIMIT_EXCEEDED 0x183
        CONNECT_INVALID_HOST 0x184 OVERLAPPING_RANGE 0x187 AUTHENTICATION_REQUIRED 0x191 WRITE_FAULT 0x280
        UNRECOVERED_READ_ERROR 0x281 COMPARE_FAILURE 0x285 INTERNAL_PATH_ERROR 0x300
        ANA_PERSISTENT_LOSS 0x301 ANA_INACCESSIBLE 0x302 ANA_TRANSITION 0x303
    }
}
