//! Where a server's GPU steps can come from: libcuda, the shim, its socket and CUPTI.
//!
//! Nothing here is a failure, since steps can always be inferred from the wire.

use std::env;
use std::path::{Path, PathBuf};

use nix::sys::statvfs::{FsFlags, statvfs};
use tokenprobe_abi::shim::{DEFAULT_SOCKET, LIBRARY};
use tokenprobe_analysis::Pid;

use super::Finding;
use super::view::{self, READ, View, WRITE};
use crate::uprobes::{Library, libcuda};

const INJECTION: &str = "CUDA_INJECTION64_PATH";
const SOCKET: &str = "TOKENPROBE_SHIM_SOCKET";
const CUPTI: &str = "TOKENPROBE_CUPTI_PATH";

pub(super) fn machine(socket: &Path) -> [Finding; 2] {
    let folder = env::temp_dir();
    let shim = match statvfs(&folder) {
        Ok(mount) if !mount.flags().intersects(FsFlags::ST_NOEXEC | FsFlags::ST_RDONLY) => {
            Finding::works("shim", format_args!("`run -- COMMAND` can put it under {folder:?}"))
        }
        _ => Finding::limited(
            "shim",
            format_args!("{folder:?} is missing, read-only or noexec: set TMPDIR for `run -- COMMAND`"),
        ),
    };
    let socket = if view::is_listened_on(socket) {
        let advice = format!("a second agent needs another {SOCKET}, and so do its servers");
        Finding::works("shim socket", format_args!("an agent listens at {socket:?}; {advice}"))
    } else {
        Finding::works("shim socket", format_args!("no agent listens at {socket:?} yet"))
    };
    [shim, socket]
}

/// `family` starts with the process that was named. The ranks of one server mostly agree, and then share their lines.
pub(super) fn server(family: &[Pid]) -> Vec<Finding> {
    let mut users: Vec<_> = family.iter().map(|&pid| (pid, Library::mapped_by(pid).unwrap_or_default())).collect();
    users.retain(|(_, libraries)| libraries.iter().any(|library| library.is_called(libcuda::NAMES)));
    if users.is_empty() {
        let detail = "libcuda is not loaded: until it is, steps are inferred from the wire";
        let mut findings = vec![Finding::limited("--gpu uprobes", detail)];
        let view = View::of(family[0], family[0]).ok().filter(|view| view.variable(INJECTION).is_some());
        findings.extend(view.iter().flat_map(|view| shim_findings(view, &[])));
        return findings;
    }

    let mut shared: Vec<(Finding, Vec<String>)> = Vec::new();
    for (pid, libraries) in &users {
        let Ok(view) = View::of(*pid, family[0]) else { continue };
        for finding in driver(libraries).into_iter().chain(shim_findings(&view, libraries)) {
            match shared.iter_mut().find(|(known, _)| known.detail == finding.detail) {
                Some((_, pids)) => pids.push(pid.to_string()),
                None => shared.push((finding, vec![pid.to_string()])),
            }
        }
    }
    let named = |(finding, pids): (Finding, Vec<_>)| Finding {
        detail: format!("PID {}: {}", pids.join(", "), finding.detail),
        ..finding
    };
    shared.into_iter().map(named).collect()
}

fn driver(libraries: &[Library]) -> Option<Finding> {
    let library = libraries.iter().find(|library| library.is_called(libcuda::NAMES))?;
    let path = &library.path;
    Some(match libcuda::hooks(library) {
        Ok(hooks) => Finding::works("--gpu uprobes", format_args!("can probe {} functions of {path:?}", hooks.len())),
        Err(error) => Finding::limited("--gpu uprobes", format_args!("cannot probe {path:?}: {error:#}")),
    })
}

fn shim_findings(view: &View, libraries: &[Library]) -> Vec<Finding> {
    let mapped = |names: &[&str]| libraries.iter().find(|library| library.is_called(names)).map(|it| &*it.path);
    let level = view.variable("TOKENPROBE_SHIM_LEVEL").unwrap_or_default();
    match level.to_string_lossy().trim().to_ascii_lowercase().as_str() {
        "" | "default" | "full" | "light" => {}
        _ => {
            let detail = format!("TOKENPROBE_SHIM_LEVEL is {level:?}: for device times, restart with full or light");
            return vec![Finding::limited("shim", detail)];
        }
    }
    let loaded = mapped(&[LIBRARY]);
    let mut findings = vec![match loaded {
        Some(path) => Finding::works("shim", format_args!("loaded from {path:?}")),
        None => Finding::limited("shim", format_args!("not loaded: {}", why_not_loaded(view))),
    }];
    if loaded.is_some() || view.variable(INJECTION).is_some_and(|path| Path::new(&path).ends_with(LIBRARY)) {
        findings.push(socket(view));
    }
    findings.push(cupti(view, mapped(&["libcupti.so", "libcupti-"]), loaded.is_some()));
    findings
}

fn why_not_loaded(view: &View) -> String {
    let Some(path) = view.variable(INJECTION).map(PathBuf::from) else {
        return format!(
            "for device times, restart the server by `tokenprobe run -- COMMAND`, or with the {INJECTION} that \
             `tokenprobe install-shim DIR` prints"
        );
    };
    if !path.ends_with(LIBRARY) {
        return format!("{INJECTION} holds one path, and that is another tool's, {path:?}");
    }
    match (view.find(&path), view.obstacle(&path, READ)) {
        (Err(_), _) => format!("the server has no {path:?}; run `tokenprobe install-shim`, or mount it, and restart"),
        (_, Some(closed)) => format!("{closed:?} is closed to the server's user; open it, and restart"),
        (Ok(file), _) if file.is_on_noexec_mount() => format!("{path:?} is on a noexec mount; install it elsewhere"),
        (Ok(_), None) => format!("{path:?} is in place, and the driver loads it at the server's first cuInit"),
    }
}

fn socket(view: &View) -> Finding {
    let path = PathBuf::from(view.variable(SOCKET).unwrap_or_else(|| DEFAULT_SOCKET.into()));
    let trouble = if !view.find(&path).is_ok_and(|socket| socket.is_listened_on()) {
        format!(
            "it finds no agent at {path:?}: start one with the same {SOCKET}, and mount the socket's folder if the \
             server is in a container"
        )
    } else if let Some(closed) = view.obstacle(&path, WRITE) {
        format!("it cannot reach {path:?}: {closed:?} is closed to the server's user")
    } else {
        return Finding::works("shim socket", format_args!("it can reach the agent at {path:?}"));
    };
    Finding::limited("shim socket", trouble)
}

fn cupti(view: &View, mapped: Option<&Path>, shim_has_looked: bool) -> Finding {
    let trouble = match (mapped, view.variable(CUPTI).map(PathBuf::from)) {
        (Some(path), _) => return Finding::works("CUPTI", format_args!("loaded from {path:?}")),
        (None, Some(path)) if view.find(&path).is_err() => format!("the server has no {path:?}: mend its {CUPTI}"),
        (None, Some(path)) if shim_has_looked => {
            format!(
                "the shim could not load it from {path:?}: TOKENPROBE_SHIM_DEBUG=1 in the server shows what it tried"
            )
        }
        (None, Some(path)) => return Finding::works("CUPTI", format_args!("the shim will look at {path:?}")),
        (None, None) if shim_has_looked => {
            format!("the shim found none: restart the server with {CUPTI} set to a libcupti.so.12 or .13")
        }
        (None, None) => format!("not loaded: unless one is installed with the server's CUDA, the shim needs {CUPTI}"),
    };
    Finding::limited("CUPTI", trouble)
}
