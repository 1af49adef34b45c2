//! A controller's registers, which a fabric calls properties.

/// Byte offsets. CAP, ASQ and ACQ are 64 bits wide, the rest 32.
pub mod offset {
    pub const CAP: u32 = 0x00;
    pub const VS: u32 = 0x08;
    pub const INTMS: u32 = 0x0c;
    pub const CC: u32 = 0x14;
    pub const CSTS: u32 = 0x1c;
    pub const AQA: u32 = 0x24;
    pub const ASQ: u32 = 0x28;
    pub const ACQ: u32 = 0x30;
    pub const CRTO: u32 = 0x68;
    pub const DOORBELLS: u32 = 0x1000;
}

/// Defines a getter and a `with_` setter for each field of a register, given its lowest bit and its width.
macro_rules! fields {
    ($register:ident($raw:ty) {
        $($(#[$doc:meta])* $get:ident, $with:ident: $kind:ty = $shift:literal, $width:literal;)*
    } flags {
        $($(#[$flag_doc:meta])* $is:ident, $with_flag:ident = $bit:literal;)*
    }) => {
        impl $register {
            $(
                $(#[$doc])*
                pub const fn $get(self) -> $kind {
                    ((self.0 >> $shift) & ((1 << $width) - 1)) as $kind
                }

                pub const fn $with(self, value: $kind) -> Self {
                    let mask: $raw = ((1 << $width) - 1) << $shift;
                    Self(self.0 & !mask | ((value as $raw) << $shift) & mask)
                }
            )*
            $(
                $(#[$flag_doc])*
                pub const fn $is(self) -> bool {
                    self.0 & (1 << $bit) != 0
                }

                pub const fn $with_flag(self, on: bool) -> Self {
                    Self(self.0 & !(1 << $bit) | (on as $raw) << $bit)
                }
            )*
        }
    };
}

/// Controller Capabilities.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cap(pub u64);

fields!(Cap(u64) {
    /// The entries in the largest I/O queue, less one.
    mqes, with_mqes: u16 = 0, 16;
    /// The longest wait for CSTS.RDY to change, in units of 500 ms.
    timeout, with_timeout: u8 = 24, 8;
    /// Doorbells lie `4 << dstrd` bytes apart.
    dstrd, with_dstrd: u8 = 32, 4;
    /// The smallest page is `4096 << mpsmin` bytes.
    mpsmin, with_mpsmin: u8 = 48, 4;
    mpsmax, with_mpsmax: u8 = 52, 4;
} flags {
    contiguous_queues, with_contiguous_queues = 16;
    nvm_command_set, with_nvm_command_set = 37;
    io_command_sets, with_io_command_sets = 43;
    /// CRMS.CRWMS: the CRTO register holds the wait for a controller that is ready with its media.
    ready_with_media, with_ready_with_media = 59;
});

/// Controller Configuration.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cc(pub u32);

fields!(Cc(u32) {
    css, with_css: u8 = 4, 3;
    /// A page is `4096 << mps` bytes.
    mps, with_mps: u8 = 7, 4;
    ams, with_ams: u8 = 11, 3;
    shn, with_shn: u8 = 14, 2;
    iosqes, with_iosqes: u8 = 16, 4;
    iocqes, with_iocqes: u8 = 20, 4;
} flags {
    enabled, with_enabled = 0;
});

impl Cc {
    pub const CSS_NVM: u8 = 0b000;
    pub const SHN_NORMAL: u8 = 0b01;
    pub const SHN_ABRUPT: u8 = 0b10;
    /// The sizes of the queue entries, as powers of two.
    pub const IOSQES: u8 = 6;
    pub const IOCQES: u8 = 4;
}

/// Controller Status.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Csts(pub u32);

fields!(Csts(u32) {
    shst, with_shst: u8 = 2, 2;
} flags {
    ready, with_ready = 0;
    fatal, with_fatal = 1;
});

impl Csts {
    pub const SHST_OCCURRING: u8 = 0b01;
    pub const SHST_COMPLETE: u8 = 0b10;
}

/// The version of the specification that a controller follows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Vs(pub u32);

impl Vs {
    pub const fn new(major: u16, minor: u8, tertiary: u8) -> Self {
        Self((major as u32) << 16 | (minor as u32) << 8 | tertiary as u32)
    }
}

impl core::fmt::Display for Vs {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        write!(f, "{}.{}.{}", self.0 >> 16, (self.0 >> 8) as u8, self.0 as u8)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_sit_where_the_specification_puts_them() {
        let cc = Cc(0).with_iosqes(Cc::IOSQES).with_iocqes(Cc::IOCQES).with_enabled(true);
        assert_eq!(cc, Cc(0x0046_0001));
        assert_eq!(cc.with_shn(Cc::SHN_NORMAL).with_enabled(false), Cc(0x0046_4000));

        let cap = Cap(0x0040_0820_0f01_07ff);
        assert_eq!((cap.mqes(), cap.timeout(), cap.dstrd(), cap.mpsmin(), cap.mpsmax()), (2047, 15, 0, 0, 4));
        assert!(cap.contiguous_queues() && cap.nvm_command_set() && cap.io_command_sets());

        assert_eq!(Csts(0).with_ready(true).with_shst(Csts::SHST_COMPLETE), Csts(9));
        assert_eq!(Vs::new(1, 4, 0), Vs(0x0001_0400));
    }
}
