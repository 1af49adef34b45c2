//! What a NIC's driver says that it can do, and how much of that is safe to use.

use std::io;
use std::path::Path;

use super::socket::{self, XDP_HEADROOM};
use super::{Nic, ONE_FRAME_MTU, XdpError, bpf, virtio};
use crate::link::{MAX_RECEIVED_PARTS, RECEIVE_OFFSET};

/// `NETDEV_XDP_ACT_XSK_ZEROCOPY`.
const FEATURE_ZERO_COPY: u64 = 1 << 3;
/// NICs are told the size of their buffers in these units.
const BUFFER_UNIT: usize = 128;
const STANDARD_MTU: usize = 1500;

pub(super) struct Driver {
    /// The id of the program that is attached.
    program: Option<u32>,
    /// None where the kernel does not say, as before 6.3 or for a driver without XDP.
    pub(super) zero_copy: Option<bool>,
    /// The most frames to a packet in zero-copy mode.
    pub(super) zero_copy_parts: usize,
    /// A packet that spans frames in zero-copy mode is damaged: the kernel lets the NIC fill each frame to its
    /// end, where it then writes its own list of the parts. Intel's drivers also round that size up.
    overfills_frames: bool,
}

impl Driver {
    pub(super) fn query(nic: &Nic) -> Result<Self, XdpError> {
        let answer =
            bpf::query(nic.index).map_err(XdpError::during(format!("ask {} about XDP", nic.name)))?;
        let (programs, features) =
            ([answer.drv_prog_id, answer.skb_prog_id, answer.hw_prog_id], answer.feature_flags);
        Ok(Self {
            program: programs.into_iter().find(|&id| id != 0),
            zero_copy: (features != 0).then_some(features & FEATURE_ZERO_COPY != 0),
            zero_copy_parts: answer.xdp_zc_max_segs.max(1) as usize,
            overfills_frames: answer.xdp_zc_max_segs > 1 && !socket::kernel_reserves_tailroom(),
        })
    }

    /// The same, but fails if the NIC has a program.
    pub(super) fn vacant(nic: &Nic) -> Result<Self, XdpError> {
        let driver = Self::query(nic)?;
        driver.program.map_or(Ok(driver), |id| Err(XdpError::Occupied { name: nic.name.clone(), id }))
    }

    /// The largest MTU for zero-copy, if there is a limit.
    pub(super) fn zero_copy_mtu(&self) -> Option<usize> {
        (self.zero_copy_parts < MAX_RECEIVED_PARTS || self.overfills_frames).then_some(ONE_FRAME_MTU)
    }

    /// Where the NIC is to put a packet in its frame.
    ///
    /// ice takes packets above its MTU. Where it overfills, it would write one past the end of the frame, unless
    /// what is left of that is whole units. That costs the payload its alignment.
    pub(super) fn zero_copy_offset(&self) -> usize {
        const { assert!(XDP_HEADROOM.is_multiple_of(BUFFER_UNIT)) };
        if self.overfills_frames { XDP_HEADROOM } else { RECEIVE_OFFSET }
    }

    pub(super) fn why_not_zero_copy(&self, name: &str, mtu: usize) -> Option<String> {
        if self.zero_copy == Some(false) {
            Some(format!("the driver of {name} has no zero-copy AF_XDP"))
        } else if self.zero_copy_mtu().is_none_or(|limit| mtu <= limit) {
            virtio::hazard(Path::new("/"), name)
        } else if self.overfills_frames {
            Some(format!(
                "this kernel damages jumbo packets in zero-copy mode on {name}: \
                 update it, or use MTU {ONE_FRAME_MTU}"
            ))
        } else {
            Some(format!("the driver of {name} can do zero-copy at MTU {ONE_FRAME_MTU}, not at {mtu}"))
        }
    }
}

/// A driver gives only an error number, so this adds what may be in the way.
pub(super) fn explain_refusal(nic: &Nic, refusal: &io::Error) -> String {
    let (Nic { name, mtu, .. }, is_unsupported) = (nic, refusal.raw_os_error() == Some(libc::EOPNOTSUPP));
    let mut reason = if *mtu > STANDARD_MTU {
        let limit = if nic.is_jumbo() { format!("{ONE_FRAME_MTU}, or even ") } else { String::new() };
        format!(
            "the driver of {name} refuses XDP at MTU {mtu}: {refusal}; some need MTU {limit}{STANDARD_MTU}"
        )
    } else if is_unsupported {
        format!("the driver of {name} has no XDP as it is set up")
    } else {
        format!("the driver of {name} refuses XDP: {refusal}")
    };
    // ena and gve keep as many queues again for XDP.
    let half = nic.max_queues() / 2;
    if !is_unsupported && (1..nic.queues).contains(&half) {
        reason += &format!("; some can use only {half} of its queues with XDP, which `ethtool -L` sets");
    }
    reason
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::FRAME_SIZE;

    fn driver(zero_copy_parts: usize, overfills_frames: bool) -> Driver {
        Driver { program: None, zero_copy: Some(true), zero_copy_parts, overfills_frames }
    }

    #[test]
    fn jumbo_packets_are_zero_copy_only_where_they_arrive_whole() {
        assert_eq!(driver(8, false).why_not_zero_copy("test0", 9000), None);
        for (driver, cause) in [
            (driver(8, true), "this kernel"),
            (driver(1, false), "the driver"),
            (driver(2, false), "the driver"),
        ] {
            assert!(driver.why_not_zero_copy("test0", 3001).unwrap().starts_with(cause));
            assert_eq!(driver.why_not_zero_copy("test0", 3000), None);
        }
    }

    #[test]
    fn a_buffer_whose_size_is_rounded_up_ends_within_its_frame() {
        let offset = driver(8, true).zero_copy_offset();
        assert!(offset + (FRAME_SIZE - offset).next_multiple_of(128) <= FRAME_SIZE);
        assert_eq!(driver(8, false).zero_copy_offset() % 4, 2);
    }
}
