//! The addresses that are listened at, and the devices that have them.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::{BATCH, State};
use crate::messages::Report;
use crate::rdma::system::{Alarm, Domain, Id, Queues};
use crate::rdma::verbs::MAX_DEPTH;
use crate::rdma::{MAX_DEVICES, MAX_QUEUES, MAX_RECEIVES, News, Token, survey};

pub(super) struct Watch {
    /// Its listeners. A door that passes to another port has two for a moment.
    users: usize,
    dscp: u8,
    /// None while no device has the address.
    pub listening: Option<Listening>,
}

pub(super) struct Listening {
    pub token: Token,
    pub device: usize,
    id: Id,
}

pub(super) struct Opened {
    /// That of the id which keeps the device open.
    token: Token,
    pub domain: Arc<Domain>,
    /// By core.
    pub queues: Vec<Arc<Queues>>,
    /// What each completion queue has beside the receives.
    pub room: u32,
    /// It takes no more connections, and is let go of with its last.
    is_lost: bool,
}

impl State {
    pub(super) fn watch(&mut self, address: SocketAddr, dscp: u8) -> Result<(), String> {
        if !self.watches.contains_key(&address) {
            let listening = self.listen(address, dscp).inspect_err(|_| self.withdraw_unused())?;
            self.watches.insert(address, Watch { users: 0, dscp, listening: Some(listening) });
        }
        self.watches.get_mut(&address).expect("it is there").users += 1;
        Ok(())
    }

    pub(super) fn unwatch(&mut self, address: SocketAddr) {
        self.watches.entry(address).and_modify(|watch| watch.users -= 1);
        self.watches.retain(|_, watch| watch.users > 0);
        self.withdraw_unused();
    }

    pub(super) fn stop_listening(&mut self) {
        self.is_stopping = true;
        self.watches.values_mut().for_each(|watch| watch.listening = None);
    }

    fn listen(&mut self, address: SocketAddr, dscp: u8) -> Result<Listening, String> {
        let (device, token) = (self.open(address.ip())?, self.new_token());
        let listen = || {
            let id = Id::new(&self.channel, token)?;
            if dscp != 0 {
                id.set_dscp(dscp)?;
            }
            id.bind(address).and_then(|()| id.listen()).map(|()| Listening { token, device, id })
        };
        listen().map_err(|error: std::io::Error| {
            let advice = match error.kind() {
                ErrorKind::AddrInUse | ErrorKind::AddrNotAvailable => {
                    "; `rdma resource show cm_id` names who has it, and on iWARP a TCP socket may"
                }
                _ => "",
            };
            format!("cannot listen on {address} with RDMA: {error}{advice}")
        })
    }

    /// The number of the device that has the address.
    fn open(&mut self, address: IpAddr) -> Result<usize, String> {
        let token = self.new_token();
        let anchor = survey::anchor(&self.channel, address, token)?;
        let device = anchor.device().expect("an anchor has a device");
        let is_it = |opened: &Option<Opened>| {
            opened.as_ref().is_some_and(|it| it.domain.device == device && !it.is_lost)
        };
        if let Some(number) = self.devices.iter().position(is_it) {
            return Ok(number);
        }
        let number = self.devices.iter().position(Option::is_none);
        let number = number.ok_or_else(|| format!("shunt serves on at most {MAX_DEVICES} RDMA devices"))?;
        survey::check_abilities(&anchor)?;
        let domain = Domain::new(Arc::new(anchor), &self.region, false)?;
        let most = domain.attributes.max_cqe.max(0) as usize;
        let receives = MAX_RECEIVES.min(domain.attributes.max_srq_wr.max(1) as usize).min(most / 2);
        // Devices round one more than this up to a power of two.
        let completions = most.min(MAX_QUEUES * MAX_DEPTH - 1);
        let queues =
            self.cores.iter().map(|_| Queues::new(&domain, completions as u32, receives as u32, true));
        let queues = domain.alarms().and(queues.collect::<Result<Vec<_>, _>>());
        let queues = queues.map_err(|error| {
            format!(
                "cannot make queues on {}: {error}; is enough memory allowed to be locked?",
                device.name()
            )
        })?;
        for (core, queues) in self.cores.iter().zip(&queues) {
            core.send(News::Supplied { device: number, receiver: queues.receiver(None) });
        }
        self.devices[number] =
            Some(Opened { token, domain, queues, room: (completions - receives) as u32, is_lost: false });
        Ok(number)
    }

    /// A listener or an anchor has lost its address, or its device.
    pub(super) fn on_loss(&mut self, token: Token, is_removal: bool) {
        let watches = self.watches.values_mut();
        let listener = watches.filter_map(|watch| watch.listening.take_if(|it| it.token == token)).last();
        let anchor =
            self.devices.iter().position(|opened| opened.as_ref().is_some_and(|it| it.token == token));
        if let Some(device) = listener.map(|it| it.device).or(anchor).filter(|_| is_removal) {
            self.lose(device);
        }
    }

    fn lose(&mut self, device: usize) {
        self.devices[device].iter_mut().for_each(|opened| opened.is_lost = true);
        self.watches.values_mut().for_each(|watch| _ = watch.listening.take_if(|it| it.device == device));
        let tokens =
            self.links.iter().filter(|(_, link)| link.claim.device == device).map(|(&token, _)| token);
        // Its receive queues go with it, so no flush is worth waiting for.
        Vec::from_iter(tokens).into_iter().for_each(|token| self.on_flushed(token));
        self.withdraw_unused();
    }

    pub(super) fn withdraw_unused(&mut self) {
        for device in 0..MAX_DEVICES {
            let mut listeners = self.watches.values().flat_map(|watch| &watch.listening);
            let is_used = listeners.any(|it| it.device == device)
                || self.links.values().any(|it| it.claim.device == device);
            if self.devices[device].take_if(|_| !is_used).is_some() {
                self.cores.iter().for_each(|core| core.send(News::Withdrawn { device }));
            }
        }
    }

    pub(super) fn take_alarms(&mut self) -> bool {
        let mut is_busy = false;
        for device in 0..MAX_DEVICES {
            let Some(domain) =
                self.devices[device].as_ref().filter(|it| !it.is_lost).map(|it| Arc::clone(&it.domain))
            else {
                continue;
            };
            for alarm in std::iter::from_fn(|| domain.next_alarm()).take(BATCH) {
                is_busy = true;
                match alarm {
                    Alarm::Pair(token) => self.hang_up(token),
                    Alarm::Flushed(token) => self.on_flushed(token),
                    Alarm::Fatal => self.lose(device),
                    Alarm::Other => {}
                }
            }
        }
        is_busy
    }

    pub(super) fn wakers(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let devices = self.devices.iter().flatten().filter(|opened| !opened.is_lost);
        devices.filter_map(|opened| opened.domain.alarms().ok()).chain([self.channel.as_fd()])
    }

    /// Listens again where it can, and tells the statistics what has changed.
    pub(super) fn look_around(&mut self) {
        // No event tells of an address that is removed, or is moved to another device.
        for (address, watch) in self.watches.iter_mut().filter(|(_, watch)| watch.listening.is_some()) {
            let holder = survey::anchor(&self.channel, address.ip(), 0).ok();
            watch.listening.take_if(|it| holder.as_ref().and_then(Id::device) != it.id.device());
        }
        let deaf = self.watches.iter().filter(|(_, watch)| watch.listening.is_none() && !self.is_stopping);
        for (address, dscp) in Vec::from_iter(deaf.map(|(&address, watch)| (address, watch.dscp))) {
            self.channel.forget_lost_devices();
            let listening = self.listen(address, dscp).inspect_err(|fault| tracing::debug!("{fault}")).ok();
            self.watches.entry(address).and_modify(|watch| watch.listening = listening);
        }
        self.withdraw_unused();
        let mut found = BTreeMap::new();
        for (address, watch) in self.watches.iter().filter(|_| !self.is_stopping) {
            let stats = || survey::stats(&watch.listening.as_ref()?.id).ok();
            found.entry(address.ip()).or_insert_with(stats);
        }
        for (&address, stats) in
            found.iter().filter(|&(address, stats)| self.told.get(address) != Some(stats))
        {
            self.reports.send(Report::Rdma(address, stats.clone()));
        }
        self.told = found;
    }
}
