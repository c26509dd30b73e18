//! The real binary, in the cases that need no cluster.

#![allow(clippy::unwrap_used, reason = "the helpers here are test code too")]

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Output, Stdio};

use serde_json::{Value, json};

fn chandler(dir: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_chandler"));
    command.env_clear().current_dir(dir).arg("--csi-address").arg(dir.join("csi.sock"));
    command
}

fn kubeconfig(cluster: Value) -> String {
    let config = json!({
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}],
        "clusters": [{"name": "c", "cluster": cluster}],
        "users": [{"name": "c", "user": {"token": "hunter2"}}],
    });
    config.to_string()
}

fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

#[test]
fn bad_input_ends_the_process_with_one_line_that_names_the_cause() {
    let folder = tempfile::tempdir().unwrap();
    let dir = folder.path();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap();
    let server = format!("https://{address}");
    let files = [
        ("good", kubeconfig(json!({"server": server, "insecure-skip-tls-verify": true}))),
        ("no-ca", kubeconfig(json!({"server": server, "certificate-authority": "ca.crt"}))),
        ("no-scheme", kubeconfig(json!({"server": address}))),
        ("broken", "users:\n- name: c\n  user: {token: [hunter2}\n".to_owned()),
        ("empty", String::new()),
    ];
    for (name, text) in files {
        fs::write(dir.join(name), text).unwrap();
    }
    let api = "--kubeconfig=good --secure-port=1 --bind-address=127.0.0.1";
    let cases = [
        ("--timout=1s".to_owned(), 2, "did you mean --timeout?"),
        (String::new(), 1, "set --kubeconfig"),
        ("--kubeconfig=absent".to_owned(), 1, "kubeconfig absent: No such file"),
        ("--kubeconfig=broken".to_owned(), 1, "kubeconfig broken: line 3"),
        ("--kubeconfig=empty".to_owned(), 1, "no current-context"),
        ("--kubeconfig=no-ca".to_owned(), 1, "ca.crt"),
        ("--kubeconfig=no-scheme".to_owned(), 1, "must start with https://"),
        (format!("--csi-address={}/good", dir.display()), 1, "is not a socket"),
        (format!("--kubeconfig=good --http-endpoint={address}"), 1, "for --http-endpoint"),
        (format!("{api} --tls-cert-file=gone.crt --tls-private-key-file=good"), 1, "gone.crt"),
        (format!("{api} --tls-cert-file=empty --tls-private-key-file=empty"), 1, "empty"),
    ];
    for (args, status, cause) in cases {
        let output = chandler(dir).args(args.split_whitespace()).output().unwrap();
        let said = stderr(&output);
        assert_eq!(
            (output.status.code(), said.lines().count()),
            (Some(status), 1),
            "{args}: {said}"
        );
        assert!(said.contains(cause) && !said.contains("hunter2"), "{args}: {said}");
    }
}

#[test]
fn a_fatal_error_is_json_too_when_the_log_is() {
    let output = chandler(Path::new("/")).arg("--logging-format=json").output().unwrap();
    let line: Value = serde_json::from_str(&stderr(&output)).unwrap();
    assert_eq!(line["level"], "error");
}

#[test]
fn the_binary_goes_by_the_name_that_it_was_started_under() {
    let output = chandler(Path::new("/")).arg0("/csi-resizer").arg("-version").output().unwrap();
    let expected = concat!("csi-resizer ", env!("CARGO_PKG_VERSION"), "\n");
    assert_eq!(String::from_utf8_lossy(&output.stdout), expected);
}

/// Ends its process, also when a test fails.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}

#[test]
fn failed_probes_are_answered_and_do_not_pile_up_while_nobody_reads_the_log() {
    /// Several times the lines that a pipe holds.
    const PROBES: usize = 2000;
    let folder = tempfile::tempdir().unwrap();
    let (dir, silent) = (folder.path(), TcpListener::bind("127.0.0.1:0").unwrap());
    let server = format!("https://{}", silent.local_addr().unwrap());
    let cluster = json!({"server": server, "insecure-skip-tls-verify": true});
    fs::write(dir.join("config"), kubeconfig(cluster)).unwrap();
    let args = ["--kubeconfig=config", "--health-endpoint=127.0.0.1:0", "--probe-timeout=1ms"];
    let mut process = Running(chandler(dir).args(args).stderr(Stdio::piped()).spawn().unwrap());
    let mut log = BufReader::new(process.0.stderr.take().unwrap()).lines().map(Result::unwrap);
    let serving = log.find(|line| line.contains("serving the driver's health")).unwrap();
    let probe = || {
        let mut stream = TcpStream::connect(serving.rsplit_once('=').unwrap().1).unwrap();
        stream.write_all(b"GET /healthz HTTP/1.0\r\n\r\n").unwrap();
        let mut reply = String::new();
        stream.read_to_string(&mut reply).unwrap();
        assert!(reply.starts_with("HTTP/1.0 500"), "{reply}");
    };
    (0..PROBES).for_each(|_| probe());

    // A failure with another text marks the end of those.
    fs::create_dir(dir.join("csi.sock")).unwrap();
    let failures = log.filter(|line| line.contains("the driver failed its probe"));
    let earlier = failures.take_while(|line| !line.contains("it is a directory"));
    let earlier = std::thread::spawn(move || earlier.count());
    while !earlier.is_finished() {
        probe();
    }
    let kept = earlier.join().unwrap();
    assert!((1..PROBES / 2).contains(&kept), "{kept} lines were kept");
}

#[test]
fn unrelated_no_proxy_entries_do_not_turn_the_proxy_off() {
    let folder = tempfile::tempdir().unwrap();
    let proxy = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = proxy.local_addr().unwrap();
    // Loopback is never proxied. This address is not loopback, yet it is this same listener.
    let server = format!("0.0.0.0:{}", address.port());
    let cluster = json!({"server": format!("https://{server}"), "insecure-skip-tls-verify": true});
    fs::write(folder.path().join("config"), kubeconfig(cluster)).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_chandler"));
    command.env_clear().env("KUBECONFIG", folder.path().join("config"));
    command.env("HTTPS_PROXY", address.to_string()).env("NO_PROXY", "a.test,,10.0.0.0/8,");
    let child = command.arg("check").stderr(Stdio::piped()).spawn().unwrap();
    let (sender, first_line) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        sender.send(BufReader::new(proxy.accept().unwrap().0).lines().next())
    });
    let said = stderr(&child.wait_with_output().unwrap());
    let request = first_line.recv_timeout(std::time::Duration::from_mins(1)).expect(&said);
    assert_eq!(request.unwrap().unwrap(), format!("CONNECT {server} HTTP/1.1"));
}
