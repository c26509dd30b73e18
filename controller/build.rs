//! Turns `proto/kubernetes.proto` into the tables of `clients/cluster/protobuf/schema.rs`.

use std::error::Error;
use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

use protox::prost_reflect::{DescriptorPool, FieldDescriptor, Kind};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = protox::compile(["kubernetes.proto"], ["proto"])?;
    let pool = DescriptorPool::from_file_descriptor_set(files)?;

    let (mut code, mut all) = (String::new(), Vec::new());
    for message in pool.all_messages().filter(|message| !message.is_map_entry()) {
        let (name, item) = (message.name(), message.name().to_uppercase());
        let fields = message.fields().map(field).collect::<Result<Vec<_>, _>>()?.join(", ");
        writeln!(
            code,
            "static {item}: Message = Message {{ name: {name:?}, fields: &[{fields}] }};"
        )?;
        all.push(format!("&{item}"));
    }
    writeln!(code, "static MESSAGES: &[&Message] = &[{}];", all.join(", "))?;
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("kubernetes.rs"), code)?)
}

fn field(field: FieldDescriptor) -> Result<String, String> {
    let (name, number) = (field.name(), field.number());
    let (shape, kind) = match field.kind() {
        Kind::Message(entry) if field.is_map() => ("Map", entry.map_entry_value_field().kind()),
        kind if field.is_list() => ("Repeated", kind),
        kind if name == "inline" => ("Inline", kind),
        // Go writes a zero time as an empty message, and as null in JSON.
        Kind::Message(time) if time.name() == "Time" => ("Plain", Kind::Message(time)),
        kind if field.supports_presence() => ("Optional", kind),
        kind => ("Plain", kind),
    };
    let of = match kind {
        Kind::String => "Text".to_owned(),
        Kind::Bool => "Bool".to_owned(),
        Kind::Int32 => "Int".to_owned(),
        Kind::Message(message) => match message.name() {
            single @ ("Time" | "Quantity" | "Embedded") => single.to_owned(),
            other => format!("Message(&{})", other.to_uppercase()),
        },
        _ => return Err(format!("{} has a type that cannot be decoded", field.full_name())),
    };
    Ok(format!(
        "Field {{ name: {name:?}, number: {number}, shape: Shape::{shape}, of: Type::{of} }}"
    ))
}
