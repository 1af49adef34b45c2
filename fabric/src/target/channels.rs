//! Which queues have come through TLS and with whose key, and which must.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{Action, CloseReason, Config, ControllerKey, QueueKey, Refusal, Target};
use crate::Nqn;
use crate::keys::TlsKey;
use crate::tls::{Credential, Keyring};

pub struct Channels {
    keyring: Arc<Keyring>,
    /// From a queue's handshake until it has drained.
    credentials: BTreeMap<QueueKey, Credential>,
}

impl Channels {
    pub fn new(config: &Config) -> Self {
        Self { keyring: keyring(config), credentials: BTreeMap::new() }
    }

    pub fn is_secured(&self, queue: QueueKey) -> bool {
        self.credentials.contains_key(&queue)
    }

    pub fn key(&self, queue: QueueKey) -> Option<&TlsKey> {
        self.credentials.get(&queue).map(|credential| &credential.key)
    }

    pub fn forget(&mut self, queue: QueueKey) {
        self.credentials.remove(&queue);
    }
}

fn keyring(config: &Config) -> Arc<Keyring> {
    let mut keyring = Keyring::default();
    for subsystem in &config.subsystems {
        subsystem.host_keys.iter().for_each(|(host, keys)| keyring.add(host, &subsystem.nqn, keys));
    }
    Arc::new(keyring)
}

impl Target {
    /// The keys for a handshake that begins now.
    pub fn keyring(&self) -> Arc<Keyring> {
        Arc::clone(&self.channels.keyring)
    }

    /// The queue has finished a TLS handshake. Report its end as if it had sent a command.
    pub fn secured(&mut self, queue: QueueKey, credential: Credential) {
        self.channels.credentials.insert(queue, credential);
    }

    /// Whether a queue, as it came in, may be the host's on the subsystem.
    pub(super) fn check_channel(
        &self,
        queue: QueueKey,
        port: usize,
        host: &Nqn,
        subsystem: &Nqn,
    ) -> Result<(), Refusal> {
        let has_key = |&position: &usize| !self.config.subsystems[position].tls_keys(host).is_empty();
        let needs_tls = self.config.ports.get(&port).is_some_and(|port| port.tls)
            || self.positions.get(subsystem).is_some_and(has_key);
        match self.channels.credentials.get(&queue) {
            None if needs_tls => Err(Refusal::NeedsTls),
            Some(it) if (&it.host, &it.subsystem) != (host, subsystem) => Err(Refusal::OtherIdentity),
            Some(it) if !self.channels.keyring.holds(it) => Err(Refusal::TlsKeyRevoked),
            _ => Ok(()),
        }
    }

    /// Follows a new configuration. Returns the controllers with a queue that it would not let in, since each queue
    /// has shaken hands for itself. Any other queue whose key has gone is closed.
    pub(super) fn review_channels(&mut self) -> BTreeSet<ControllerKey> {
        self.channels.keyring = keyring(&self.config);
        for (&queue, credential) in &self.channels.credentials {
            if !self.queues.contains_key(&queue) && !self.channels.keyring.holds(credential) {
                self.outbox.push(Action::CloseQueue { queue, reason: CloseReason::TlsKeyChanged });
            }
        }
        let unfit = self.queues.iter().filter(|&(&queue, (key, _))| {
            let it = &self.controllers[key];
            self.check_channel(queue, it.origin.port, &it.host.nqn, &it.subsystem_nqn).is_err()
        });
        unfit.map(|(_, &(key, _))| key).collect()
    }
}
