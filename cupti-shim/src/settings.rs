//! The server's environment variables, read once.

use std::env;
use std::path::PathBuf;

use tokenprobe_abi::shim::DEFAULT_SOCKET;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Level {
    /// Kernels outside graphs are counted as they are launched, and not timed on the device.
    Light,
    Full,
}

pub(crate) struct Settings {
    /// `None` for a level that does not exist, of which the agent is told.
    pub(crate) level: Option<Level>,
    pub(crate) socket: PathBuf,
    pub(crate) cupti: Option<PathBuf>,
}

impl Settings {
    /// `None` if the shim is switched off.
    pub(crate) fn from_environment() -> Option<Self> {
        let level = env::var_os("TOKENPROBE_SHIM_LEVEL").unwrap_or_default();
        let level = match level.to_string_lossy().trim().to_ascii_lowercase().as_str() {
            "off" => return None,
            "light" => Some(Level::Light),
            "" | "default" | "full" => Some(Level::Full),
            _ => None,
        };
        let path = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let socket = path("TOKENPROBE_SHIM_SOCKET").unwrap_or_else(|| DEFAULT_SOCKET.into());
        Some(Self { level, socket, cupti: path("TOKENPROBE_CUPTI_PATH") })
    }
}

pub(crate) fn debug() -> bool {
    env::var_os("TOKENPROBE_SHIM_DEBUG").is_some_and(|value| !value.is_empty() && value != "0")
}
