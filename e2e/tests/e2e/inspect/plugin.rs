//! The binary as a kubectl plugin, and kubectl's conventions.

use std::fs;
use std::os::unix::fs::symlink;

use chandler_e2e::process::{built, output};

use super::*;

#[test]
fn kubectl_runs_and_completes_the_plugin() -> Result<()> {
    Bed::test(async |bed| {
        for name in ["kubectl-chandler", "kubectl_complete-chandler"] {
            symlink(built("chandler")?, bed.dir.join(name))?;
        }
        bed.create(bed.pod("web", &["data"])).await?;
        let kubectl = async |args: &[&str]| {
            let mut command = std::process::Command::new(bed.cluster.bin().join("kubectl"));
            command
                .env_clear()
                .env("PATH", &bed.dir)
                .env("HOME", &bed.dir)
                .env("KUBECONFIG", admin(bed));
            command.args(args);
            outcome(command).await
        };
        let (code, story) = kubectl(&[
            "chandler",
            "why",
            "po/web",
            "-n",
            &bed.namespace,
            "--api-group",
            &bed.api_group,
        ])
        .await?;
        assert!(code == Some(0) && story.contains("ClaimMissing"), "{story}");
        let (code, help) = kubectl(&["chandler", "--csi-address=/none"]).await?;
        assert!(code == Some(2) && help.contains("Usage: kubectl chandler"), "{help}");
        assert!(kubectl(&["chandler", "check", "--help"]).await?.1.contains("--patch"));

        for (typed, wanted) in [
            (&["w"][..], "why\n:4\n"),
            (&["why", "p"], "pod/\npvc/\n:6\n"),
            (&["why", "--wa"], "--watch\n:4\n"),
            (&["why", "-o", "j"], "json\n:4\n"),
            (&["why", "-n", &bed.namespace, "pod/w"], "pod/web\n:4\n"),
        ] {
            let (_, offered) = kubectl(&[&["__complete", "chandler"], typed].concat()).await?;
            assert!(offered.starts_with(wanted), "{typed:?} gives {offered}");
        }

        let mut script = bed.tool(admin(bed))?;
        script.args(["completion", "bash"]);
        let script = output(script).await?
            + "COMP_WORDS=(chandler why --wa); COMP_CWORD=2; _chandler chandler --wa why; echo $COMPREPLY";
        let mut bash = std::process::Command::new("bash");
        bash.args(["-c", &script]);
        assert_eq!(output(bash).await?, "--watch\n");
        Ok(())
    })
}

#[test]
fn the_kubeconfig_its_contexts_and_colour_work_as_with_kubectl() -> Result<()> {
    Bed::test(async |bed| {
        bed.create(bed.pod("web", &["data"])).await?;
        let mut config: Value = serde_json::from_slice(&fs::read(admin(bed))?)?;
        let other = json!({"name": "other", "context": {"namespace": bed.namespace}});
        let other = config["contexts"][0].clone().with(other);
        config["contexts"].as_array_mut().context("no contexts")?.push(other);
        fs::create_dir(bed.dir.join(".kube"))?;
        fs::write(bed.dir.join(".kube/config"), config.to_string())?;

        let why = async |flags: &[&str], variables: &[(&str, &str)]| {
            let mut command = bed.tool(admin(bed))?;
            command.env_remove("KUBECONFIG").envs(variables.iter().copied());
            command.args(["why", "pod/web", "--api-group", &bed.api_group]).args(flags);
            outcome(command).await
        };
        let (code, error) = why(&[], &[]).await?;
        assert!(
            code == Some(1) && error.contains("there is no pod/web in the namespace default"),
            "{error}"
        );
        assert!(why(&["--context=absent"], &[]).await?.1.contains("no context named absent"));
        let force = ("CLICOLOR_FORCE", "1");
        assert!(why(&["--context=other"], &[force]).await?.1.contains("\x1b[31m"));
        let (_, plain) = why(&["--context=other"], &[force, ("NO_COLOR", "1")]).await?;
        assert!(plain.contains("ClaimMissing") && !plain.contains('\x1b'), "{plain}");
        Ok(())
    })
}
