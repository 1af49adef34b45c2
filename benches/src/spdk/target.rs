//! `nvmf_tgt`, set up as it was fastest: posix sockets, with zero-copy send off.

use std::io::Write;
use std::net::SocketAddr;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Child;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use shunt_dataplane::sim;
use shunt_fabric::keys::{DhchapKey, HostKeys, TlsKey};

use super::{SCRATCH, Spdk, hugepage_folder, key_file, log};
use crate::setup::{Backend, Counts, Setup};

const TOOL: &str = "nvmf_tgt";
const PATIENCE: Duration = Duration::from_secs(30);

pub struct SpdkTarget {
    process: Child,
    socket: UnixStream,
}

impl SpdkTarget {
    /// In this thread's network namespace. The process is [confined](super::confine).
    pub fn start(spdk: &Spdk, setup: &Setup, address: SocketAddr, cpus: &[usize]) -> Result<Self> {
        let path = Path::new(SCRATCH).join("nvmf_tgt.sock");
        let mut command = spdk.logged_command(TOOL)?;
        command.args(["--cpumask", &format!("{cpus:?}").replace(' ', ""), "--disable-cpumask-locks"]);
        command.args(["--no-pci", "--iova-mode", "va", "--num-trace-entries", "0", "--wait-for-rpc"]);
        let mut process = command.arg("--huge-dir").arg(hugepage_folder()).arg("-r").arg(&path).spawn()?;
        let start = Instant::now();
        let socket = loop {
            match UnixStream::connect(&path) {
                Ok(socket) => break socket,
                Err(_) if process.try_wait()?.is_none() && start.elapsed() < PATIENCE => {
                    thread::sleep(Duration::from_millis(10))
                }
                Err(_) => bail!("SPDK's target did not start: {}", log(TOOL)),
            }
        };
        socket.set_read_timeout(Some(PATIENCE))?;
        let mut target = Self { process, socket };
        target.configure(setup, address)?;
        Ok(target)
    }

    fn configure(&mut self, setup: &Setup, address: SocketAddr) -> Result<()> {
        let nqn = sim::subsystem().to_string();
        self.call(
            "sock_impl_set_options",
            json!({"impl_name": "posix", "enable_zerocopy_send_server": false}),
        )?;
        self.call("sock_set_default_impl", json!({"impl_name": "posix"}))?;
        self.call("framework_start_init", Value::Null)?;
        // As large as shunt's, or an 8 KiB write would cost it an R2T. But that takes memory, which is measured
        // on null, and there it keeps its default.
        let capsule = if setup.backend == Backend::Null { 4096 } else { 8192 };
        let transport =
            json!({"trtype": "TCP", "in_capsule_data_size": capsule, "max_io_qpairs_per_ctrlr": 256});
        self.call("nvmf_create_transport", transport)?;
        let create = if setup.backend == Backend::Null { "bdev_null_create" } else { "bdev_malloc_create" };
        self.call(
            create,
            json!({"name": "disk", "block_size": 512, "num_blocks": setup.namespace_size / 512}),
        )?;
        let keys = setup.guest()?.keys();
        self.call(
            "nvmf_create_subsystem",
            json!({"nqn": nqn, "allow_any_host": keys == HostKeys::default()}),
        )?;
        if keys != HostKeys::default() {
            self.add_host(json!({"nqn": nqn, "host": setup.host}), &keys)?;
        }
        self.call("nvmf_subsystem_add_ns", json!({"nqn": nqn, "namespace": {"bdev_name": "disk"}}))?;
        let (ip, port) = (address.ip(), address.port().to_string());
        let listener = json!({"trtype": "TCP", "adrfam": "IPv4", "traddr": ip, "trsvcid": port});
        let listener =
            json!({"nqn": nqn, "listen_address": listener, "secure_channel": !keys.tls.is_empty()});
        self.call("nvmf_subsystem_add_listener", listener).map(drop)
    }

    fn add_host(&mut self, mut host: Value, keys: &HostKeys) -> Result<()> {
        let texts = [
            ("psk", keys.tls.first().map(TlsKey::reveal)),
            ("dhchap_key", keys.dhchap.first().map(DhchapKey::reveal)),
            ("dhchap_ctrlr_key", keys.dhchap_ctrl.first().map(DhchapKey::reveal)),
        ];
        for (name, text) in texts {
            if let Some(text) = text {
                self.call("keyring_file_add_key", json!({"name": name, "path": key_file(name, &text)?}))?;
                host[name] = name.into();
            }
        }
        self.call("nvmf_subsystem_add_host", host).map(drop)
    }

    fn call(&mut self, method: &str, parameters: Value) -> Result<Value> {
        let mut request = json!({"jsonrpc": "2.0", "id": 1, "method": method});
        if !parameters.is_null() {
            request["params"] = parameters;
        }
        self.socket.write_all(request.to_string().as_bytes())?;
        let reader = std::io::BufReader::new(&self.socket);
        let reply = serde_json::Deserializer::from_reader(reader).into_iter::<Value>().next();
        let mut reply =
            reply.and_then(Result::ok).with_context(|| format!("SPDK's target ended: {}", log(TOOL)))?;
        ensure!(reply["error"].is_null(), "SPDK refused {method}: {}\n{}", reply["error"], log(TOOL));
        Ok(reply["result"].take())
    }

    pub fn counts(&mut self) -> Result<Counts> {
        let threads = self.call("thread_get_stats", Value::Null)?;
        let disks = self.call("bdev_get_iostat", Value::Null)?;
        let sum = |list: &Value, key: &str| -> Option<u64> {
            list.as_array()?.iter().map(|entry| entry[key].as_u64()).sum()
        };
        let counts = || {
            let busy = sum(&threads["threads"], "busy")? as f64 / threads["tick_rate"].as_f64()?;
            let commands = sum(&disks["bdevs"], "num_read_ops")? + sum(&disks["bdevs"], "num_write_ops")?;
            Some(Counts { commands, busy_ns: (busy * 1e9) as u64 })
        };
        counts().context("SPDK's statistics have an unknown form")
    }

    pub fn process_id(&self) -> u32 {
        self.process.id()
    }
}

impl Drop for SpdkTarget {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
