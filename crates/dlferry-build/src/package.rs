//! What Cargo knows about the package whose build script is running.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use serde_json::{Value, json};

use crate::{Result, TARGET};

pub struct Package {
    pub name: String,
    pub edition: String,
    pub folder: PathBuf,
    /// The crate's root file, such as `src/lib.rs`.
    pub root: PathBuf,
    pub out_dir: PathBuf,
    /// The text of its workspace's `Cargo.lock`, if there is one.
    pub lock: String,
    /// The features that are on.
    pub features: Vec<String>,
    /// A line of a manifest for each dependency that it lists for the GPU.
    pub dependencies: Vec<String>,
}

/// One of the environment variables that Cargo gives a build script.
pub fn from_cargo(name: &str) -> Result<String> {
    env::var(name)
        .map_err(|_| format!("{name} is not set; call this function from build.rs").into())
}

/// A TOML string, which is written as a JSON one is.
pub fn quoted(text: impl AsRef<Path>) -> Value {
    json!(text.as_ref().to_string_lossy())
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

impl Package {
    pub fn current() -> Result<Self> {
        let folder = PathBuf::from(from_cargo("CARGO_MANIFEST_DIR")?);
        let name = from_cargo("CARGO_PKG_NAME")?;
        let manifest = folder.join("Cargo.toml");
        println!("cargo::rerun-if-changed={}", manifest.display());
        let output = Command::new(from_cargo("CARGO")?)
            .args(["metadata", "--no-deps", "--format-version=1", "--manifest-path"])
            .arg(manifest)
            .output()?;
        if !output.status.success() {
            Err(String::from_utf8_lossy(&output.stderr))?;
        }
        let metadata: Value = serde_json::from_slice(&output.stdout)?;
        let package = items(&metadata["packages"]).find(|it| it["name"] == *name);
        let package = package.ok_or("Cargo does not list this package")?;
        // Cargo lists a library before any program.
        let root = PathBuf::from(text(&package["targets"][0]["src_path"]));

        let features = env::var("CARGO_CFG_FEATURE").unwrap_or_default();
        let features: Vec<_> = features.split_terminator(',').map(str::to_owned).collect();
        let enabled = features
            .iter()
            .flat_map(|it| items(&package["features"][it]))
            .map(text)
            .collect::<Vec<_>>();
        let for_gpu = items(&package["dependencies"])
            .filter(|it| it["target"] == TARGET && it["kind"].is_null());
        let lock_file = Path::new(text(&metadata["workspace_root"])).join("Cargo.lock");
        if lock_file.exists() {
            println!("cargo::rerun-if-changed={}", lock_file.display());
        }
        Ok(Self {
            dependencies: for_gpu.filter_map(|it| dependency(it, &enabled)).collect(),
            edition: text(&package["edition"]).to_owned(),
            out_dir: from_cargo("OUT_DIR")?.into(),
            lock: fs::read_to_string(lock_file).unwrap_or_default(),
            name,
            folder,
            root,
            features,
        })
    }

    /// Fails if the GPU's lock file has a crate from elsewhere than the host's, as a `[patch]` would make it.
    pub fn expect_same_releases(&self, for_gpu: &str) -> Result<()> {
        let for_host: Vec<_> = releases(&self.lock).collect();
        // These two are taken from beside this crate, wherever Cargo has put that.
        let is_ours =
            |name: &str| name.contains("\"dlferry-kernel\"") || name.contains("\"dlferry-macros\"");
        let differs = |it: &Vec<&str>| {
            !is_ours(it[0]) && !for_host.contains(it) && for_host.iter().any(|own| own[0] == it[0])
        };
        match releases(for_gpu).find(differs) {
            Some(release) => Err(format!(
                "the GPU would get a crate that the host does not have ({}); a `[patch]` in Cargo.toml does not reach the GPU, so move it to .cargo/config.toml",
                release.join(", ")
            ))?,
            None => Ok(()),
        }
    }
}

/// The lines of a lock file that name each crate, its version and its source.
fn releases(lock: &str) -> impl Iterator<Item = Vec<&str>> {
    let is_kept =
        |line: &&str| ["name =", "version =", "source ="].iter().any(|key| line.starts_with(key));
    let entries =
        lock.split("[[package]]").skip(1).map(|entry| entry.split("\n[").next().unwrap_or(entry));
    entries.map(move |entry| entry.lines().filter(is_kept).collect())
}

/// A dependency as a manifest states it, unless it is optional and is not turned on. `enabled` has all that
/// the package's features turn on.
fn dependency(it: &Value, enabled: &[&str]) -> Option<String> {
    let key = it["rename"].as_str().unwrap_or(text(&it["name"]));
    if it["optional"] == true && !enabled.contains(&&*format!("dep:{key}")) {
        return None;
    }
    let forwarded = enabled.iter().filter_map(|entry| entry.split_once('/'));
    let forwarded =
        forwarded.filter(|(name, _)| name.trim_end_matches('?') == key).map(|(_, feature)| feature);
    let features: Vec<_> = items(&it["features"]).map(text).chain(forwarded).collect();
    let source = if let Some(path) = it["path"].as_str() {
        format!("path = {}", quoted(path))
    } else if let Some(address) = text(&it["source"]).strip_prefix("git+") {
        match address
            .split_once('?')
            .and_then(|(address, query)| Some((address, query.split_once('=')?)))
        {
            Some((address, (kind, name))) => {
                format!("git = {}, {kind} = {}", quoted(address), quoted(name))
            }
            None => format!("git = {}", quoted(address)),
        }
    } else if let Some(index) = it["registry"].as_str() {
        format!("version = {}, registry-index = {}", it["req"], quoted(index))
    } else {
        format!("version = {}", it["req"])
    };
    let name = &it["name"];
    let defaults = &it["uses_default_features"];
    Some(format!(
        "{key} = {{ package = {name}, {source}, default-features = {defaults}, features = {} }}",
        json!(features)
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dependency_keeps_its_source_and_its_features() {
        let line = |changes: Value, enabled: &[&str]| {
            let mut it = json!({"name": "glam", "req": "^0.30", "features": ["libm"], "uses_default_features": false});
            it.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
            dependency(&it, enabled)
        };
        assert_eq!(
            line(json!({}), &["glam?/scalar-math", "other/std"]).unwrap(),
            r#"glam = { package = "glam", version = "^0.30", default-features = false, features = ["libm","scalar-math"] }"#
        );
        let from_git =
            line(json!({"source": "git+https://example.org/glam?rev=abc", "rename": "g"}), &[])
                .unwrap();
        assert!(from_git.starts_with(
            r#"g = { package = "glam", git = "https://example.org/glam", rev = "abc","#
        ));
        assert!(line(json!({"path": "C:\\glam"}), &[]).unwrap().contains(r#"path = "C:\\glam""#));
        assert_eq!(line(json!({"optional": true}), &[]), None);
        assert!(line(json!({"optional": true}), &["dep:glam"]).is_some());
    }
}
