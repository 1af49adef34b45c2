//! A NIC's offloads, by the names that `ethtool -k` knows. Their numbers differ between kernels.

#![allow(unsafe_code)]

use std::io;

use super::sys;

const ETHTOOL_GSTRINGS: u32 = 0x1b;
const ETHTOOL_GSSET_INFO: u32 = 0x37;
const ETHTOOL_GFEATURES: u32 = 0x3a;
const ETHTOOL_SFEATURES: u32 = 0x3b;
const ETH_SS_FEATURES: u32 = 4;
const NAME_WORDS: usize = 8;

#[derive(Clone, Copy)]
pub(super) struct Feature {
    index: usize,
    /// Of 32 features each.
    blocks: usize,
}

impl Feature {
    /// None unless the interface has the feature, and it is on.
    pub fn find_on(interface: &str, name: &str) -> io::Result<Option<Self>> {
        // SAFETY: it answers with a count for each set in the 64-bit mask, which has one.
        let count =
            unsafe { ethtool(interface, &[ETHTOOL_GSSET_INFO, 0, 1 << ETH_SS_FEATURES, 0], 1)? }[0] as usize;
        // The kernel may have left the count out. It would still write every name, whatever room it is told of.
        if count == 0 {
            return Ok(None);
        }
        // SAFETY: it answers with `count` names, a number that is fixed when the kernel is built.
        let names = unsafe {
            ethtool(interface, &[ETHTOOL_GSTRINGS, ETH_SS_FEATURES, count as u32], count * NAME_WORDS)?
        };
        let is_wanted = |words: &[u32]| {
            words.iter().flat_map(|word| word.to_ne_bytes()).take_while(|&byte| byte != 0).eq(name.bytes())
        };
        let Some(index) = names.chunks(NAME_WORDS).position(is_wanted) else { return Ok(None) };
        let feature = Self { index, blocks: count.div_ceil(32) };
        Ok(feature.is_on(interface)?.then_some(feature))
    }

    pub fn set(self, interface: &str, on: bool) -> io::Result<()> {
        // Each block has the features to change, and their values.
        let mut request = [vec![ETHTOOL_SFEATURES, self.blocks as u32], vec![0; 2 * self.blocks]].concat();
        request[2 + self.index / 32 * 2..][..2].copy_from_slice(&[self.bit(), self.bit() * u32::from(on)]);
        // SAFETY: it reads as many blocks as the request says that it has.
        unsafe { ethtool(interface, &request, 0)? };
        if self.is_on(interface)? == on {
            Ok(())
        } else {
            Err(io::Error::other("its driver does not allow that"))
        }
    }

    fn is_on(self, interface: &str) -> io::Result<bool> {
        // SAFETY: it answers with four words for each block asked for. The third has the active features.
        let blocks =
            unsafe { ethtool(interface, &[ETHTOOL_GFEATURES, self.blocks as u32], 4 * self.blocks)? };
        Ok(blocks[self.index / 32 * 4 + 2] & self.bit() != 0)
    }

    fn bit(self) -> u32 {
        1 << (self.index % 32)
    }
}

/// Returns the `room` words behind the request.
///
/// # Safety
/// The kernel reads and writes no further for this request.
unsafe fn ethtool(interface: &str, request: &[u32], room: usize) -> io::Result<Vec<u32>> {
    let mut words = [request, &vec![0; room]].concat();
    // SAFETY: the caller vouches for the length.
    unsafe { sys::ask_interface(interface, libc::SIOCETHTOOL, words.as_mut_ptr().cast())? };
    Ok(words.split_off(request.len()))
}
