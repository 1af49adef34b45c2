//! Drives that are known to depart from the specification, as the drivers of Linux and SPDK have found.

use crate::{MILLISECOND, SECOND};

/// A PCI function's vendor and device.
pub type PciId = (u16, u16);

#[derive(Clone, Copy)]
pub(crate) struct Quirks {
    /// How long it must be left alone after the kernel has reset the PCI function.
    pub rest_after_opening: u64,
    /// How long no register may be read after CC.EN has been cleared.
    pub rest_after_disabling: u64,
    /// It offers the command, and hangs on it, fails it or gets it wrong.
    pub broken_write_zeroes: bool,
    /// It needs more alignment of them than it says.
    pub broken_sgls: bool,
    /// It heeds a queue's priority even in plain round robin, where zero means urgent.
    pub needs_medium_priority: bool,
    /// For an MQES of zero, which no drive may have.
    pub least_mqes: u16,
}

impl Quirks {
    pub fn of(id: PciId) -> Self {
        let slow_to_disable = matches!(
            id,
            (0x144d, 0xa821 | 0xa822 | 0xa826) // Samsung PM1725 and its kin
                | (0x1bb1, 0x0100) // Seagate Nytro
                | (0x1c58, 0x0003 | 0x0023) // HGST and WDC Ultrastar
                | (0x1c5f, 0x0540) // Memblaze PBlaze4
        );
        let broken_write_zeroes = matches!(
            id,
            (0x144d, 0xa809 | 0xa80b | 0xa822) // Samsung, with the PM9B1 and PM1725a
                | (0x15b7, 0x2001) // SanDisk Skyhawk
                | (0x1987, 0x5019 | 0x5021) // Phison E19 and E21
                | (0x1c5c, 0x1504 | 0x1d59) // SK hynix PC400 and BC901
                | (0x1cc4, 0x6302 | 0x6303) // UMIS
                | (0x1d97, 0x2263) // SPCC
                | (0x2646, 0x5016 | 0x5018 | 0x501a | 0x501b | 0x501e | 0x502f) // Kingston
                | INTEL_600P
        );
        Self {
            rest_after_opening: if id == INTEL_P3520 { 2 * SECOND } else { 0 },
            rest_after_disabling: if slow_to_disable { 2500 * MILLISECOND } else { 0 },
            broken_write_zeroes,
            broken_sgls: id.0 == HUAWEI,
            needs_medium_priority: id == INTEL_600P,
            least_mqes: if matches!(id, (0x144d, 0xa821 | 0xa822)) { 63 } else { 0 },
        }
    }
}

const HUAWEI: u16 = 0x19e5;
const INTEL_600P: PciId = (0x8086, 0xf1a5);
/// The P3700 and the P4500 need a rest too, which the kernel gives them.
const INTEL_P3520: PciId = (0x8086, 0x0a53);
