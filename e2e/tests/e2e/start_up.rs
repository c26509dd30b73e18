//! Starting with something wrong, or with something not there yet.

use chandler_e2e::prelude::*;

use crate::life_cycle::whole_life;

#[test]
fn a_wrong_flag_or_file_gives_one_line_that_names_the_cause() -> Result<()> {
    Bed::test(async |bed| {
        std::fs::write(bed.dir.join("junk"), "{ token: hunter2")?;
        let junk = bed.dir.join("junk").display().to_string();
        let (_, other_key) = bed.cluster.pki.serving.issue_server(&[])?.write(&bed.dir, "other")?;
        let cases = [
            ("--no-such-flag".to_owned(), "no-such-flag"),
            ("--timeout=soon".to_owned(), "--timeout"),
            ("--controllers=resiser".to_owned(), "resiser"),
            (format!("--kubeconfig={junk}-absent"), "junk-absent"),
            (format!("--kubeconfig={junk}"), "kubeconfig"),
            (format!("--tls-cert-file={junk}-absent"), "junk-absent"),
            (format!("--tls-cert-file={junk}"), "junk"),
            (format!("--tls-private-key-file={}", other_key.display()), "other.key"),
            ("--csi-address=csi.sock".to_owned(), "--csi-address"),
            (format!("--csi-address={junk}"), "not a socket"),
            (format!("--csi-address={}", bed.dir.display()), "not a socket"),
            (format!("--secure-port={}", bed.cluster.port), "in use"),
        ];
        for (flag, cause) in cases {
            let chandler = bed.chandler().api().args([&flag]).start().await?;
            assert!(!chandler.exited().await?.success(), "{flag}");
            let log = chandler.log();
            assert!(log.lines().count() == 1 && log.contains(cause), "{flag} gave {log}");
            assert!(!log.contains("hunter2"), "{flag} gave away a file's content: {log}");
        }
        Ok(())
    })
}

#[test]
fn a_missing_right_is_named_by_verb_and_resource_and_works_once_granted() -> Result<()> {
    Bed::test(async |bed| {
        let driver = bed.driver().await?;
        let no_create = Rights::documented().without_verb("persistentvolumes", "create");
        let no_list = no_create.clone().without_verb("storageclasses", "list");
        let chandler = bed.chandler().rights(no_list).start().await?;
        chandler.logged("cannot list storageclasses").await?;
        assert_ne!(chandler.get("/readyz").await?.0, 200);

        bed.account(&chandler.hostname, &no_create).await?;
        chandler.ready().await?;
        let grant = async {
            chandler.logged("cannot create persistentvolumes").await?;
            bed.account(&chandler.hostname, &Rights::documented()).await
        };
        tokio::try_join!(whole_life(bed, &driver), grant).map(drop)
    })
}

#[test]
fn a_driver_that_is_not_up_yet_is_waited_for() -> Result<()> {
    Bed::test(async |bed| {
        let chandler = bed.chandler().start().await?;
        chandler.logged("aiting for the CSI driver").await?;
        let (status, why) = chandler.get("/readyz").await?;
        assert!(status != 200 && why.contains("[-]driver"), "{status} {why}");
        assert_eq!(chandler.get("/livez").await?.0, 200);

        let driver = bed.driver().await?;
        chandler.ready().await?;
        whole_life(bed, &driver).await
    })
}

#[test]
fn a_kube_apiserver_that_is_not_up_yet_is_waited_for() -> Result<()> {
    Bed::private(ClusterOptions::default(), async |bed| {
        let driver = bed.driver().await?;
        let chandler = bed.chandler().args(["--leader-election"]).api().start().await?;
        chandler.ready().await?;
        chandler.stop().await?;
        bed.cluster.api_server.kill();

        chandler.restart().await?;
        chandler.logged("aiting for kube-apiserver").await?;
        assert_ne!(chandler.get("/readyz").await?.0, 200);
        bed.cluster.restart_api_server().await?;
        chandler.ready().await?;
        whole_life(bed, &driver).await
    })
}
