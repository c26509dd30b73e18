//! Who gets in, on the server's own port.

use chandler_e2e::cluster::pki::{Authority, FRONT_PROXY_NAME};
use chandler_e2e::prelude::*;

use super::direct::{Credential, Direct, everywhere, provisions};
use super::embedded::{ECHO, Setup};

fn reader(bed: &Bed) -> Rights {
    Rights(Default::default()).with_local(&bed.api_group, "provisions", "get list")
}

#[test]
fn forged_proxy_headers_get_nowhere() -> Result<()> {
    Bed::test(async |bed| {
        let server = Setup::default().serving(bed, &["data"]).await?;
        let (pki, stranger) = (&bed.cluster.pki, Authority::new("stranger", &bed.dir)?);
        let account = bed.account("nobody", &Rights(Default::default())).await?;
        let from = |ca: &Authority, name| ca.issue_client(name, &[]).map(Credential::Certificate);
        let cases = [
            (Credential::None, 403, "system:anonymous"),
            (Credential::Token(&account.token), 403, &account.user),
            (Credential::Token("not-a-token"), 401, "Unauthorized"),
            (from(&pki.client, "alice")?, 403, "alice"),
            (from(&pki.client, FRONT_PROXY_NAME)?, 403, FRONT_PROXY_NAME),
            (from(&pki.front_proxy, "another-proxy")?, 401, "Unauthorized"),
            (from(&stranger, FRONT_PROXY_NAME)?, 401, "Unauthorized"),
            (Credential::Certificate(pki.serving.issue_server(&[&bed.service_host()])?), 401, ""),
            (from(&pki.front_proxy, FRONT_PROXY_NAME)?, 200, "ProvisionList"),
        ];
        for (index, (credential, code, text)) in cases.into_iter().enumerate() {
            let client = Direct::new(bed, server.port, credential).await?;
            let client = client.with("x-remote-user", "root")?;
            let reply =
                client.with("x-remote-group", "system:masters")?.get(&provisions(bed)).await?;
            ensure!(
                reply.code == code && reply.text.contains(text),
                "case {index}: {}",
                reply.text
            );
        }
        Ok(())
    })
}

#[test]
fn a_token_has_exactly_its_rights_and_its_reviews_are_cached() -> Result<()> {
    Bed::test(async |bed| {
        let server = Setup::default().serving(bed, &["data"]).await?;
        let account = bed.account("reader", &reader(bed)).await?;
        let client = Direct::new(bed, server.port, Credential::Token(&account.token)).await?;
        let path = provisions(bed);

        let burst = futures::future::try_join_all((0..40).map(|_| client.code(&path))).await?;
        assert_eq!(burst, [200; 40]);
        let requests =
            bed.cluster.requests(&format!("system:serviceaccount:{}:api", bed.namespace))?;
        let reviews = requests.iter().filter(|request| request.verb == "create").count();
        ensure!(reviews <= 8, "40 equal requests took {reviews} reviews");

        assert_eq!(client.code(&format!("{path}/data")).await?, 200);
        assert_eq!(client.code(&format!("/apis/{}/v1alpha1", bed.api_group)).await?, 200);
        assert_eq!(client.code(&format!("{path}?watch=1")).await?, 403);
        assert_eq!(client.send("DELETE", &format!("{path}/data"), "").await?.code, 403);
        assert_eq!(client.send("POST", ECHO, "").await?.code, 403);
        assert_eq!(client.with("impersonate-user", "admin")?.code(&path).await?, 403);
        let refusal = client.get(&everywhere(bed, "provisions")).await?.json();
        let expected = format!(
            "provisions.{0} is forbidden: User {1:?} cannot list resource \"provisions\" in API \
             group {0:?} at the cluster scope",
            bed.api_group, account.user
        );
        assert_eq!(refusal["message"], expected);

        bed.account("reader", &Rights(Default::default())).await?;
        wait("the revocation", async || Ok(client.code(&path).await? == 403)).await
    })
}

#[test]
fn a_role_may_name_single_rows_and_mounted_paths() -> Result<()> {
    Bed::test(async |bed| {
        let server = Setup::default().serving(bed, &["mine", "theirs"]).await?;
        let name = bed.name("carol");
        let rows = json!({
            "apiGroups": [bed.api_group], "resources": ["provisions"],
            "resourceNames": ["mine"], "verbs": ["list"],
        });
        let paths = json!({"nonResourceURLs": ["/extra/*"], "verbs": ["post"]});
        bed.create(CLUSTER_ROLE.named(&name).with(json!({"rules": [rows, paths]}))).await?;
        bed.create(CLUSTER_ROLE_BINDING.named(&name).with(json!({
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": name},
            "subjects": [{"kind": "Group", "name": name}],
        })))
        .await?;
        let identity = bed.cluster.pki.client.issue_client("carol", &[&name])?;
        let client = Direct::new(bed, server.port, Credential::Certificate(identity)).await?;

        let echoed = async || Ok(client.send("POST", ECHO, "hello").await?.text == "api got hello");
        wait("the role to take effect", echoed).await?;
        let only = |name| format!("{}?fieldSelector=metadata.name={name}", provisions(bed));
        let list = client.get(&only("mine")).await?.json();
        assert_eq!(list.items("/items").iter().map(Object::name).collect::<Vec<_>>(), ["mine"]);
        assert_eq!(client.code(&only("theirs")).await?, 403);
        assert_eq!(client.code(&provisions(bed)).await?, 403);
        Ok(())
    })
}

#[test]
fn only_the_three_probes_are_open_to_anyone() -> Result<()> {
    Bed::test(async |bed| {
        let server = Setup::default().start(bed).await?;
        let anyone = Direct::new(bed, server.port, Credential::None).await?;
        for path in ["/livez", "/readyz", "/healthz"] {
            assert_eq!(anyone.get(path).await?.text, "ok");
        }
        ensure!(anyone.get("/readyz?verbose").await?.text.contains("[+]authentication ok"));
        for path in ["/readyz/ping", "/apis", "/openapi/v2", "/metrics", ECHO] {
            assert_eq!(anyone.code(path).await?, 403, "{path}");
        }
        Ok(())
    })
}

#[test]
fn a_right_that_the_server_lacks_is_named_and_admits_nobody() -> Result<()> {
    Bed::test(async |bed| {
        let rights = Rights::documented().without("subjectaccessreviews");
        let server = Setup { rights, ..Setup::default() }.serving(bed, &["data"]).await?;
        let account = bed.account("reader", &reader(bed)).await?;
        let client = Direct::new(bed, server.port, Credential::Token(&account.token)).await?;

        let reply = client.get(&provisions(bed)).await?;
        assert_eq!(reply.code, 500);
        ensure!(reply.text.contains("cannot create subjectaccessreviews"), "{}", reply.text);
        assert_eq!(client.code("/apis").await?, 200, "discovery needs no review");
        Ok(())
    })
}
