//! Answers on the control socket, with a short-lived thread for each client so that none delays another.

use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sys::socket::{Shutdown, shutdown};

use super::socket_file::SocketFile;
use super::{MAX_REQUEST_BYTES, Reply, Request, Response, Timed, is_trusted, peer_user};

pub(super) const MAX_CLIENTS: usize = 32;
/// For a client to send its request, and again to take the response.
const CLIENT_LIMIT: Duration = Duration::from_secs(5);
/// The pause after a failed accept, as when the process is out of descriptors.
const RETRY_PAUSE: Duration = Duration::from_millis(100);

type Handler = Arc<dyn Fn(Request) -> Reply + Send + Sync>;

type Streamer = Box<dyn Fn(Request, &UnixStream) -> Reply + Send + Sync>;

/// Dropping it stops listening and removes the socket.
pub struct Server {
    shared: Arc<Shared>,
    file: SocketFile,
}

struct Shared {
    listener: UnixListener,
    handler: Mutex<Handler>,
    streamer: OnceLock<Streamer>,
}

impl Server {
    pub fn start(path: &Path, handler: impl Fn(Request) -> Reply + Send + Sync + 'static) -> Result<Self> {
        let (file, listener) = SocketFile::listen(path)?;
        let shared =
            Arc::new(Shared { listener, handler: Mutex::new(Arc::new(handler)), streamer: OnceLock::new() });
        let acceptor = shared.clone();
        let thread = thread::Builder::new().name("shunt-socket".into());
        thread.spawn(move || accept(&acceptor)).context("cannot start a thread")?;
        Ok(Self { shared, file })
    }

    /// Whether the last shunt here ended without removing its socket, as one that is killed does.
    pub fn follows_a_crash(&self) -> bool {
        self.file.was_left
    }

    /// Takes the requests that are answered with a stream, from now on.
    pub fn stream_with(&self, streamer: impl Fn(Request, &UnixStream) -> Reply + Send + Sync + 'static) {
        self.shared.streamer.get_or_init(|| Box::new(streamer));
    }

    pub fn answer_with(&self, handler: impl Fn(Request) -> Reply + Send + Sync + 'static) {
        *self.shared.handler.lock().unwrap_or_else(PoisonError::into_inner) = Arc::new(handler);
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = shutdown(self.shared.listener.as_raw_fd(), Shutdown::Both);
    }
}

fn accept(shared: &Arc<Shared>) {
    let mut clients: Vec<JoinHandle<()>> = Vec::new();
    loop {
        let stream = match shared.listener.accept() {
            Ok((stream, _)) => stream,
            // The listener has been shut down.
            Err(error) if error.raw_os_error() == Some(Errno::EINVAL as i32) => return,
            Err(_) => {
                thread::sleep(RETRY_PAUSE);
                continue;
            }
        };
        clients.retain(|client| !client.is_finished());
        if !peer_user(&stream).is_ok_and(is_trusted) {
            respond(&stream, Err("only root and the user who runs shunt may use its control socket".into()));
        } else if clients.len() >= MAX_CLIENTS {
            respond(&stream, Err(format!("shunt is busy with {MAX_CLIENTS} other clients: try again")));
        } else {
            let shared = shared.clone();
            clients.extend(thread::Builder::new().spawn(move || respond(&stream, handle(&shared, &stream))));
        }
    }
}

fn handle(shared: &Shared, stream: &UnixStream) -> Reply {
    let request = Timed::new(stream, CLIENT_LIMIT).receive(MAX_REQUEST_BYTES);
    let request = request.map_err(|error| format!("bad request: {error}"))?;
    if let (Request::Trace(_) | Request::Capture(_), Some(streamer)) = (&request, shared.streamer.get()) {
        return streamer(request, stream);
    }
    let handler = shared.handler.lock().unwrap_or_else(PoisonError::into_inner).clone();
    handler(request)
}

/// A client that has gone is its own concern.
fn respond(stream: &UnixStream, reply: Reply) {
    let _ = Timed::new(stream, CLIENT_LIMIT).send(reply.map_or_else(Response::Error, Response::Result));
}
