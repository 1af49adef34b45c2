//! A scratch folder to run shunt in, and processes that end with the test.

use std::fs::{self, Permissions};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, geteuid};
use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};

pub const SHUNT: &str = env!("CARGO_BIN_EXE_shunt");
pub const NQN: &str = "nqn.2026-12.org.example:test";
pub const RAM: &str = "backend = \"ram\"\nsize = \"8MiB\"";
const NOBODY: u32 = 65534;
const LIMIT: Duration = Duration::from_secs(60);

/// Polls until `probe` succeeds. Its last error is the test's failure.
pub fn eventually<T>(mut probe: impl FnMut() -> Result<T, String>) -> T {
    let deadline = Instant::now() + LIMIT;
    loop {
        match probe() {
            Ok(value) => return value,
            Err(state) => assert!(Instant::now() < deadline, "gave up waiting: {state}"),
        }
        thread::sleep(Duration::from_millis(50));
    }
}

/// Says so if a test cannot run, which in CI is a failure.
pub fn can_run(is_met: bool, need: &str) -> bool {
    if !is_met {
        assert_ne!(env::var("CI").as_deref(), Ok("true"), "this test needs {need}");
        // Unlike `eprintln!`, this is not captured.
        let _ = io::Write::write_all(&mut io::stderr(), format!("SKIPPED: a test needs {need}\n").as_bytes());
    }
    is_met
}

pub fn has_root() -> bool {
    can_run(geteuid().is_root(), "root")
}

pub struct Site {
    folder: TempDir,
    pub port: u16,
    discovery_port: u16,
}

impl Site {
    /// With a `shunt.toml` that serves one namespace on free ports.
    pub fn new(namespace: &str) -> Self {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [port, discovery_port] =
            listeners.each_ref().map(|listener| listener.local_addr().unwrap().port());
        let site = Self { folder: tempfile::tempdir().unwrap(), port, discovery_port };
        site.configure(namespace);
        site
    }

    /// The namespace's keys start on line 12.
    pub fn configure(&self, namespace: &str) {
        let Self { port, discovery_port, .. } = self;
        let text = format!(
            "state_dir = \"state\"\ncontrol_socket = \"control.sock\"\n\
             [[port]]\ntransport = \"kernel\"\naddress = \"127.0.0.1\"\nport = {port}\ndiscovery_port = {discovery_port}\n\
             [[subsystem]]\nnqn = \"{NQN}\"\nallow_any_host = true\n[[subsystem.namespace]]\n{namespace}\n"
        );
        fs::write(self.path("shunt.toml"), text).unwrap();
    }

    pub fn edit(&self, old: &str, new: &str) {
        let text = fs::read_to_string(self.path("shunt.toml")).unwrap();
        assert!(text.contains(old));
        fs::write(self.path("shunt.toml"), text.replace(old, new)).unwrap();
    }

    /// Moves the port to the near end of a veth pair.
    pub fn use_xdp(&self, address: &str) {
        let xdp = format!("\"xdp\"\ninterface = \"near\"\naddress = \"{address}\"");
        self.edit("\"kernel\"\naddress = \"127.0.0.1\"", &xdp);
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder().join(name)
    }

    pub fn files(&self) -> Vec<String> {
        let name = |entry: io::Result<fs::DirEntry>| entry.unwrap().file_name().into_string().unwrap();
        let mut names: Vec<_> = fs::read_dir(self.folder()).unwrap().map(name).collect();
        names.sort();
        names
    }

    pub fn command(&self, arguments: &str) -> Command {
        self.command_of(SHUNT.as_ref(), arguments)
    }

    /// As a user without root, whose XDG folders are this one.
    pub fn unprivileged(&self, arguments: &str) -> Command {
        if !geteuid().is_root() {
            return self.command(arguments);
        }
        // The build's folder may be closed to others. A child copies, as a file open for writing here would
        // be inherited by other tests' children, and could not be run.
        let copy = self.path("copy-of-shunt");
        if !copy.exists() {
            assert!(Command::new("cp").arg(SHUNT).arg(&copy).status().unwrap().success());
            for path in [&copy, &self.path("shunt.toml")] {
                fs::set_permissions(path, Permissions::from_mode(0o755)).unwrap();
            }
            std::os::unix::fs::chown(self.folder(), Some(NOBODY), None).unwrap();
        }
        let mut command = self.command_of(&copy, arguments);
        command.uid(NOBODY).gid(NOBODY);
        command
    }

    pub fn run(&self, arguments: &str) -> Outcome {
        run(self.command(arguments))
    }

    /// Returns once the target answers.
    pub fn serve(&self) -> Process {
        Process::spawn(self.command("serve -c shunt.toml")).once_ready(|| self.run("stats -c shunt.toml"))
    }

    pub fn stats(&self) -> Value {
        serde_json::from_str(&self.run("stats --json -c shunt.toml").success()).unwrap()
    }

    fn command_of(&self, program: &Path, arguments: &str) -> Command {
        let mut command = Command::new(program);
        command.args(arguments.split_whitespace()).current_dir(self.folder()).env_remove("SHUNT_LOG");
        command.env("XDG_RUNTIME_DIR", self.folder()).env("XDG_STATE_HOME", self.path("xdg-state"));
        command
    }
}

pub fn run(command: Command) -> Outcome {
    Process::spawn(command).wait()
}

pub struct Process {
    child: Child,
    outputs: [NamedTempFile; 2],
}

impl Process {
    pub fn spawn(mut command: Command) -> Self {
        let outputs = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let [stdout, stderr] = outputs.each_ref().map(|file| file.reopen().unwrap());
        Self { child: command.stdin(Stdio::null()).stdout(stdout).stderr(stderr).spawn().unwrap(), outputs }
    }

    /// Nobody reads its output.
    pub fn spawn_into_closed_pipe(mut command: Command) -> Self {
        let (_, pipe) = io::pipe().unwrap();
        let child = command.stdout(pipe.try_clone().unwrap()).stderr(pipe).spawn().unwrap();
        Self { child, outputs: [(); 2].map(|()| NamedTempFile::new().unwrap()) }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn once_ready(mut self, probe: impl Fn() -> Outcome) -> Self {
        eventually(|| {
            assert!(self.child.try_wait().unwrap().is_none(), "shunt ended: {:?}", self.output());
            Some(probe())
                .filter(|outcome| outcome.code != Some(0))
                .map_or(Ok(()), |outcome| Err(outcome.stderr))
        });
        self
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.id() as i32), signal).unwrap();
    }

    pub fn stop(self, signal: Signal) -> Outcome {
        self.signal(signal);
        self.wait()
    }

    pub fn wait(mut self) -> Outcome {
        let status =
            eventually(|| self.child.try_wait().unwrap().ok_or_else(|| format!("{:?}", self.output())));
        let [stdout, stderr] = self.output();
        Outcome { code: status.code(), stdout, stderr }
    }

    pub fn output(&self) -> [String; 2] {
        self.outputs.each_ref().map(|file| fs::read_to_string(file).unwrap())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.code, Some(0), "{self:?}");
        self.stdout
    }

    /// The command failed with one line, which has all of `parts`.
    #[track_caller]
    pub fn assert_refused(self, parts: &[&str]) {
        assert!(
            self.code == Some(1) && self.stdout.is_empty() && self.stderr.lines().count() == 1,
            "{self:?}"
        );
        assert_has(&self.stderr, parts);
    }
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}
