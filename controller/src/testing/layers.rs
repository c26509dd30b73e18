//! Checks that imports go down the layers, and never from one part into another.

use std::fs;
use std::path::Path;

/// From the bottom up. Tests in any layer may use `testing`.
const LAYERS: [&str; 8] =
    ["base", "clients", "cache", "model", "engine", "parts", "runtime", "live"];

/// What is wrong with a source file, whose path is given from `src`.
fn violations(file: &str, source: &str) -> Vec<String> {
    let module: Vec<_> = file.trim_end_matches(".rs").trim_end_matches("/mod").split('/').collect();
    let mut found = Vec::new();
    for line in source.lines().filter(|line| !line.trim_start().starts_with("//")) {
        for path in line.split(|c: char| !c.is_alphanumeric() && !matches!(c, '_' | ':')) {
            if let Some(target) = resolve(&module, path, line.starts_with(' '))
                && !may_import(&module, &target)
            {
                found.push(format!("{file} imports {path}"));
            }
        }
        // A method added from above could be called from below with no import to show for it.
        if line.starts_with("impl State") && module[0] != "engine" {
            found.push(format!("{file} adds methods to State"));
        }
    }
    found
}

/// The path from the crate's root, if it starts with `crate` or `super`.
fn resolve<'a>(module: &[&'a str], path: &'a str, is_indented: bool) -> Option<Vec<&'a str>> {
    let segments: Vec<_> = path.split("::").collect();
    let ups = segments.iter().take_while(|segment| **segment == "super").count();
    match segments[..] {
        ["crate", _, ..] => Some(segments[1..].to_vec()),
        // In a module of tests, one `super` is the file itself.
        ["super", ..] if is_indented && ups == 1 => None,
        ["super", _, ..] => {
            Some([&module[..module.len().saturating_sub(ups)], &segments[ups..]].concat())
        }
        _ => None,
    }
}

fn may_import(from: &[&str], to: &[&str]) -> bool {
    let rank = |layer: &str| LAYERS.iter().position(|known| *known == layer);
    match (from, to) {
        (_, ["testing", ..]) => true,
        (["parts", own, ..], ["parts", other, ..]) => own == other,
        // A name at the crate's root is a re-export, which could come from any layer.
        _ => rank(to[0]).is_some_and(|target| Some(target) <= rank(from[0])),
    }
}

fn check(root: &Path, folder: &Path, found: &mut Vec<String>) -> usize {
    let mut files = 0;
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            files += check(root, &path, found);
        } else {
            let file = path.strip_prefix(root).unwrap().to_str().unwrap();
            found.extend(violations(file, &fs::read_to_string(&path).unwrap()));
            files += 1;
        }
    }
    files
}

#[test]
fn imports_go_down_the_layers_and_no_part_imports_another() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut found = Vec::new();
    for entry in fs::read_dir(&root).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        if LAYERS.contains(&name.as_str()) {
            assert!(check(&root, &root.join(name), &mut found) > 0);
        } else if name != "lib.rs" && name != "testing" {
            found.push(format!("{name} is in no layer"));
        }
    }
    assert_eq!(found, [""; 0]);
}

#[test]
fn each_way_around_the_layers_is_found() {
    let cases = [
        ("engine/view.rs", "use crate::model::queue::Key;", true),
        ("engine/view.rs", "use super::State;", true),
        ("runtime/parts.rs", "use crate::parts::{attacher, resizer};", true),
        ("parts/resizer/expand.rs", "use crate::parts::resizer::status::record;", true),
        ("engine/view.rs", "use crate::runtime::parts;", false),
        ("cache/class.rs", "    let key = crate::model::queue::Key::new();", false),
        ("cache/class.rs", "use crate::{engine, model};", false),
        ("cache/class.rs", "use crate::Controller;", false),
        ("parts/resizer/expand.rs", "use crate::parts::provisioner::capacity;", false),
        ("parts/resizer/expand.rs", "use super::super::attacher::Step;", false),
        ("parts/resizer/mod.rs", "use super::{attacher, provisioner};", false),
        ("runtime/lead.rs", "impl State {", false),
    ];
    for (file, line, is_allowed) in cases {
        assert_eq!(violations(file, line).is_empty(), is_allowed, "{file}: {line}");
    }
}
