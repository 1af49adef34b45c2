//! What hosts are told of each transport. The controller copies it, and knows no transport by name.

use shunt_nvme_spec::fabrics::DiscoveryEntry;
use shunt_nvme_spec::identify::Controller;

use crate::{Transport, limits, rdma};

/// A transport, as Identify and the discovery log describe it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Profile {
    /// TRTYPE.
    pub(crate) kind: u8,
    /// The start of TSAS, for a port in the clear and for one with TLS.
    pub(crate) subtype: [u8; 3],
    pub(crate) subtype_with_tls: [u8; 3],
    /// The bits of SGLS for the descriptors that it takes.
    pub(crate) descriptors: u32,
    /// The most data in an I/O command's capsule.
    pub(crate) max_in_capsule: u32,
}

impl From<Transport> for Profile {
    fn from(transport: Transport) -> Self {
        match transport {
            Transport::Tcp => Self {
                kind: DiscoveryEntry::TRANSPORT_TCP,
                subtype: [0; 3],
                subtype_with_tls: [DiscoveryEntry::TLS_1_3, 0, 0],
                descriptors: Controller::SGLS_OFFSET | Controller::SGLS_TRANSPORT,
                max_in_capsule: limits::MAX_IN_CAPSULE,
            },
            Transport::Rdma => Self {
                kind: DiscoveryEntry::TRANSPORT_RDMA,
                subtype: DiscoveryEntry::RDMA_CONNECTED_BY_IP,
                subtype_with_tls: DiscoveryEntry::RDMA_CONNECTED_BY_IP,
                descriptors: Controller::SGLS_OFFSET | Controller::SGLS_KEYED,
                max_in_capsule: rdma::MAX_IN_CAPSULE,
            },
        }
    }
}
