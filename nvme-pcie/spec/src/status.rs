//! Completion status codes.

use core::fmt;

/// A completion's status field: code in bits 7:0, code type in 10:8, Do Not Retry in 14.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Status(u16);

const CODE_MASK: u16 = 0x7ff;
const DO_NOT_RETRY: u16 = 1 << 14;

impl Status {
    /// Reads the last word of a completion, dropping the phase tag.
    #[inline]
    pub const fn from_wire(word: u16) -> Self {
        Self(word >> 1)
    }

    /// The last word of a completion, with the phase tag clear.
    #[inline]
    pub const fn to_wire(self) -> u16 {
        self.0 << 1
    }

    #[inline]
    pub const fn is_success(self) -> bool {
        self.0 & CODE_MASK == 0
    }

    /// Whether its code type is that of media and data integrity errors.
    #[inline]
    pub const fn is_media_error(self) -> bool {
        (self.0 & CODE_MASK) >> 8 == 2
    }

    /// The same status, telling the host not to retry.
    #[inline]
    pub const fn dnr(self) -> Self {
        Self(self.0 | DO_NOT_RETRY)
    }

    #[inline]
    pub const fn has_dnr(self) -> bool {
        self.0 & DO_NOT_RETRY != 0
    }

    /// The code and its type alone, to compare with the constants.
    #[inline]
    pub const fn code(self) -> Self {
        Self(self.0 & CODE_MASK)
    }
}

macro_rules! status_codes {
    ($($code:literal $name:ident $text:literal,)*) => {
        impl Status {
            $(#[doc = concat!(stringify!($code), ": ", $text, ".")] pub const $name: Self = Self($code);)*

            fn text(self) -> &'static str {
                match self.0 & CODE_MASK {
                    $($code => $text,)*
                    _ => "unknown status",
                }
            }
        }
    };
}

status_codes! {
    0x000 SUCCESS "success",
    0x001 INVALID_OPCODE "invalid opcode",
    0x002 INVALID_FIELD "invalid field in command",
    0x003 COMMAND_ID_CONFLICT "command id conflict",
    0x004 DATA_TRANSFER_ERROR "data transfer error",
    0x006 INTERNAL_ERROR "internal error",
    0x007 ABORT_REQUESTED "command abort requested",
    0x008 ABORTED_SQ_DELETION "command aborted by queue deletion",
    0x009 ABORTED_FAILED_FUSED "command aborted as its fused command failed",
    0x00a ABORTED_MISSING_FUSED "command aborted as its fused command is missing",
    0x00b INVALID_NAMESPACE "invalid namespace or format",
    0x00c COMMAND_SEQUENCE_ERROR "command sequence error",
    0x00d INVALID_SGL_SEGMENT "invalid SGL segment descriptor",
    0x00e INVALID_SGL_COUNT "invalid number of SGL descriptors",
    0x00f DATA_SGL_LENGTH_INVALID "data SGL length invalid",
    0x011 SGL_TYPE_INVALID "SGL descriptor type invalid",
    0x013 PRP_OFFSET_INVALID "PRP offset invalid",
    0x014 ATOMIC_WRITE_UNIT_EXCEEDED "atomic write unit exceeded",
    0x016 SGL_OFFSET_INVALID "SGL offset invalid",
    0x018 HOST_ID_INCONSISTENT_FORMAT "host identifier inconsistent format",
    0x019 KEEP_ALIVE_EXPIRED "keep alive timer expired",
    0x01a KEEP_ALIVE_TIMEOUT_INVALID "keep alive timeout invalid",
    0x01b ABORTED_PREEMPT "command aborted by preempt and abort",
    0x01e SGL_GRANULARITY_INVALID "SGL data block granularity invalid",
    0x020 NAMESPACE_WRITE_PROTECTED "namespace is write protected",
    0x021 COMMAND_INTERRUPTED "command interrupted",
    0x022 TRANSIENT_TRANSPORT_ERROR "transient transport error",
    0x027 HOST_ID_NOT_INITIALIZED "host identifier not initialized",
    0x080 LBA_OUT_OF_RANGE "LBA out of range",
    0x081 CAPACITY_EXCEEDED "capacity exceeded",
    0x082 NAMESPACE_NOT_READY "namespace not ready",
    0x083 RESERVATION_CONFLICT "reservation conflict",
    0x100 COMPLETION_QUEUE_INVALID "completion queue invalid",
    0x101 INVALID_QUEUE_ID "invalid queue identifier",
    0x102 INVALID_QUEUE_SIZE "invalid queue size",
    0x105 ASYNC_EVENT_LIMIT_EXCEEDED "asynchronous event request limit exceeded",
    0x109 INVALID_LOG_PAGE "invalid log page",
    0x10d FEATURE_NOT_SAVEABLE "feature not saveable",
    0x10e FEATURE_NOT_CHANGEABLE "feature not changeable",
    0x10f FEATURE_NOT_NAMESPACE_SPECIFIC "feature not namespace specific",
    0x180 CONNECT_INCOMPATIBLE_FORMAT "incompatible format",
    0x181 CONNECT_CONTROLLER_BUSY "controller busy",
    0x182 CONNECT_INVALID_PARAMETERS "invalid parameters",
    0x183 SIZE_LIMIT_EXCEEDED "command size limit exceeded",
    0x184 CONNECT_INVALID_HOST "host not allowed",
    0x187 OVERLAPPING_RANGE "overlapping I/O range",
    0x191 AUTHENTICATION_REQUIRED "authentication required",
    0x280 WRITE_FAULT "write fault",
    0x281 UNRECOVERED_READ_ERROR "unrecovered read error",
    0x285 COMPARE_FAILURE "compare failure",
    0x300 INTERNAL_PATH_ERROR "internal path error",
    0x301 ANA_PERSISTENT_LOSS "asymmetric access persistent loss",
    0x302 ANA_INACCESSIBLE "asymmetric access inaccessible",
    0x303 ANA_TRANSITION "asymmetric access transition",
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({:#x})", self.text(), self.0)
    }
}

impl fmt::Debug for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
