//! One layer, and the images that are made of it.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};
use tar::{Builder, EntryType, Header};

use crate::elf;

const PARTS: [&str; 4] = ["provisioner", "attacher", "resizer", "snapshotter"];

/// Writes Chandler's five images into `folder`, and returns each one's name and archive.
///
/// Drivers' charts set only `image` and `args`, so each sidecar needs its own entry point.
pub fn chandler_images(
    binary: &Path,
    repository: &str,
    tag: &str,
    folder: &Path,
) -> Result<Vec<(String, PathBuf)>> {
    multi_architecture_images(&[binary.to_owned()], repository, tag, folder)
}

/// The same from one binary for each architecture, of which a node then pulls its own.
pub fn multi_architecture_images(
    binaries: &[PathBuf],
    repository: &str,
    tag: &str,
    folder: &Path,
) -> Result<Vec<(String, PathBuf)>> {
    ensure!(!binaries.is_empty(), "an image needs a binary");
    let links = PARTS.map(|part| format!("csi-{part}"));
    let mut layers: Vec<Layer> = Vec::new();
    for binary in binaries {
        let layer = Layer::new(binary, "chandler", &links)?;
        let is_new = layers.iter().all(|other| other.architecture != layer.architecture);
        ensure!(is_new, "{} is a second binary for {}", binary.display(), layer.architecture);
        layers.push(layer);
    }
    let sidecars = PARTS.map(|part| (format!("-{part}"), format!("/csi-{part}")));
    let mut images = Vec::new();
    for (suffix, program) in [(String::new(), "/chandler".to_owned())].into_iter().chain(sidecars) {
        let name = format!("{repository}{suffix}:{tag}");
        let archive = folder.join(format!("chandler{suffix}.tar"));
        let variants: Vec<_> =
            layers.iter().map(|layer| Variant::new(layer, &[&program])).collect();
        write_archive(&name, &variants, &archive)?;
        images.push((name, archive));
    }
    Ok(images)
}

/// A file system that holds one static program.
pub struct Layer {
    blob: Blob,
    architecture: &'static str,
}

impl Layer {
    /// Puts `program` at `/name`, with `links` to it beside it.
    pub fn new(program: &Path, name: &str, links: &[String]) -> Result<Self> {
        let blame = || format!("cannot put {} in an image", program.display());
        let bytes = fs::read(program).with_context(blame)?;
        let architecture = elf::static_architecture(&bytes).with_context(blame)?;
        let mut tar = Builder::new(Vec::new());
        append(&mut tar, name, 0o555, &bytes)?;
        for link in links {
            tar.append_link(&mut header(EntryType::Symlink, 0o777, 0), link, name)?;
        }
        Ok(Self { blob: Blob::new("layer.v1.tar", tar.into_inner()?), architecture })
    }

    /// Writes the image `name` (`REPOSITORY:TAG`) as an archive.
    ///
    /// It runs as user 0, as the Go sidecars do: a driver that runs as root owns its socket.
    pub fn write_image(&self, name: &str, entrypoint: &[&str], archive: &Path) -> Result<()> {
        write_archive(name, &[Variant::new(self, entrypoint)], archive)
    }
}

/// What an image has for one architecture.
struct Variant<'a> {
    layer: &'a Layer,
    config: Blob,
    manifest: Blob,
}

impl<'a> Variant<'a> {
    fn new(layer: &'a Layer, entrypoint: &[&str]) -> Self {
        let config = json!({
            "architecture": layer.architecture,
            "os": "linux",
            "config": {"Entrypoint": entrypoint, "WorkingDir": "/"},
            "rootfs": {"type": "layers", "diff_ids": [layer.blob.descriptor()["digest"]]},
        });
        let config = Blob::new("config.v1+json", config.to_string().into());
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": "application/vnd.oci.image.manifest.v1+json",
            "config": config.descriptor(),
            "layers": [layer.blob.descriptor()],
        });
        Self { layer, config, manifest: Blob::new("manifest.v1+json", manifest.to_string().into()) }
    }

    fn descriptor(&self) -> Value {
        let mut descriptor = self.manifest.descriptor();
        descriptor["platform"] = json!({"architecture": self.layer.architecture, "os": "linux"});
        descriptor
    }
}

fn write_archive(name: &str, variants: &[Variant], archive: &Path) -> Result<()> {
    let index = json!({
        "schemaVersion": 2,
        "mediaType": "application/vnd.oci.image.index.v1+json",
        "manifests": Vec::from_iter(variants.iter().map(Variant::descriptor)),
    });
    let index = Blob::new("index.v1+json", index.to_string().into());
    let mut blobs: Vec<_> =
        variants.iter().flat_map(|it| [&it.manifest, &it.config, &it.layer.blob]).collect();
    let mut files = vec![("oci-layout", json!({"imageLayoutVersion": "1.0.0"}))];
    let mut entry = if let [only] = variants {
        // Docker's own format has one architecture for a name.
        let (config, layer) = (only.config.path(), only.layer.blob.path());
        let docker = json!({"Config": config, "RepoTags": [name], "Layers": [layer]});
        files.push(("manifest.json", json!([docker])));
        only.manifest.descriptor()
    } else {
        blobs.push(&index);
        index.descriptor()
    };
    entry["annotations"] = json!({
        "io.containerd.image.name": name,
        "org.opencontainers.image.ref.name": name.rsplit(':').next(),
    });
    files.push(("index.json", json!({"schemaVersion": 2, "manifests": [entry]})));
    let write = || {
        let mut tar = Builder::new(BufWriter::new(File::create(archive)?));
        for (path, content) in files {
            append(&mut tar, path, 0o644, content.to_string().as_bytes())?;
        }
        for blob in blobs {
            append(&mut tar, &blob.path(), 0o644, &blob.bytes)?;
        }
        tar.into_inner()?.flush()
    };
    write().with_context(|| format!("cannot write {}", archive.display()))
}

struct Blob {
    media_type: &'static str,
    sha256: String,
    bytes: Vec<u8>,
}

impl Blob {
    fn new(media_type: &'static str, bytes: Vec<u8>) -> Self {
        let sha256 = digest(&SHA256, &bytes).as_ref().iter().map(|b| format!("{b:02x}")).collect();
        Self { media_type, sha256, bytes }
    }

    fn path(&self) -> String {
        format!("blobs/sha256/{}", self.sha256)
    }

    fn descriptor(&self) -> Value {
        json!({
            "mediaType": format!("application/vnd.oci.image.{}", self.media_type),
            "digest": format!("sha256:{}", self.sha256),
            "size": self.bytes.len(),
        })
    }
}

fn append(tar: &mut Builder<impl Write>, path: &str, mode: u32, bytes: &[u8]) -> io::Result<()> {
    tar.append_data(&mut header(EntryType::Regular, mode, bytes.len()), path, bytes)
}

fn header(kind: EntryType, mode: u32, size: usize) -> Header {
    let mut header = Header::new_ustar();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size as u64);
    header.set_uid(0);
    header.set_gid(0);
    header
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use super::*;

    fn unpack(archive: &[u8]) -> BTreeMap<String, Vec<u8>> {
        let mut archive = tar::Archive::new(archive);
        let entries = archive.entries().unwrap().map(Result::unwrap).map(|mut entry| {
            let mut bytes = Vec::new();
            io::copy(&mut entry, &mut bytes).unwrap();
            (entry.path().unwrap().display().to_string(), bytes)
        });
        entries.collect()
    }

    #[test]
    fn five_images_share_one_layer_and_differ_in_their_entry_points() {
        let folder = tempfile::tempdir().unwrap();
        let binary = folder.path().join("binary");
        fs::write(&binary, elf::sample(elf::X86_64, 1)).unwrap();
        let (mut layers, mut entries) = (BTreeSet::new(), Vec::new());
        for (name, archive) in chandler_images(&binary, "r.test/c", "1", folder.path()).unwrap() {
            let files = unpack(&fs::read(archive).unwrap());
            let read = |path: &str| serde_json::from_slice::<Value>(&files[path]).unwrap();
            let docker = read("manifest.json")[0].take();
            let config = read(docker["Config"].as_str().unwrap());
            entries.push(format!("{name} {}", config["config"]["Entrypoint"][0].as_str().unwrap()));
            layers.insert(unpack(&files[docker["Layers"][0].as_str().unwrap()]));
        }
        let expected = [
            "r.test/c:1 /chandler",
            "r.test/c-provisioner:1 /csi-provisioner",
            "r.test/c-attacher:1 /csi-attacher",
            "r.test/c-resizer:1 /csi-resizer",
            "r.test/c-snapshotter:1 /csi-snapshotter",
        ];
        assert_eq!(entries, expected);
        let names: Vec<_> = layers.iter().flat_map(BTreeMap::keys).collect();
        let links = ["csi-attacher", "csi-provisioner", "csi-resizer", "csi-snapshotter"];
        assert_eq!(names, [&["chandler"][..], &links].concat());
    }

    #[test]
    fn an_image_of_two_binaries_gives_each_architecture_its_own() {
        let folder = tempfile::tempdir().unwrap();
        let programs = [elf::AARCH64, elf::X86_64].map(|machine| elf::sample(machine, 1));
        let binaries = ["first", "second"].map(|name| folder.path().join(name));
        for (binary, program) in binaries.iter().zip(&programs) {
            fs::write(binary, program).unwrap();
        }
        let write = |binaries: &[PathBuf]| {
            multi_architecture_images(binaries, "r.test/c", "1", folder.path())
        };
        for (_, archive) in write(&binaries).unwrap() {
            let files = unpack(&fs::read(archive).unwrap());
            let blob = |descriptor: &Value| {
                &files[&descriptor["digest"].as_str().unwrap().replace("sha256:", "blobs/sha256/")]
            };
            let parse = |bytes: &[u8]| serde_json::from_slice::<Value>(bytes).unwrap();
            let index = parse(blob(&parse(&files["index.json"])["manifests"][0]));
            for (n, architecture) in ["arm64", "amd64"].into_iter().enumerate() {
                let entry = &index["manifests"][n];
                let manifest = parse(blob(entry));
                assert_eq!(entry["platform"]["architecture"], architecture);
                assert_eq!(parse(blob(&manifest["config"]))["architecture"], architecture);
                assert_eq!(unpack(blob(&manifest["layers"][0]))["chandler"], programs[n]);
            }
        }
        let twice = write(&[binaries[0].clone(), binaries[0].clone()]).unwrap_err();
        assert!(twice.to_string().ends_with("is a second binary for arm64"), "{twice}");
    }
}
