//! A client that sends raw requests, to the server's own port or to kube-apiserver.

use base64::prelude::{BASE64_STANDARD, Engine};
use chandler_e2e::cluster::pki::Identity;
use chandler_e2e::prelude::*;
use futures::{AsyncBufReadExt, StreamExt, stream::BoxStream};
use http::{HeaderMap, Request, Response};
use kube::client::Body;

/// What a client shows to say who it is.
pub enum Credential<'a> {
    None,
    Token(&'a str),
    Certificate(Identity),
}

pub struct Direct {
    client: kube::Client,
    headers: HeaderMap,
}

pub struct Reply {
    pub code: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl Reply {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap_or_default()
    }
}

impl Direct {
    pub async fn new(bed: &Bed, port: u16, credential: Credential<'_>) -> Result<Self> {
        Self::trusting(&bed.cluster.pki.serving.pem(), bed, port, credential).await
    }

    /// A client with a certificate of the group `system:masters`.
    pub async fn admin(bed: &Bed, port: u16) -> Result<Self> {
        let identity = bed.cluster.pki.client.issue_client("admin", &["system:masters"])?;
        Self::new(bed, port, Credential::Certificate(identity)).await
    }

    pub async fn trusting(
        authority: &str,
        bed: &Bed,
        port: u16,
        credential: Credential<'_>,
    ) -> Result<Self> {
        let encode = |pem: &str| BASE64_STANDARD.encode(pem);
        let mut file = bed.cluster.kubeconfig_for(port, "", &bed.namespace);
        let cluster = &mut file["clusters"][0]["cluster"];
        cluster["certificate-authority-data"] = encode(authority).into();
        if port != bed.cluster.port {
            cluster["tls-server-name"] = bed.service_host().into();
        }
        file["users"][0]["user"] = match credential {
            Credential::None => json!({}),
            Credential::Token(token) => json!({"token": token}),
            Credential::Certificate(Identity { certificate, key }) => {
                json!({"client-certificate-data": encode(&certificate), "client-key-data": encode(&key)})
            }
        };
        let path = bed.dir.join("direct.kubeconfig");
        std::fs::write(&path, file.to_string())?;
        Ok(Self { client: chandler_e2e::cluster::client(&path).await?, headers: HeaderMap::new() })
    }

    /// The same client, with one more header on each request.
    pub fn with(&self, name: &'static str, value: &str) -> Result<Self> {
        let mut headers = self.headers.clone();
        headers.append(name, value.parse()?);
        Ok(Self { client: self.client.clone(), headers })
    }

    pub async fn get(&self, path: &str) -> Result<Reply> {
        self.send("GET", path, "").await
    }

    pub async fn code(&self, path: &str) -> Result<u16> {
        Ok(self.get(path).await?.code)
    }

    pub async fn send(&self, method: &str, path: &str, body: &str) -> Result<Reply> {
        let (head, body) = self.open(method, path, body).await?.into_parts();
        let text = String::from_utf8(body.collect_bytes().await?.into())?;
        Ok(Reply { code: head.status.as_u16(), headers: head.headers, text })
    }

    /// Sends a request, and leaves the body of its reply unread.
    pub async fn open(&self, method: &str, path: &str, body: &str) -> Result<Response<Body>> {
        Ok(self.client.send(self.request(method, path, body)?.map(Body::from)).await?)
    }

    pub async fn watch(&self, path: &str, query: &str) -> Result<Events> {
        let request = self.request("GET", &format!("{path}?watch=true&{query}"), "")?;
        Ok(Events(self.client.request_stream(request).await?.lines().boxed()))
    }

    fn request(&self, method: &str, path: &str, body: &str) -> Result<Request<Vec<u8>>> {
        let mut request = Request::builder().method(method).uri(path).body(body.into())?;
        request.headers_mut().clone_from(&self.headers);
        Ok(request)
    }
}

/// The events of one watch.
pub struct Events(BoxStream<'static, std::io::Result<String>>);

impl Events {
    /// The next event, or `None` after a clean end.
    pub async fn next(&mut self) -> Result<Option<Value>> {
        let line = tokio::time::timeout(chandler_e2e::wait::DEADLINE, self.0.next()).await;
        let line = line.context("no event came")?.transpose()?;
        Ok(line.map(|line| serde_json::from_str(&line)).transpose()?)
    }

    /// The object of the next event, which must be of this type.
    pub async fn expect(&mut self, event_type: &str) -> Result<Value> {
        let mut event = self.next().await?.context("the watch ended")?;
        ensure!(event["type"] == event_type, "expected {event_type}, got {event}");
        Ok(event["object"].take())
    }
}

/// The path of a served resource, in all namespaces.
pub fn everywhere(bed: &Bed, plural: &str) -> String {
    format!("/apis/{}/v1alpha1/{plural}", bed.api_group)
}

/// The path of the Provisions in the bed's namespace.
pub fn provisions(bed: &Bed) -> String {
    everywhere(bed, &format!("namespaces/{}/provisions", bed.namespace))
}
