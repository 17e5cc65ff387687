//! The library that the CUDA driver loads into a server through `CUDA_INJECTION64_PATH`. It tells the agent when the
//! server's GPU work ran, and above all does the server no harm: docs/shim.md lists the rules.
//!
//! ```text
//! server's threads ── launches ──┐
//!                                ├─► queue ─► reporter thread ─► link ─► agent
//! CUPTI ── buffers ── records ───┘
//! ```

mod buffers;
mod clock;
mod cupti;
mod host;
mod launches;
mod libraries;
mod link;
mod old_glibc;
mod records;
mod reporter;
mod settings;
mod tracer;

use std::ffi::c_int;

use crate::reporter::Reporter;
use crate::settings::Settings;
use crate::tracer::Tracer;

/// Called by the driver inside the first `cuInit`. Any result but 1 would have it unload the shim.
#[unsafe(no_mangle)]
extern "C" fn InitializeInjection() -> c_int {
    host::contain_panic(|| {
        // A forked child is called again, on state that it must not use.
        if !host::claim() {
            return;
        }
        let Some(settings) = Settings::from_environment() else { return };
        host::watch();
        if let Err(reason) = Tracer::install(&settings) {
            host::go_passive(reason);
        }
        Reporter::start(settings.socket);
    });
    1
}
