//! Any bytes, at a control socket of its own whose handler only repeats the request.
//!
//! The answer is one line of JSON with a result or an error. A request that is understood had version 1, and
//! means the same when it is sent again as it was understood.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;

use serde_json::{Value, json};

use crate::control::{Request, Server, call};

/// Returns 1 if the request was understood.
pub fn run(bytes: &[u8]) -> usize {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("control.sock");
    let _server = Server::start(&path, |request| Ok(json!(request))).unwrap();
    let response = exchange(&path, bytes);
    assert!(response["version"] == 1 && response.as_object().unwrap().len() == 2, "{response}");
    let Some(understood) = response.get("result") else {
        assert!(response["error"].as_str().unwrap().starts_with("bad request: "), "{response}");
        return 0;
    };
    let sent: Value = serde_json::from_slice(bytes.split(|&byte| byte == b'\n').next().unwrap()).unwrap();
    assert!(
        sent["version"] == 1 && sent["command"] == understood["command"],
        "{sent} was taken for {understood}"
    );
    let request: Request = serde_json::from_value(understood.clone()).unwrap();
    assert_eq!(call::<Request>(&path, request.clone()).unwrap(), request);
    1
}

fn exchange(path: &Path, request: &[u8]) -> Value {
    let (mut stream, mut line) = (UnixStream::connect(path).unwrap(), Vec::new());
    // The server reads one line, so it may close with bytes unread. Its answer still comes first.
    let _ = stream.write_all(request).and_then(|()| stream.shutdown(Shutdown::Write));
    let _ = stream.read_to_end(&mut line);
    assert_eq!(line.iter().position(|&byte| byte == b'\n').map(|at| at + 1), Some(line.len()));
    serde_json::from_slice(&line).unwrap()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let requests = [
        json!({"command": "stats"}),
        json!({"command": "health"}),
        json!({"command": "accept-loss", "serial": "S1"}),
        json!({"command": "trace", "host": "nqn.x", "subsystem": null, "nsid": 1, "slower_than_ns": 5, "failed": true}),
        json!({"command": "capture", "interface": "eth1", "peer": "2001:db8::2", "snap_length": 96}),
        json!({"command": "apply", "file": "shunt.toml", "text": "cores = [1]\n"}),
        json!({"command": "plan", "file": "é", "text": "\u{1b}"}),
    ];
    let line = |mut request: Value| {
        request["version"] = 1.into();
        format!("{request}\n").into()
    };
    requests.map(line).into()
}
