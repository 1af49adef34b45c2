//! The data structures that Identify returns. Fields carry the specification's own abbreviations.

use core::mem::offset_of;

use zerocopy::little_endian::{U16, U32, U64, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The size of every Identify data structure.
pub const SIZE: usize = 4096;

/// Which structure an Identify command asks for: the low byte of dword 10.
pub mod cns {
    pub const NAMESPACE: u8 = 0x00;
    pub const CONTROLLER: u8 = 0x01;
    pub const ACTIVE_NAMESPACES: u8 = 0x02;
    pub const NAMESPACE_DESCRIPTORS: u8 = 0x03;
    pub const COMMAND_SET_NAMESPACE: u8 = 0x05;
    pub const COMMAND_SET_CONTROLLER: u8 = 0x06;
    pub const COMMAND_SET_ACTIVE_NAMESPACES: u8 = 0x07;
    pub const INDEPENDENT_NAMESPACE: u8 = 0x08;
}

/// The NVM command set's identifier (CSI), found in the top byte of Identify's dword 11.
pub const CSI_NVM: u8 = 0;

/// Types in the namespace descriptor list. An entry is a type, a length, two reserved bytes and the value.
pub mod descriptor {
    pub const EUI64: u8 = 1;
    pub const NGUID: u8 = 2;
    pub const UUID: u8 = 3;
    pub const CSI: u8 = 4;
}

/// CNS 01h.
#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Controller {
    pub vid: U16,
    pub ssvid: U16,
    pub sn: [u8; 20],
    pub mn: [u8; 40],
    pub fr: [u8; 8],
    pub rab: u8,
    pub ieee: [u8; 3],
    pub cmic: u8,
    /// The largest transfer, as a power of two of the smallest page; 0 for no limit.
    pub mdts: u8,
    pub cntlid: U16,
    pub ver: U32,
    pub rtd3r: U32,
    /// How long a shutdown takes, in microseconds.
    pub rtd3e: U32,
    pub oaes: U32,
    pub ctratt: U32,
    pub rrls: U16,
    reserved102: [u8; 9],
    pub cntrltype: u8,
    pub fguid: [u8; 16],
    pub crdt: [U16; 3],
    reserved134: [u8; 119],
    pub nvmsr: u8,
    pub vwci: u8,
    pub mec: u8,
    pub oacs: U16,
    pub acl: u8,
    pub aerl: u8,
    pub frmw: u8,
    pub lpa: u8,
    pub elpe: u8,
    pub npss: u8,
    pub avscc: u8,
    pub apsta: u8,
    pub wctemp: U16,
    pub cctemp: U16,
    pub mtfa: U16,
    pub hmpre: U32,
    pub hmmin: U32,
    pub tnvmcap: U128,
    pub unvmcap: U128,
    pub rpmbs: U32,
    pub edstt: U16,
    pub dsto: u8,
    pub fwug: u8,
    /// The keep-alive timer's granularity, in units of 100 ms.
    pub kas: U16,
    pub hctma: U16,
    pub mntmt: U16,
    pub mxtmt: U16,
    pub sanicap: U32,
    pub hmminds: U32,
    pub hmmaxd: U16,
    pub nsetidmax: U16,
    pub endgidmax: U16,
    pub anatt: u8,
    pub anacap: u8,
    pub anagrpmax: U32,
    pub nanagrpid: U32,
    pub pels: U32,
    pub domain_id: U16,
    reserved358: [u8; 10],
    pub megcap: U128,
    reserved384: [u8; 128],
    pub sqes: u8,
    pub cqes: u8,
    pub maxcmd: U16,
    pub nn: U32,
    pub oncs: U16,
    pub fuses: U16,
    pub fna: u8,
    pub vwc: u8,
    pub awun: U16,
    pub awupf: U16,
    pub icsvscc: u8,
    pub nwpc: u8,
    pub acwu: U16,
    pub ocfs: U16,
    pub sgls: U32,
    pub mnan: U32,
    pub maxdna: U128,
    pub maxcna: U32,
    reserved564: [u8; 204],
    pub subnqn: [u8; 256],
    reserved1024: [u8; 768],
    /// The size of an I/O command capsule, in units of 16 bytes.
    pub ioccsz: U32,
    pub iorcsz: U32,
    pub icdoff: U16,
    pub fcatt: u8,
    pub msdbd: u8,
    pub ofcs: U16,
    pub dctype: u8,
    reserved1807: [u8; 241],
    pub psd: [[u8; 32]; 32],
    pub vendor: [u8; 1024],
}

impl Controller {
    pub const CMIC_MULTI_PORT: u8 = 1 << 0;
    pub const CMIC_MULTI_CONTROLLER: u8 = 1 << 1;
    pub const CMIC_ANA: u8 = 1 << 3;
    pub const OAES_NAMESPACE_ATTRIBUTES: u32 = 1 << 8;
    pub const OAES_ANA_CHANGE: u32 = 1 << 11;
    pub const OAES_DISCOVERY_CHANGE: u32 = 1 << 31;
    pub const CTRATT_128_BIT_HOST_ID: u32 = 1 << 0;
    pub const CTRATT_TBKAS: u32 = 1 << 6;
    pub const ANACAP_ALL_STATES: u8 = 0x1f;
    pub const TYPE_IO: u8 = 1;
    pub const TYPE_DISCOVERY: u8 = 2;
    pub const LPA_HEALTH_PER_NAMESPACE: u8 = 1 << 0;
    pub const LPA_COMMAND_EFFECTS: u8 = 1 << 1;
    pub const LPA_EXTENDED_DATA: u8 = 1 << 2;
    pub const ONCS_COMPARE: u16 = 1 << 0;
    pub const ONCS_DATASET_MANAGEMENT: u16 = 1 << 2;
    pub const ONCS_WRITE_ZEROES: u16 = 1 << 3;
    pub const ONCS_SAVE_AND_SELECT: u16 = 1 << 4;
    pub const ONCS_RESERVATIONS: u16 = 1 << 5;
    pub const ONCS_VERIFY: u16 = 1 << 7;
    pub const ONCS_COPY: u16 = 1 << 8;
    pub const FUSES_COMPARE_AND_WRITE: u16 = 1 << 0;
    pub const OCFS_FORMAT_0: u16 = 1 << 0;
    pub const VWC_PRESENT: u8 = 1 << 0;
    pub const VWC_FLUSH_ALL: u8 = 0b11 << 1;
    pub const SGLS_SUPPORT_MASK: u32 = 0b11;
    pub const SGLS_BYTE_ALIGNED: u32 = 0b01;
    pub const SGLS_DWORD_ALIGNED: u32 = 0b10;
    pub const SGLS_KEYED: u32 = 1 << 2;
    pub const SGLS_OFFSET: u32 = 1 << 20;
    pub const SGLS_TRANSPORT: u32 = 1 << 21;
}

/// CNS 00h.
#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Namespace {
    pub nsze: U64,
    pub ncap: U64,
    pub nuse: U64,
    pub nsfeat: u8,
    /// The number of formats, less one.
    pub nlbaf: u8,
    pub flbas: u8,
    pub mc: u8,
    pub dpc: u8,
    pub dps: u8,
    pub nmic: u8,
    pub rescap: u8,
    pub fpi: u8,
    pub dlfeat: u8,
    pub nawun: U16,
    pub nawupf: U16,
    pub nacwu: U16,
    pub nabsn: U16,
    pub nabo: U16,
    pub nabspf: U16,
    pub noiob: U16,
    pub nvmcap: U128,
    pub npwg: U16,
    pub npwa: U16,
    pub npdg: U16,
    pub npda: U16,
    pub nows: U16,
    pub mssrl: U16,
    pub mcl: U32,
    pub msrc: u8,
    reserved81: [u8; 11],
    pub anagrpid: U32,
    reserved96: [u8; 3],
    pub nsattr: u8,
    pub nvmsetid: U16,
    pub endgid: U16,
    pub nguid: [u8; 16],
    pub eui64: [u8; 8],
    pub lbaf: [LbaFormat; 64],
    pub vendor: [u8; 3712],
}

impl Namespace {
    pub const NSFEAT_ATOMICS: u8 = 1 << 1;
    pub const NSFEAT_OPTIMAL_IO: u8 = 1 << 4;
    pub const NMIC_SHARED: u8 = 1 << 0;
    pub const DLFEAT_READ_MASK: u8 = 0b111;
    pub const DLFEAT_READS_ZEROES: u8 = 0b001;
    pub const DLFEAT_WRITE_ZEROES_DEALLOCATES: u8 = 1 << 3;
    pub const NSATTR_WRITE_PROTECTED: u8 = 1 << 0;

    /// The format in use. Its index has two more bits only where there are more than 16 formats.
    pub fn format(&self) -> LbaFormat {
        let high = if self.nlbaf >= 16 { (self.flbas >> 1) & 0x30 } else { 0 };
        self.lbaf[usize::from(high | self.flbas & 0xf)]
    }
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub struct LbaFormat {
    /// Bytes of metadata in each block.
    pub ms: U16,
    /// The block size, as a power of two.
    pub lbads: u8,
    pub rp: u8,
}

/// CNS 06h for the NVM command set. In every field 0 stands for no limit.
#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct NvmController {
    pub vsl: u8,
    /// The largest Write Zeroes, as a power of two of the smallest page.
    pub wzsl: u8,
    pub wusl: u8,
    /// Ranges in one Dataset Management command.
    pub dmrl: u8,
    /// Blocks in one range.
    pub dmrsl: U32,
    /// Blocks in one Dataset Management command.
    pub dmsl: U64,
    reserved16: [u8; 4080],
}

/// CNS 08h: what a namespace is, whatever its command set.
#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct IndependentNamespace {
    pub nsfeat: u8,
    pub nmic: u8,
    pub rescap: u8,
    pub fpi: u8,
    pub anagrpid: U32,
    pub nsattr: u8,
    reserved9: u8,
    pub nvmsetid: U16,
    pub endgid: U16,
    pub nstat: u8,
    reserved15: [u8; 4081],
}

impl IndependentNamespace {
    /// VWCNP.
    pub const NSFEAT_NO_VOLATILE_CACHE: u8 = 1 << 5;
    pub const NSTAT_READY: u8 = 1 << 0;
}

const _: () = {
    assert!(size_of::<Controller>() == SIZE);
    assert!(offset_of!(Controller, mdts) == 77);
    assert!(offset_of!(Controller, cntrltype) == 111);
    assert!(offset_of!(Controller, oacs) == 256);
    assert!(offset_of!(Controller, kas) == 320);
    assert!(offset_of!(Controller, anatt) == 342);
    assert!(offset_of!(Controller, sqes) == 512);
    assert!(offset_of!(Controller, vwc) == 525);
    assert!(offset_of!(Controller, sgls) == 536);
    assert!(offset_of!(Controller, subnqn) == 768);
    assert!(offset_of!(Controller, ioccsz) == 1792);
    assert!(offset_of!(Controller, psd) == 2048);

    assert!(size_of::<Namespace>() == SIZE);
    assert!(offset_of!(Namespace, dlfeat) == 33);
    assert!(offset_of!(Namespace, npwg) == 64);
    assert!(offset_of!(Namespace, anagrpid) == 92);
    assert!(offset_of!(Namespace, nguid) == 104);
    assert!(offset_of!(Namespace, lbaf) == 128);
    assert!(size_of::<LbaFormat>() == 4);

    assert!(size_of::<NvmController>() == SIZE);
    assert!(offset_of!(NvmController, dmsl) == 8);

    assert!(size_of::<IndependentNamespace>() == SIZE);
    assert!(offset_of!(IndependentNamespace, nstat) == 14);
};
