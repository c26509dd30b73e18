//! Generates the bindings, with no need for `protoc`, and the calls of the macros in
//! `src/redact.rs`. Which requests carry secrets is read from the descriptor, not from a list.

use std::error::Error;
use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

use protox::prost_reflect::{DescriptorPool, MessageDescriptor};

/// The CSI specification gives this name to every field that holds secrets.
const SECRETS: &str = "secrets";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = protox::compile(["csi.proto"], ["proto"])?;
    let pool = DescriptorPool::from_file_descriptor_set(files.clone())?;

    let mut macro_calls = String::new();
    let mut with_secrets = Vec::new();
    for message in pool.all_messages() {
        let name = message.name();
        let is_request = is_request(&pool, &message);
        check_secret_fields(&message, is_request)?;
        if message.get_field_by_name(SECRETS).is_some() {
            let fields = message.fields().map(|field| field.name().to_owned());
            let others = Vec::from_iter(fields.filter(|field| field != SECRETS)).join(", ");
            writeln!(macro_calls, "request_with_secrets!({name} {{ {others} }});")?;
            with_secrets.push(format!(".{}", message.full_name()));
        } else if is_request {
            writeln!(macro_calls, "request_without_secrets!({name});")?;
        }
    }
    fs::write(Path::new(&env::var("OUT_DIR")?).join("requests.rs"), macro_calls)?;

    tonic_prost_build::configure()
        .btree_map(".")
        .skip_debug(with_secrets)
        .build_transport(false)
        // So that a new call adds no required method to a released trait.
        .generate_default_stubs(true)
        .type_attribute(
            ".",
            r#"#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(rename_all = "snake_case"))]"#,
        )
        .compile_fds(files)?;
    Ok(())
}

fn is_request(pool: &DescriptorPool, message: &MessageDescriptor) -> bool {
    pool.services().any(|service| service.methods().any(|method| method.input() == *message))
}

/// Fails the build for a field that looks like a secret and that `src/redact.rs` would not hide.
fn check_secret_fields(message: &MessageDescriptor, is_request: bool) -> Result<(), String> {
    for field in message.fields() {
        let is_redacted = is_request && field.name() == SECRETS;
        if field.name().contains("secret") && !is_redacted {
            return Err(format!(
                "{} would be printed: only a request's own `{SECRETS}` field is redacted",
                field.full_name()
            ));
        }
    }
    Ok(())
}
