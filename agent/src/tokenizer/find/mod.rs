//! From a flag, or from a server's command line, to a tokenizer's files.

mod command_line;
mod folder;
mod root;

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow};
use tokenprobe_analysis::Pid;

pub(super) use self::command_line::ServerModel;
pub(super) use self::folder::{Chat, Definition, describe_json_error};
use self::root::Root;
use crate::target::proc;

type Environment = HashMap<OsString, OsString>;

pub(super) fn named(path: &Path) -> Result<Definition> {
    folder::read(&Root::own(), path, Ok(None))
}

/// A model's folder on a server's file system.
pub(super) struct Place {
    root: Root,
    pub(super) path: PathBuf,
}

impl Place {
    /// When a file last came into the folder.
    pub(super) fn changed(&self) -> Option<SystemTime> {
        self.root.metadata(&self.path).ok()?.modified().ok()
    }
}

impl ServerModel {
    pub(super) fn of_process(pid: Pid) -> Option<Self> {
        Self::parse(&proc(pid).ok()?.cmdline().ok()?)
    }

    pub(super) fn locate(&self, pid: Pid) -> Result<Place> {
        let root = Root::of_process(pid).context("cannot see the server's files")?;
        self.locate_in(root, &proc(pid)?.environ().unwrap_or_default())
    }

    fn locate_in(&self, root: Root, environment: &Environment) -> Result<Place> {
        let has_tokenizer = |path: &PathBuf| root.metadata(&path.join("tokenizer.json")).is_ok();
        let path = PathBuf::from(&self.name);
        // SGLang takes the file itself.
        if has_tokenizer(&path) || (self.name.ends_with(".json") && root.metadata(&path).is_ok()) {
            return Ok(Place { root, path });
        }
        let caches = self.download_folder.iter().map(PathBuf::from).chain(hub_cache(environment));
        let mut snapshots = caches.filter(|_| !root.is_folder(&path)).filter_map(|cache| self.snapshot(&root, &cache));
        let path = snapshots.find(has_tokenizer);
        Ok(Place { path: path.context("it has no tokenizer.json on the server's file system")?, root })
    }

    fn snapshot(&self, root: &Root, cache: &Path) -> Option<PathBuf> {
        let repository = cache.join(format!("models--{}", self.name.replace('/', "--")));
        let revision = self.revision.as_deref().unwrap_or("main");
        let commit = root.read(&repository.join("refs").join(revision), 1 << 10).ok()?;
        // Only a commit's id goes into the path, which is logged.
        let commit = commit.as_deref().unwrap_or(revision).trim();
        commit.bytes().all(|byte| byte.is_ascii_hexdigit()).then(|| repository.join("snapshots").join(commit))
    }

    pub(super) fn read(&self, place: &Place) -> Result<Definition> {
        let mut definition = folder::read(&place.root, &place.path, self.own_template(&place.root))?;
        if let Ok(chat) = &mut definition.chat {
            chat.arguments.clone_from(&self.template_arguments);
        }
        Ok(definition)
    }

    fn own_template(&self, root: &Root) -> Result<Option<String>> {
        if self.mode.is_some() {
            return Err(anyhow!("the server's --tokenizer-mode makes prompts without a template"));
        }
        match &self.template {
            None => Ok(None),
            Some(inline) if inline.contains('{') => Ok(Some(inline.clone())),
            Some(path) => {
                let file = root.read(Path::new(path), folder::MAX_TEMPLATE)?;
                let template = file.filter(|text| text.contains("{%") || text.contains("{{"));
                template.context("the server's --chat-template is not a Jinja file").map(Some)
            }
        }
    }
}

/// Where `huggingface_hub` would look, in a process with this environment.
fn hub_cache(environment: &Environment) -> Option<PathBuf> {
    let variable = |name: &str| environment.get(&OsString::from(name)).filter(|it| !it.is_empty()).map(PathBuf::from);
    let places = [
        ("HF_HUB_CACHE", ""),
        ("HUGGINGFACE_HUB_CACHE", ""),
        ("HF_HOME", "hub"),
        ("XDG_CACHE_HOME", "huggingface/hub"),
        ("HOME", ".cache/huggingface/hub"),
    ];
    let cache = places.into_iter().find_map(|(name, below)| Some(variable(name)?.join(below)))?;
    match cache.strip_prefix("~") {
        Ok(below) => Some(variable("HOME")?.join(below)),
        Err(_) => Some(cache),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// A container with `org/m` in the cache at /hf/hub, and a folder /srv/local.
    fn find(line: &str, variables: &[(&str, &str)]) -> Result<Definition> {
        let container = tempfile::tempdir().unwrap();
        let repository = container.path().join("hf/hub/models--org--m");
        for (path, text) in [
            (repository.join("refs/main"), "a1\n"),
            (repository.join("refs/v2"), "b2"),
            (repository.join("blobs/1"), "main"),
            (repository.join("snapshots/a1/config.json"), ""),
            (repository.join("snapshots/b2/tokenizer.json"), "v2"),
            (container.path().join("srv/local/tokenizer.json"), "local"),
            (container.path().join("srv/local/chat_template.jinja"), "{{ 'own' }}"),
            (container.path().join("srv/tools.jinja"), "{{ 'tools' }}"),
        ] {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        std::os::unix::fs::symlink("../../blobs/1", repository.join("snapshots/a1/tokenizer.json")).unwrap();

        let model = ServerModel::parse(&line.split(' ').map(String::from).collect::<Vec<_>>()).unwrap();
        let environment = variables.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        model.read(&model.locate_in(Root::at(container.path(), Path::new("/srv"))?, &environment)?)
    }

    #[test]
    fn a_model_is_found_by_its_path_or_in_the_servers_cache() {
        let home = [("HF_HOME", "/hf")];
        for (line, variables, expected) in [
            ("serve local", &[][..], "local"),
            ("serve /srv/local/", &[], "local"),
            ("--tokenizer-path local/tokenizer.json", &[], "local"),
            ("serve org/m", &home, "main"),
            ("serve org/m", &[("HF_HUB_CACHE", "~/hub"), ("HOME", "/hf")], "main"),
            ("serve org/m --download-dir /hf/hub", &[("HOME", "/root")], "main"),
            ("serve org/m --revision v2", &home, "v2"),
            ("serve org/m --revision b2", &home, "v2"),
        ] {
            assert_eq!(find(line, variables).unwrap().tokenizer, expected, "{line}");
        }
        assert!(
            find("serve org/m", &[("HOME", "/root")]).is_err() && find("serve org/m --revision v3", &home).is_err()
        );
    }

    #[test]
    fn the_servers_own_template_replaces_the_models_or_leaves_none() {
        let template = |flags| find(&format!("serve local {flags}"), &[]).unwrap().chat.map(|chat| chat.template).ok();
        assert_eq!(template("").unwrap(), "{{ 'own' }}");
        assert_eq!(template("--chat-template tools.jinja").unwrap(), "{{ 'tools' }}");
        assert_eq!(template("--chat-template={{1}}").unwrap(), "{{1}}");
        assert_eq!(["--chat-template chatml", "--tokenizer-mode mistral"].map(template), [None, None]);
    }
}
