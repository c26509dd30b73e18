//! Headless Chromium, driven over WebDriver.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::Request;
use http_body_util::{BodyExt, Full};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::keeper;
use crate::object::Object;
use crate::process::{Process, free_port};
use crate::wait::{DEADLINE, eventually};

const FLAGS: &[&str] = &[
    "--headless",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--no-first-run",
    // Chromium ends when chromedriver's end of the pipe closes.
    "--remote-debugging-pipe",
    // Nothing may leave loopback.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
];

/// One browser with one window. It ends when dropped.
pub struct Browser {
    session: String,
    _driver: Process,
    _home: TempDir,
}

impl Browser {
    /// Starts `chromedriver` from `PATH`. The browser accepts any serving certificate.
    pub async fn start() -> Result<Self> {
        let (home, port) = (keeper::scratch("browser-")?, free_port()?);
        let mut command = Command::new("chromedriver");
        command.arg(format!("--port={port}")).env("HOME", home.path()).env("TMPDIR", home.path());
        let driver = Process::spawn(command, &home.path().join("chromedriver.log"))
            .context("the browser tests need the packages chromium and chromium-driver")?;
        let sessions = format!("http://127.0.0.1:{port}/session");
        driver.logged("started successfully").await?;

        let mut args = FLAGS.to_vec();
        // Chromium's sandbox refuses to run as root.
        args.extend(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        let capabilities = json!({"capabilities": {"alwaysMatch": {
            "acceptInsecureCerts": true,
            "timeouts": {"script": DEADLINE.as_millis()},
            "goog:chromeOptions": {"args": args},
            "goog:loggingPrefs": {"browser": "WARNING"},
        }}});
        let session =
            format!("{sessions}/{}", post(&sessions, capabilities).await?.text("/sessionId"));
        Ok(Self { session, _driver: driver, _home: home })
    }

    /// Loads a page.
    pub async fn open(&self, url: &str) -> Result<()> {
        self.send("url", json!({"url": url})).await.map(drop)
    }

    /// Runs a function body in the page, with `args` as its `arguments`. A promise is awaited.
    pub async fn run(&self, script: &str, args: Value) -> Result<Value> {
        self.send("execute/sync", json!({"script": script, "args": args})).await
    }

    /// The visible text of the elements that match a CSS selector, one after the other.
    pub async fn text(&self, selector: &str) -> Result<String> {
        let script =
            "return [...document.querySelectorAll(arguments[0])].map(e => e.innerText).join('\\n')";
        Ok(self.run(script, json!([selector])).await?.text("").to_owned())
    }

    /// Waits until [`Self::text`] contains `wanted`, and returns the whole of it.
    pub async fn shows(&self, selector: &str, wanted: &str) -> Result<String> {
        eventually(&format!("{selector} to show {wanted:?}"), async || {
            let text = self.text(selector).await?;
            ensure!(text.contains(wanted), "it shows {text:?}");
            Ok(text)
        })
        .await
    }

    /// Presses and releases each key, in WebDriver's notation: `\u{e004}` is Tab, for example.
    pub async fn press(&self, keys: &str) -> Result<()> {
        let strokes = keys
            .chars()
            .flat_map(|key| ["keyDown", "keyUp"].map(|step| json!({"type": step, "value": key})));
        let keyboard = json!({"type": "key", "id": "keyboard", "actions": Vec::from_iter(strokes)});
        self.send("actions", json!({"actions": [keyboard]})).await.map(drop)
    }

    /// Sends a command of the DevTools protocol, such as `Emulation.setDeviceMetricsOverride`.
    pub async fn devtools(&self, command: &str, parameters: Value) -> Result<Value> {
        self.send("goog/cdp/execute", json!({"cmd": command, "params": parameters})).await
    }

    /// The window as a PNG.
    pub async fn screenshot(&self) -> Result<Vec<u8>> {
        let reply = self.devtools("Page.captureScreenshot", json!({})).await?;
        Ok(BASE64_STANDARD.decode(reply.text("/data"))?)
    }

    /// The console's warnings and errors since the last call.
    pub async fn console(&self) -> Result<Vec<String>> {
        let entries = self.send("se/log", json!({"type": "browser"})).await?;
        Ok(entries.items("").iter().map(|entry| entry.text("/message").to_owned()).collect())
    }

    async fn send(&self, command: &str, body: Value) -> Result<Value> {
        post(&format!("{}/{command}", self.session), body).await
    }
}

async fn post(url: &str, body: Value) -> Result<Value> {
    let request = Request::post(url).body(Full::new(Bytes::from(body.to_string())))?;
    let reply = Client::builder(TokioExecutor::new()).build_http().request(request).await?;
    let is_success = reply.status().is_success();
    let mut reply: Value = serde_json::from_slice(&reply.into_body().collect().await?.to_bytes())?;
    ensure!(is_success, "the browser failed: {}", reply.text("/value/message"));
    Ok(reply["value"].take())
}
