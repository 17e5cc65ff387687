//! What the end-to-end tests and the demo drive tokenprobe with.

mod agent;
pub mod install;
mod process;

pub use agent::{Agent, Stopped, agent_path};
pub use process::{Process, eventually, free_port};
